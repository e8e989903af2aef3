//! The file that names a running sandbox for the next gateway.

use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use simmer_sys::mount::set_frozen;

use crate::loop_disk::open_mounted;
use crate::saved::{DISK, WORKSPACE};

/// It need not survive a reboot.
pub const MACHINE_FILE: &str = "machine.json";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MachineFile {
    pub pid: i32,
    /// The server of a namespace sandbox's view of `/proc` and `/sys`. Neither outlives the other.
    pub view_pid: Option<i32>,
    pub id_base: u32,
    /// The loop device under each of its mounted images.
    pub disk: Option<PathBuf>,
    pub workspace: Option<PathBuf>,
    /// The fingerprint of a VMM, which may be older than the one that is installed now.
    pub fingerprint: Option<String>,
}

impl MachineFile {
    pub fn read(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(MACHINE_FILE)).ok()?).ok()
    }

    /// Gives each image in `dir` that is mounted, and its loop device.
    pub fn loop_disks(self, dir: &Path) -> Vec<(PathBuf, PathBuf)> {
        let all = [(DISK, self.disk), (WORKSPACE, self.workspace)];
        all.into_iter().filter_map(|(name, device)| Some((dir.join(name), device?))).collect()
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        let draft = dir.join("machine.draft");
        fs::write(&draft, serde_json::to_vec(self)?)
            .and_then(|()| fs::rename(&draft, dir.join(MACHINE_FILE)))
            .with_context(|| format!("cannot write {MACHINE_FILE}"))
    }
}

/// Undoes the freeze of a copy that a crash cut short.
pub fn thaw_disks(dir: &Path) {
    for (image, device) in MachineFile::read(dir).unwrap_or_default().loop_disks(dir) {
        if let Ok(root) = open_mounted(&image, &device) {
            let _ = set_frozen(root.as_fd(), false);
        }
    }
}
