//! Applying a tar archive to `/` as an OCI layer. Only for a confined thread.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, fchown, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use simmer_runtime::disk;
use tar::EntryType;

use super::archive::{Archive, Entry};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// What an entry counts for besides its contents, which also bounds their number.
const ENTRY_COST: u64 = 4096;
/// Removing a tree takes a descriptor for each level.
const MAX_DEPTH: usize = 256;
const MAX_LINKS: usize = 40;
const NOBODY: u32 = 65534;

/// Returns the number of entries.
pub fn unpack(source: impl BufRead, limit: u64) -> Result<u64> {
    let mut unpacker = Unpacker {
        archive: Archive::new(source, limit),
        parent: None,
        written: Paths::default(),
        pruned: Paths::default(),
        skipped: Paths::default(),
    };
    let mut count = 0;
    while let Some(entry) = unpacker.archive.next_entry()? {
        unpacker.apply(&entry).with_context(|| format!("cannot unpack {:?}", entry.path))?;
        count += 1;
    }
    unpacker.leave_parent()?;
    unpacker.archive.finish().map(|()| count)
}

/// A set that keeps only hashes, since an archive can hold millions of long paths.
#[derive(Default)]
struct Paths(HashSet<u64>, RandomState);

impl Paths {
    fn insert(&mut self, path: &Path) -> bool {
        self.0.insert(self.1.hash_one(path))
    }

    fn contains(&self, path: &Path) -> bool {
        self.0.contains(&self.1.hash_one(path))
    }
}

/// The folder that entries are going into.
struct Parent {
    named: PathBuf,
    real: PathBuf,
    /// Put back on leaving, since every new entry changes it.
    modified: Timespec,
}

struct Unpacker<R> {
    archive: Archive<R>,
    parent: Option<Parent>,
    /// What this layer has made or passed through, which its own whiteouts spare.
    written: Paths,
    /// Folders that hold nothing of lower layers any more.
    pruned: Paths,
    skipped: Paths,
}

impl<R: BufRead> Unpacker<R> {
    fn apply(&mut self, entry: &Entry) -> Result<()> {
        self.archive.budget.spend(ENTRY_COST)?;
        let path = absolute(&entry.path)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        // AUFS kept its own records in such folders.
        if parent.iter().any(|part| part.as_bytes().starts_with(WHITEOUT)) {
            return Ok(());
        }
        let hidden = name.as_bytes().strip_prefix(WHITEOUT);
        let Some(parent) = self.enter(parent, hidden.is_none())? else {
            ensure!(hidden.is_some(), "its parent is not a folder");
            return Ok(());
        };
        match hidden {
            None => self.create(entry, &parent.join(name)),
            Some(_) if name.as_bytes() == OPAQUE => self.remove_lower(parent),
            Some(b"" | b"." | b"..") => bail!("it is a whiteout of nothing"),
            Some(hidden) => self.remove_lower(parent.join(OsStr::from_bytes(hidden))),
        }
    }

    fn enter(&mut self, named: &Path, create: bool) -> Result<Option<PathBuf>> {
        if let Some(parent) = self.parent.as_ref().filter(|parent| parent.named == named) {
            return Ok(Some(parent.real.clone()));
        }
        self.leave_parent()?;
        let Some(real) = self.resolve(named, create)? else { return Ok(None) };
        for folder in real.ancestors() {
            if !self.written.insert(folder) {
                break;
            }
        }
        let modified = modified(&fs::metadata(&real)?);
        self.parent = Some(Parent { named: named.into(), real: real.clone(), modified });
        Ok(Some(real))
    }

    fn leave_parent(&mut self) -> io::Result<()> {
        self.parent.take().map_or(Ok(()), |parent| set_time(&parent.real, parent.modified))
    }

    /// Follows links to a folder, even those whose target has yet to be created.
    fn resolve(&mut self, folder: &Path, create: bool) -> Result<Option<PathBuf>> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut real, mut parts, mut links) = (PathBuf::new(), reversed(folder), 0);
        while let Some(part) = parts.pop() {
            if part == ".." {
                real.pop();
                continue;
            }
            real.extend(Some(part).filter(|part| part != "."));
            ensure!(real.iter().count() <= MAX_DEPTH, "it is more than {MAX_DEPTH} folders deep");
            match fs::symlink_metadata(&real) {
                Ok(found) if found.is_dir() => {}
                Ok(found) if found.is_symlink() => {
                    links += 1;
                    ensure!(links <= MAX_LINKS, "its path has a loop of links");
                    parts.extend(reversed(&fs::read_link(&real)?));
                    real.pop();
                }
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                Err(_) if create => {
                    self.archive.budget.spend(ENTRY_COST)?;
                    fs::create_dir(&real)?;
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(real))
    }

    /// Removes what lower layers have at and below `path`, wherever in the archive this comes.
    fn remove_lower(&mut self, path: PathBuf) -> Result<()> {
        if !self.written.contains(&path) {
            return disk::remove(&path);
        }
        let found = fs::symlink_metadata(&path).ok().filter(fs::Metadata::is_dir);
        if let Some(found) = found.filter(|_| self.pruned.insert(&path)) {
            for child in fs::read_dir(&path)? {
                self.remove_lower(child?.path())?;
            }
            set_time(&path, modified(&found))?;
        }
        Ok(())
    }

    fn create(&mut self, entry: &Entry, path: &Path) -> Result<()> {
        match entry.kind {
            EntryType::Directory => {
                match fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) {
                    true => clear_xattrs(path)?,
                    false => replace(path, || fs::create_dir(path))?,
                }
                describe(&File::open(path)?, entry)?;
            }
            EntryType::Regular => {
                let file = replace(path, || File::create_new(path))?;
                simmer_runtime::disk::check_room(&file)?;
                self.archive.copy(entry, &file)?;
                describe(&file, entry)?;
            }
            EntryType::Symlink => {
                replace(path, || symlink(&entry.link, path))?;
                let [user, group] = entry.owner.map(mappable);
                lchown(path, user, group)?;
                set_time(path, entry.modified)?;
            }
            EntryType::Link => self
                .link(entry, path)
                .with_context(|| format!("cannot link to {:?}", entry.link))?,
            // A sandbox gets its devices from us, and a pipe would block whoever reads the tree.
            _ => self.skip(path)?,
        }
        self.written.insert(path);
        Ok(())
    }

    fn skip(&mut self, path: &Path) -> Result<()> {
        self.skipped.insert(path);
        disk::remove(path)
    }

    fn link(&mut self, entry: &Entry, path: &Path) -> Result<()> {
        let target = absolute(&entry.link)?;
        let (parent, name) = target.parent().zip(target.file_name()).context("it is the root")?;
        let target = self.resolve(parent, false)?.context("it does not exist")?.join(name);
        let size = match fs::symlink_metadata(&target) {
            Err(_) if self.skipped.contains(&target) => return self.skip(path),
            found => found?.len(),
        };
        // Linking to a lower layer's file copies it into this one.
        if !self.written.contains(&target) {
            self.archive.budget.spend(size)?;
        }
        if target != path {
            replace(path, || fs::hard_link(&target, path))?;
        }
        Ok(())
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    let mut clean = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => ensure!(clean.pop(), "it contains \"..\" and leaves the root"),
            _ => {}
        }
    }
    Ok(clean)
}

/// Never writes to what is already there, which may be a link.
fn replace<T>(path: &Path, create: impl Fn() -> io::Result<T>) -> Result<T> {
    match create() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => disk::remove(path)?,
        created => return Ok(created?),
    }
    Ok(create()?)
}

/// A sandbox has 65536 ids.
fn mappable(id: u64) -> Option<u32> {
    Some(u16::try_from(id).map_or(NOBODY, u32::from))
}

/// Other names would steer overlayfs or the host's security modules.
fn is_harmless(xattr: &[u8]) -> bool {
    xattr == b"security.capability"
        || xattr.starts_with(b"system.posix_acl_")
        || xattr.starts_with(b"user.") && !xattr.starts_with(b"user.overlay.")
}

/// An entry's attributes replace those of the folder that is there already.
fn clear_xattrs(folder: &Path) -> Result<()> {
    let mut names = vec![0; 64 << 10];
    let length = rustix::fs::llistxattr(folder, &mut names).unwrap_or(0);
    let mut names = names[..length].split(|byte| *byte == 0).filter(|name| is_harmless(name));
    Ok(names.try_for_each(|name| rustix::fs::lremovexattr(folder, name))?)
}

fn describe(file: &File, entry: &Entry) -> Result<()> {
    // The owner comes first, since changing it clears setuid bits and capabilities.
    let [user, group] = entry.owner.map(mappable);
    fchown(file, user, group)?;
    rustix::fs::fchmod(file, entry.mode.into())?;
    for (name, value) in entry.xattrs().filter(|(name, _)| is_harmless(name)) {
        match rustix::fs::fsetxattr(file, name, value, XattrFlags::empty()) {
            Err(Errno::NOTSUP) if !name.starts_with(b"security.") => {}
            set => set.with_context(|| format!("cannot set {:.255}", name.escape_ascii()))?,
        }
    }
    Ok(rustix::fs::futimens(file, &times(entry.modified))?)
}

fn modified(found: &fs::Metadata) -> Timespec {
    Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() }
}

fn times(time: Timespec) -> Timestamps {
    Timestamps { last_access: time, last_modification: time }
}

fn set_time(path: &Path, time: Timespec) -> io::Result<()> {
    Ok(rustix::fs::utimensat(CWD, path, &times(time), AtFlags::SYMLINK_NOFOLLOW)?)
}
