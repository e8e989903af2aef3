//! Removing the versions and layers that nothing uses.

use std::collections::HashSet;
use std::fs;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;

use super::{CURRENT, Catalog, read_built};

/// A version stays for as long as any copy of this does.
#[derive(Debug, Clone, Default)]
pub struct InUse(Arc<()>);

impl Catalog {
    pub fn in_use(&self, name: &str, version: &str) -> InUse {
        let mut users = self.users.lock();
        let known = users.entry(self.folder(name).join(version)).or_default();
        let in_use = InUse(known.upgrade().unwrap_or_default());
        *known = Arc::downgrade(&in_use.0);
        in_use
    }

    /// Call this only once every sandbox and snapshot holds its [`InUse`]. Blocks.
    pub fn collect_versions(&self) -> Result<()> {
        for name in self.names()? {
            for entry in fs::read_dir(self.folder(&name)).into_iter().flatten().flatten() {
                // Dropped last, so that the files are removed after the lock is released.
                let (doomed, mut users) = (self.backend.scratch(), self.users.lock());
                let is_used = users.get(&entry.path()).and_then(Weak::upgrade).is_some();
                let version = entry.file_name().to_string_lossy().into_owned();
                if !is_used && version != CURRENT && self.current(&name) != Some(version) {
                    fs::rename(entry.path(), &*doomed)?;
                    users.remove(&entry.path());
                }
                drop(users);
            }
            let users = self.users.lock();
            if !users
                .iter()
                .any(|(dir, user)| dir.starts_with(self.folder(&name)) && user.strong_count() > 0)
            {
                // It fails unless the folder is empty.
                let _ = fs::remove_dir(self.folder(&name));
            }
        }
        Ok(())
    }

    /// Keeps those of every version, and `wanted`. Not during a build. Blocks.
    pub fn collect_layers(&self, mut wanted: HashSet<String>) -> Result<()> {
        for name in self.names()? {
            for entry in fs::read_dir(self.folder(&name))? {
                wanted
                    .extend(read_built(&entry?.path())?.into_iter().flat_map(|built| built.stack));
            }
        }
        self.layers.collect(&wanted, Duration::ZERO)
    }
}
