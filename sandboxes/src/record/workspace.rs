//! What is stored about a workspace.

use serde::{Deserialize, Serialize};
use simmer_snapshotter::Blob;
use simmer_store::{Listing, Owned};

pub const IMAGE: &str = "image";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorkspaceRecord {
    pub id: String,
    pub team_id: String,
    pub name: String,
    pub size_mib: u32,
    pub created_ms: u64,
    /// The oldest is first.
    pub versions: Vec<Version>,
    pub(crate) last_version: u32,
    /// Its last upload.
    #[serde(default)]
    pub image: Option<Blob>,
    #[serde(skip)]
    pub(crate) fence: i64,
}

simmer_store::named_document!(WorkspaceRecord, "workspaces");

impl Owned for WorkspaceRecord {
    fn fence(&self) -> i64 {
        self.fence
    }

    fn set_fence(&mut self, fence: i64) {
        self.fence = fence;
    }

    fn listing(&self) -> Listing {
        Listing { created_us: self.created_ms * 1000, ..Listing::default() }
    }
}

impl WorkspaceRecord {
    /// Gives all that belongs in the workspace's folder.
    pub(crate) fn files(&self) -> Vec<String> {
        let versions = self.versions.iter().map(|version| version_file(version.number));
        versions.chain([IMAGE.into()]).collect()
    }

    /// Says where the uploads of one of its files go.
    pub(crate) fn scope(&self, file: &str) -> String {
        format!("workspaces/{}/{file}", self.id)
    }
}

/// A checksummed copy of a workspace's image.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Version {
    pub number: u32,
    pub label: Option<String>,
    pub size_bytes: u64,
    pub created_ms: u64,
    pub(crate) checksum: String,
    #[serde(default)]
    pub(crate) stored: Option<Blob>,
}

pub fn version_file(version: u32) -> String {
    format!("version-{version}")
}
