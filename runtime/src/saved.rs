//! The files of a stopped sandbox, which are also those of a snapshot.
//!
//! The manifest is written last and is the only proof that the rest is whole. In a sandbox's
//! own folder it is removed before the sandbox runs again, because saved memory fits only the
//! disk that it was saved with.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{disk, folder, privilege};

pub(crate) const DISK: &str = "disk";
pub(crate) const WORKSPACE: &str = "workspace";
pub(crate) const STATE: &str = "state";
pub(crate) const MEMORY: &str = "memory";
/// A snapshot's memory, shared with its other clones until the sandbox first saves its own.
pub(crate) const SHARED_MEMORY: &str = "memory.shared";
pub(crate) const MANIFEST: &str = "manifest.json";

#[derive(Debug, thiserror::Error)]
#[error("the saved file {0:?} is damaged")]
pub struct Damaged(pub String);

/// A file's name in a folder or an upload, and its path.
pub type NamedFile = (&'static str, PathBuf);

/// The files of a stopped sandbox or a snapshot, by what they are for.
pub struct SavedFiles {
    pub disk: NamedFile,
    /// Where a workspace's image is, or would be.
    pub workspace: NamedFile,
    /// Those that hold memory, and the manifest.
    pub others: Vec<NamedFile>,
    /// What that memory needs of the host. `None` if there is none, or if the manifest is damaged.
    pub fingerprint: Option<String>,
}

impl SavedFiles {
    pub(crate) fn read(dir: &Path) -> Self {
        let file = |name| (name, dir.join(name));
        let others = [STATE, MEMORY, SHARED_MEMORY, MANIFEST].map(file);
        Self {
            disk: file(DISK),
            workspace: file(WORKSPACE),
            others: others.into_iter().filter(|(_, path)| path.exists()).collect(),
            fingerprint: Manifest::read(dir).ok().flatten().and_then(|saved| saved.fingerprint),
        }
    }

    /// Every one that exists.
    pub fn all(self) -> Vec<NamedFile> {
        let disks = [self.disk, self.workspace].into_iter().filter(|(_, path)| path.exists());
        disks.chain(self.others).collect()
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    /// What the saved memory needs of the host. Absent if only files were saved.
    pub fingerprint: Option<String>,
    /// The agent in a template's snapshot.
    #[serde(default)]
    pub agent: Option<String>,
    pub checksums: BTreeMap<String, String>,
}

impl Manifest {
    /// Describes memory that only a host with this fingerprint can restore.
    pub(crate) fn of_memory(fingerprint: &str) -> Self {
        Self { fingerprint: Some(fingerprint.into()), ..Self::default() }
    }

    pub fn read(dir: &Path) -> Result<Option<Self>> {
        match fs::read(dir.join(MANIFEST)) {
            Ok(text) => Ok(serde_json::from_slice(&text).map_err(|_| Damaged(MANIFEST.into()))?),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).context("cannot read the manifest"),
        }
    }

    /// Flushes and checksums those of `names` that exist, then writes the manifest.
    pub fn seal(mut self, dir: &Path, names: &[&str]) -> Result<()> {
        for name in names.iter().filter(|name| dir.join(name).exists()) {
            disk::sync(&dir.join(name))?;
            self.checksums.insert((*name).into(), disk::checksum(&dir.join(name))?);
        }
        disk::write_atomically(&dir.join(MANIFEST), &serde_json::to_vec(&self)?)
    }

    pub fn check(&self, dir: &Path) -> Result<()> {
        for (name, expected) in &self.checksums {
            let path = dir.join(name);
            if !path.exists() || disk::checksum(&path)? != *expected {
                return Err(Damaged(name.clone()).into());
            }
        }
        Ok(())
    }
}

/// Fails with [`Damaged`] unless the snapshot in `dir` is as it was written.
pub fn verify(dir: &Path) -> Result<Manifest> {
    let manifest = Manifest::read(dir)?.ok_or_else(|| Damaged(MANIFEST.into()))?;
    manifest.check(dir)?;
    Ok(manifest)
}

/// Copies those of `names` that exist.
pub(crate) fn copy_files(from: &Path, to: &Path, names: &[&str]) -> Result<()> {
    copy_to(from, &names.iter().map(|name| (*name, to.join(name))).collect::<Vec<_>>())
}

/// Where each disk's copy goes in the folder `to`.
pub(crate) fn disks_in(to: &Path) -> Vec<NamedFile> {
    [DISK, WORKSPACE].map(|name| (name, to.join(name))).into()
}

/// This is like `copy_files`, with a path for each.
pub(crate) fn copy_to(from: &Path, targets: &[(&str, PathBuf)]) -> Result<()> {
    let mut present = targets.iter().filter(|(name, _)| from.join(name).exists());
    present.try_for_each(|(name, to)| disk::copy(&from.join(name), to))
}

/// Completes a snapshot whose files have been copied to `dir`.
pub(crate) fn seal_snapshot(dir: &Path, manifest: Manifest) -> Result<()> {
    // Every clone's VMM maps it, and none may write it.
    if dir.join(MEMORY).exists() {
        chown(dir.join(MEMORY), Some(0), Some(0))?;
        fs::set_permissions(dir.join(MEMORY), fs::Permissions::from_mode(0o444))?;
    }
    manifest.seal(dir, &[DISK, WORKSPACE, STATE, MEMORY])
}

/// Completes the folder of a sandbox whose memory has been saved there.
pub(crate) fn seal_in_place(dir: &Path, manifest: Manifest) -> Result<()> {
    sync_disks(dir)?;
    manifest.seal(dir, &[STATE, MEMORY])
}

fn copy_disks(from: &Path, to: &Path) -> Result<()> {
    copy_files(from, to, &[DISK, WORKSPACE])?;
    if privilege::is_entered() && !to.join(DISK).exists() {
        folder::pack(from, &to.join(DISK))?;
    }
    Ok(())
}

/// Gives the empty folder `to` all that a sandbox which is not running would start from.
pub fn copy_stopped(from: &Path, to: &Path) -> Result<()> {
    copy_disks(from, to)?;
    copy_files(from, to, &[STATE, MEMORY, SHARED_MEMORY, MANIFEST])
}

/// Snapshots only the files of a sandbox that is not running.
pub fn snapshot_files(from: &Path, to: &Path) -> Result<()> {
    copy_disks(from, to).and_then(|()| seal_files(to))
}

/// Makes a snapshot of a folder that has only copies of disks.
pub fn seal_files(dir: &Path) -> Result<()> {
    seal_snapshot(dir, Manifest::default())
}

/// Snapshots a sandbox that is not running.
pub fn snapshot_stopped(from: &Path, to: &Path) -> Result<()> {
    copy_disks(from, to)?;
    let manifest = Manifest::read(from)?.unwrap_or_default();
    if manifest.fingerprint.is_some() {
        manifest.check(from)?;
        let memory = if from.join(MEMORY).exists() { MEMORY } else { SHARED_MEMORY };
        disk::copy(&from.join(memory), &to.join(MEMORY))?;
        copy_files(from, to, &[STATE])?;
    }
    seal_snapshot(to, Manifest { fingerprint: manifest.fingerprint, ..Manifest::default() })
}

/// Gives the empty folder `to` the files of a verified snapshot, without flushing them.
pub(crate) fn clone_files(snapshot: &Path, to: &Path) -> Result<()> {
    copy_files(snapshot, to, &[DISK, WORKSPACE, STATE])?;
    if snapshot.join(MEMORY).exists() {
        fs::hard_link(snapshot.join(MEMORY), to.join(SHARED_MEMORY))?;
    }
    Ok(())
}

/// Makes `to` a stopped sandbox that starts as the verified snapshot was.
pub fn instantiate(snapshot: &Path, to: &Path) -> Result<()> {
    fs::create_dir(to).with_context(|| format!("cannot create {to:?}"))?;
    clone_files(snapshot, to)?;
    sync_disks(to)?;
    match Manifest::read(snapshot)?.and_then(|manifest| manifest.fingerprint) {
        None => Ok(()),
        fingerprint => Manifest { fingerprint, ..Manifest::default() }.seal(to, &[STATE]),
    }
}

/// Flushes a sandbox's disks, and the names that lead to them.
pub fn sync_disks(dir: &Path) -> Result<()> {
    let paths = [dir.join(DISK), dir.join(WORKSPACE), dir.into(), dir.join("..")];
    paths.iter().filter(|path| path.exists()).try_for_each(|path| disk::sync(path))
}
