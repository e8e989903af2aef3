//! What is stored about a snapshot.

use serde::{Deserialize, Serialize};
use simmer_egress::Rules;
use simmer_egress::secrets::Variables;
use simmer_snapshotter::Blob;
use simmer_store::Document;

use super::{Mounts, Services, TemplateRef};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub team_id: String,
    pub sandbox_id: String,
    pub name: Option<String>,
    pub created_ms: u64,
    pub size_bytes: u64,
    pub memory_preserved: bool,
    #[serde(rename = "pin")]
    pub template: TemplateRef,
    pub(crate) env_vars: Variables,
    #[serde(default)]
    pub(crate) network: Rules,
    pub(crate) idempotency_key: Option<String>,
    /// Once this is set, its folder is only a copy.
    #[serde(default)]
    pub(crate) stored: Option<Blob>,
    /// Whether it is of the files that a lost host came back with.
    #[serde(default)]
    pub is_rescued: bool,
    /// Whether an upgrade took it, so that it goes with the next upgrade, or with its sandbox.
    #[serde(default)]
    pub(crate) is_automatic: bool,
    #[serde(default)]
    pub(crate) mounts: Mounts,
    #[serde(default)]
    pub(crate) services: Services,
}

impl Snapshot {
    pub(crate) fn scope(&self) -> String {
        format!("snapshots/{}", self.id)
    }
}

impl Document for Snapshot {
    const TABLE: &'static str = "snapshots";

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        &self.team_id
    }
}
