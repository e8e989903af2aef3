//! The folder that holds a rootless sandbox's changes.
//!
//! A guest decides what is in it, so only GNU tar and `rm` walk it: they follow no link, even one
//! that is swapped in as they go, and no depth of folders can overflow our stack. In a snapshot
//! the folder is a tar archive, under the name that a disk would have.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use simmer_protocol::launch::DISK_FOLDERS;

use crate::disk;

pub const FOLDER: &str = "files";

/// Makes a new sandbox's folder.
pub fn create(dir: &Path) -> Result<()> {
    fs::create_dir(dir).context("cannot create the sandbox's folder")?;
    for folder in DISK_FOLDERS.map(|name| dir.join(FOLDER).join(name)) {
        fs::create_dir_all(&folder)?;
        fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Readies a stopped sandbox's folder, which may have come from a snapshot.
pub fn reopen(dir: &Path, archive: &Path) -> Result<()> {
    let folder = dir.join(FOLDER);
    if !archive.exists() {
        return Ok(());
    }
    // The archive goes last, so an unpacking that a crash cut short starts over.
    disk::remove(&folder)?;
    fs::create_dir(&folder)?;
    disk::run(tar(archive, &folder).args(["--extract", "--same-permissions"]))?;
    flush(dir)?;
    disk::remove(archive)?;
    disk::sync(dir)
}

/// Writes the files of the sandbox in `dir`, which is at rest, into an archive.
pub fn pack(dir: &Path, archive: &Path) -> Result<()> {
    let mut tar = tar(archive, &dir.join(FOLDER));
    disk::run(tar.args(["--create", "--sparse", "."])).map(drop)
}

fn tar(archive: &Path, folder: &Path) -> Command {
    let mut tar = Command::new("tar");
    // The overlay's marks are among the user attributes.
    tar.env_remove("TAR_OPTIONS").args(["--numeric-owner", "--xattrs", "--xattrs-include=user.*"]);
    tar.arg("--file").arg(archive).arg("--directory").arg(folder);
    tar
}

pub fn flush(dir: &Path) -> Result<()> {
    rustix::fs::syncfs(File::open(dir)?).context("cannot flush")
}
