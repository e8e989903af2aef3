//! Taking hold of a data folder.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// The layout of the folder and of everything in it. From 2 on, `env_vars` may be encrypted.
const FORMAT: u32 = 2;

/// A data folder that no other process has open.
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path) -> Result<Self> {
        // A gateway that was just killed can hold the lock for a moment longer.
        for _ in 0..40 {
            match Self::try_open(path)? {
                Some(dir) => return Ok(dir),
                None => std::thread::sleep(Duration::from_millis(50)),
            }
        }
        bail!("{path:?} is in use by a running gateway")
    }

    /// `None` if it is in use. A folder that is refused is left untouched.
    pub fn try_open(path: &Path) -> Result<Option<Self>> {
        fs::create_dir_all(path).with_context(|| format!("cannot create {path:?}"))?;
        let path = path.canonicalize()?;
        let lock = File::open(&path).with_context(|| format!("cannot open {path:?}"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            other => other?,
        }
        let format = path.join("format");
        match fs::read_to_string(&format) {
            Ok(text) => {
                let found: u32 =
                    text.trim().parse().with_context(|| format!("{format:?} is damaged"))?;
                ensure!(
                    found <= FORMAT,
                    "{path:?} has format {found}, from a newer Simmer; this one reads up to {FORMAT}"
                );
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // We empty these of whatever we have no record of.
                for ours in
                    ["residents", "sandboxes", "scratch", "snapshots", "templates", "workspaces"]
                {
                    ensure!(
                        !path.join(ours).exists(),
                        "{path:?} holds {ours:?} but is not a Simmer data folder"
                    );
                }
                write_format(&path)?;
            }
            Err(error) => return Err(error).context(format!("cannot read {format:?}")),
        }
        // Templates hold set-uid programs, which no user of the host may reach.
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
        Ok(Some(Self { path, _lock: lock }))
    }

    /// Before anything is stored that an earlier release could not read.
    pub fn raise_format(&self) -> Result<()> {
        let is_current = fs::read_to_string(self.path.join("format"))?.trim().parse() == Ok(FORMAT);
        if is_current { Ok(()) } else { write_format(&self.path) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn write_format(folder: &Path) -> Result<()> {
    let mut draft = File::create(folder.join("format.draft"))?;
    writeln!(draft, "{FORMAT}").and_then(|()| draft.sync_all())?;
    fs::rename(folder.join("format.draft"), folder.join("format"))?;
    Ok(File::open(folder)?.sync_all()?)
}
