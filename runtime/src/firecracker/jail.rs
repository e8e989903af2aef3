//! The folder in which the jailer confines a VMM.
//!
//! Snapshots record their drives' paths, so every jail uses the same names. Files are hard
//! links to the sandbox's own, and the host never opens them by their names in here, which the
//! VMM could change.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use firecracker_rs_sdk::jailer::JailerOption;

use super::Tools;
use crate::disk;
use crate::host::JAIL;

pub const BASE: &str = "base";
/// The memory file that a snapshot is loaded from.
pub const LOADED: &str = "loaded";
pub const API_SOCKET: &str = "api.sock";
pub const VSOCK: &str = "vsock.sock";

#[derive(Clone)]
pub struct Jail {
    pub root: PathBuf,
    uid: u32,
}

impl Jail {
    pub fn at(dir: &Path, id: &str, tools: &Tools, uid: u32) -> Self {
        let name = tools.binary.file_name().unwrap_or_default();
        // An adopted VMM's jail is named after the binary of its day.
        let existing =
            fs::read_dir(dir.join(JAIL)).ok().and_then(|mut entries| entries.next()?.ok());
        let folder = existing.map_or_else(|| dir.join(JAIL).join(name), |entry| entry.path());
        Self { root: folder.join(id).join("root"), uid }
    }

    /// Lets the VMM read a file that is the host's and readable by all.
    pub fn share(&self, file: &Path, name: &str) -> Result<()> {
        disk::remove(&self.root.join(name))?;
        fs::hard_link(file, self.root.join(name)).with_context(|| format!("cannot link {file:?}"))
    }

    /// Lets the VMM, and no other, read and write a file, which is created if need be.
    pub fn give(&self, file: &Path, name: &str) -> Result<()> {
        if !file.exists() {
            disk::create(file)?;
        }
        // The holes that its last guest allowed may still be being made.
        File::open(file)?.lock()?;
        chown(file, Some(self.uid), Some(self.uid))?;
        self.share(file, name)
    }

    /// A drive cannot be added after boot, only swapped, so one stands in from the start.
    pub fn give_placeholder(&self, name: &str) -> Result<()> {
        let file = File::create_new(self.root.join(name))?;
        file.set_len(4096)?;
        Ok(std::os::unix::fs::fchown(file, Some(self.uid), Some(self.uid))?)
    }

    pub fn command(&self, dir: &Path, id: &str, tools: &Tools) -> Result<Vec<String>> {
        // The VMM is born in its cgroup and network namespace, so the jailer is given neither.
        let id_number = self.uid as usize;
        let jailer = JailerOption::new(&tools.jailer, &tools.binary, id, id_number, id_number)
            .chroot_base_dir(Some(dir.join(JAIL)))
            .build_cmd()?;
        let words = [jailer.get_program()].into_iter().chain(jailer.get_args());
        let words = words.map(|word| word.to_string_lossy().into_owned());
        Ok(words
            .chain(["--", "--api-sock", API_SOCKET, "--level", "Warning"].map(String::from))
            .collect())
    }
}
