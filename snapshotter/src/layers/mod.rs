//! The store of layers: folders in overlayfs format, which sandboxes use as they are.
//!
//! ```text
//! layers/<key>/{tree/, size}
//! layers/drafts/
//! ```
//!
//! A layer never changes. The time of `<key>` says when it was last wanted. Every call blocks.

mod archive;
pub mod compare;
mod confine;
#[cfg(test)]
mod tests;
mod unpack;

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use simmer_runtime::disk;

pub(crate) use simmer_runtime::overlay::yield_to_requests;

pub(crate) use self::confine::inside;
pub(crate) use self::unpack::unpack;

/// Overlayfs takes 500.
pub const MAX_LAYERS: usize = 480;
const DRAFTS: &str = "drafts";
const TREE: &str = "tree";
const SIZE: &str = "size";

/// The keys of an image's layers, bottom first.
pub type Stack = Vec<String>;

/// Found with `error.is::<TooLarge>()`.
#[derive(Debug, thiserror::Error)]
#[error("it expands past the size limit")]
pub struct TooLarge;

#[derive(Clone)]
pub struct Layers {
    dir: PathBuf,
    /// Keeps a layer from being collected just as it is touched.
    collecting: Arc<Mutex<()>>,
}

/// A layer that is not in the store yet. Its files go when this does, or at the next start.
pub(crate) struct Draft {
    dir: PathBuf,
    key: String,
    pub size: u64,
}

impl Draft {
    pub fn tree(&self) -> PathBuf {
        self.dir.join(TREE)
    }

    fn weigh(&mut self) -> Result<()> {
        // It is measured from inside, where the longest path still fits.
        inside(&self.tree(), || measure().map(|size| self.size = size))?;
        Ok(fs::write(self.dir.join(SIZE), self.size.to_string())?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = disk::remove(&self.dir);
    }
}

impl Layers {
    /// Call this once for each folder, since it sweeps the drafts.
    pub fn open(dir: &Path) -> Result<Self> {
        disk::remove(&dir.join(DRAFTS))?;
        fs::create_dir_all(dir.join(DRAFTS)).with_context(|| format!("cannot create {dir:?}"))?;
        // Layers hold strangers' setuid programs.
        fs::set_permissions(dir, Permissions::from_mode(0o700))?;
        Ok(Self { dir: dir.canonicalize()?, collecting: Arc::default() })
    }

    /// Names a layer by what it is and by all that lies under it.
    pub fn key(parent: Option<&str>, identity: &str) -> String {
        hex::encode(Sha256::digest(format!("{}\n{identity}", parent.unwrap_or_default())))
    }

    pub fn has(&self, key: &str) -> bool {
        self.tree(key).exists()
    }

    /// Marks a layer as just wanted, and says whether there is one.
    pub fn touch(&self, key: &str) -> bool {
        let _collecting = self.collecting.lock();
        File::open(self.dir.join(key)).and_then(|dir| dir.set_modified(SystemTime::now())).is_ok()
    }

    /// The bytes that a layer takes on disk.
    pub fn size(&self, key: &str) -> u64 {
        let text = fs::read_to_string(self.dir.join(key).join(SIZE));
        text.ok().and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub(crate) fn folder(&self, key: &str) -> PathBuf {
        self.dir.join(key)
    }

    pub(crate) fn tree(&self, key: &str) -> PathBuf {
        self.folder(key).join(TREE)
    }

    /// The folders to mount, topmost first.
    pub fn lowers(&self, stack: &[String]) -> Vec<PathBuf> {
        stack.iter().rev().map(|key| self.tree(key)).collect()
    }

    /// Makes the layer `key` from a plain tar archive with OCI whiteouts, which may be hostile.
    /// Each entry counts 4 KiB towards `limit`, besides its contents.
    pub fn apply_tar(
        &self,
        stack: &[String],
        key: &str,
        tar: impl Read + Send,
        limit: u64,
    ) -> Result<()> {
        self.add(stack, key, || unpack(BufReader::with_capacity(256 << 10, tar), limit).map(drop))
    }

    /// Makes the layer `key` from what `work` changes. Its `/` is the merged tree of `stack`.
    /// If the layer exists by then, that one stays.
    pub fn add(
        &self,
        stack: &[String],
        key: &str,
        work: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        self.commit(&[self.draft(&self.lowers(stack), key, work)?])
    }

    /// Runs `work` with the merged tree of `stack` as its `/`. It must change nothing.
    pub(crate) fn read(
        &self,
        stack: &[String],
        work: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        match stack {
            [only] => inside(&self.tree(only), work),
            _ => self.draft(&self.lowers(stack), "", work).map(drop),
        }
    }

    /// Makes the bottom layer `key` from a folder that never changes, sharing its files.
    pub(crate) fn link_in(&self, key: &str, folder: &Path) -> Result<()> {
        let mut draft = Draft { dir: self.unused_path(), key: key.into(), size: 0 };
        fs::create_dir(&draft.dir)?;
        let tree = draft.tree();
        let copy = |how: &str| {
            disk::remove(&tree)?;
            disk::run(
                Command::new("cp").args(["--archive", how, "--"]).arg(folder.join(".")).arg(&tree),
            )
        };
        copy("--link").or_else(|_| copy("--reflink=auto"))?;
        draft.weigh()?;
        self.commit(&[draft])
    }

    fn unused_path(&self) -> PathBuf {
        self.dir.join(DRAFTS).join(uuid::Uuid::new_v4().to_string())
    }

    /// A file with no name, on the store's file system.
    pub fn scratch_file(&self) -> Result<File> {
        let path = self.unused_path();
        let file = disk::create(&path)?;
        disk::remove(&path).map(|()| file)
    }

    pub(crate) fn draft(
        &self,
        lowers: &[PathBuf],
        key: &str,
        work: impl FnOnce() -> Result<()> + Send,
    ) -> Result<Draft> {
        ensure!(lowers.len() < MAX_LAYERS, "an image may have at most {MAX_LAYERS} layers");
        let mut draft = Draft { dir: self.unused_path(), key: key.into(), size: 0 };
        let (tree, spare) = (draft.tree(), draft.dir.join("mount"));
        fs::create_dir_all(&tree).context("cannot create a layer")?;
        fs::set_permissions(&tree, Permissions::from_mode(0o755))?;
        match lowers {
            [] => inside(&tree, work)?,
            _ => confine::inside_overlay(&tree, lowers, &spare, work)?,
        }
        disk::remove(&spare)?;
        draft.weigh()?;
        Ok(draft)
    }

    pub(crate) fn commit(&self, drafts: &[Draft]) -> Result<()> {
        // One flush of the file system costs less than one for each file.
        rustix::fs::syncfs(File::open(&self.dir)?).context("cannot flush the layers")?;
        for Draft { dir, key, .. } in drafts {
            let renamed = fs::rename(dir, self.dir.join(key));
            // Another build may have made the same layer meanwhile.
            if !self.touch(key) {
                renamed.with_context(|| format!("cannot store the layer {key}"))?;
            }
        }
        disk::sync(&self.dir)
    }

    /// Removes the layers that are not in use, and were not made or touched for that long.
    pub fn collect(&self, in_use: &HashSet<String>, unused_for: Duration) -> Result<()> {
        for entry in fs::read_dir(&self.dir)?.flatten() {
            let key = entry.file_name().to_string_lossy().into_owned();
            if key == DRAFTS || in_use.contains(&key) {
                continue;
            }
            let (collecting, doomed) = (self.collecting.lock(), self.unused_path());
            let age = entry.metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
            if age.is_some_and(|age| age >= unused_for) {
                // Moved first, so that a crash leaves no half of a layer under its key.
                fs::rename(entry.path(), &doomed)
                    .with_context(|| format!("cannot remove the layer {key}"))?;
                drop(collecting);
                disk::sync(&self.dir)?;
                disk::remove(&doomed)?;
            }
        }
        Ok(())
    }
}

fn measure() -> Result<u64> {
    let (mut bytes, mut folders) = (0, vec![PathBuf::from("/")]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let found = entry.metadata()?;
            let names = if found.is_dir() { 1 } else { found.nlink().max(1) };
            bytes += found.blocks() * 512 / names;
            folders.extend(found.is_dir().then(|| entry.path()));
        }
    }
    Ok(bytes)
}
