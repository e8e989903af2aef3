//! Holding every version still while it is backed up.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{CURRENT, Catalog, InUse};

/// Paths within the data folder. They do not change while this lives, and while layers are kept.
pub struct Held {
    pub paths: Vec<PathBuf>,
    _versions: Vec<InUse>,
}

impl Catalog {
    /// What does change, which is the links to current versions, is copied into `staged`. Blocks.
    pub fn hold_all(&self, staged: &Path) -> Result<Held> {
        let (mut paths, mut _versions) = (Vec::new(), Vec::new());
        for name in self.names()? {
            let folder = Path::new("templates").join(name.replace('/', "+"));
            if let Some(version) = self.current(&name) {
                _versions.push(self.in_use(&name, &version));
                fs::create_dir_all(staged.join(&folder))?;
                symlink(version, staged.join(&folder).join(CURRENT))?;
            }
            for entry in fs::read_dir(self.folder(&name)).into_iter().flatten().flatten() {
                let version = entry.file_name().to_string_lossy().into_owned();
                _versions.push(self.in_use(&name, &version));
                paths.extend(
                    (version != CURRENT && entry.path().exists()).then(|| folder.join(version)),
                );
            }
        }
        let layers = fs::read_dir(self.dir.with_file_name("layers"))?.flatten();
        let layers = layers.map(|entry| entry.file_name()).filter(|name| name != "drafts");
        paths.extend(layers.map(|name| Path::new("layers").join(name)));
        Ok(Held { paths, _versions })
    }
}
