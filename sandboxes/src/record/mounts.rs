//! Where a sandbox sees its workspace, and read-only versions of others.

use std::path::Path;

use serde::{Deserialize, Serialize};
use simmer_common::{Error, Result};
use simmer_protocol::{SLOTS, WORKSPACE, absolute};
use simmer_snapshotter::check_path;

/// The sandbox's own machinery lives under these.
const RESERVED: [&str; 3] = ["/dev", "/proc", "/sys"];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Mounts {
    pub(crate) workspace_path: Option<String>,
    /// Each has the slot of its place in the list.
    pub versions: Vec<VersionMount>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VersionMount {
    pub(crate) workspace_id: String,
    pub workspace: String,
    pub version: u32,
    pub path: String,
}

/// A mount as a caller names it. Without a version it is writable.
#[derive(Debug, Clone)]
pub struct NewMount {
    pub workspace: String,
    pub path: Option<String>,
    pub version: Option<u32>,
}

impl NewMount {
    pub(crate) fn path(&self) -> Result<String> {
        let path = self.path.as_deref().unwrap_or(WORKSPACE);
        check_path("mounts: the path", path)?;
        let path = absolute("/", path);
        match path == "/" || RESERVED.iter().any(|it| Path::new(&path).starts_with(it)) {
            true => Err(Error::Invalid(format!("mounts: nothing can be mounted on {path:?}"))),
            false => Ok(path),
        }
    }
}

impl Mounts {
    /// This matters only if the sandbox has a workspace.
    pub fn workspace_path(&self) -> &str {
        self.workspace_path.as_deref().unwrap_or(WORKSPACE)
    }

    pub(crate) fn check(&self, has_workspace: bool) -> Result<()> {
        if self.versions.len() > SLOTS {
            return Err(Error::Invalid(format!(
                "mounts: a sandbox may have {SLOTS} that are read-only"
            )));
        }
        let paths = self.versions.iter().map(|it| &*it.path);
        let mut paths: Vec<_> =
            paths.chain(has_workspace.then(|| self.workspace_path())).map(Path::new).collect();
        paths.sort();
        match paths.windows(2).find(|pair| pair[1].starts_with(pair[0])) {
            Some(pair) => {
                Err(Error::Invalid(format!("mounts: {:?} and {:?} overlap", pair[0], pair[1])))
            }
            None => Ok(()),
        }
    }

    /// With no number, any version counts.
    pub(crate) fn has(&self, workspace_id: &str, number: Option<u32>) -> bool {
        let is_it = |it: &VersionMount| {
            it.workspace_id == workspace_id && number.is_none_or(|n| it.version == n)
        };
        self.versions.iter().any(is_it)
    }
}
