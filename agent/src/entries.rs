//! Describing, listing, making, moving and removing files.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use simmer_protocol::Failure;
use simmer_protocol::names::{to_path, to_text};
use simmer_protocol::services::{Entry, EntryKind};
use tokio::task::yield_now;

use crate::account::{Account, Names};
use crate::failure::{Explain, Result};
use crate::files::make_folders;

const MAX_ENTRIES: usize = 100_000;
/// Notes on a file are extended attributes with one of these prefixes. New ones get the first, which
/// programs for E2B read. Stored files may have the second.
const NOTES: [&str; 2] = ["user.e2b.", "user.simmer."];
/// How many files to visit before other requests get a turn.
const STRIDE: usize = 256;

pub fn describe(path: &Path, names: &Names) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path)?;
    let link = own.is_symlink().then(|| fs::canonicalize(path).or_else(|_| fs::read_link(path)));
    let target = if link.is_some() { fs::metadata(path).ok() } else { Some(own.clone()) };
    let kind = target.and_then(|target| {
        target.is_dir().then_some(EntryKind::Folder).or(target.is_file().then_some(EntryKind::File))
    });
    Ok(Entry {
        path: to_text(path),
        kind,
        link: link.transpose()?.map(|link| to_text(&link)),
        size: own.len(),
        mode: own.mode() & 0o7777,
        owner: names.user(own.uid()),
        group: names.group(own.gid()),
        modified_ms: (own.mtime().max(0) as u64).saturating_mul(1000)
            + own.mtime_nsec() as u64 / 1_000_000,
        notes: notes(path),
    })
}

fn notes(path: &Path) -> BTreeMap<String, String> {
    let mut names = [0; 4096];
    let length = rustix::fs::listxattr(path, &mut names).unwrap_or(0);
    let read = |prefix, name: &[u8]| {
        let (key, mut value) = (str::from_utf8(name).ok()?.strip_prefix(prefix)?, [0; 4096]);
        let length = rustix::fs::getxattr(path, name, &mut value).ok()?;
        Some((key.into(), String::from_utf8_lossy(&value[..length]).into()))
    };
    let names = names[..length].split(|byte| *byte == 0);
    let with = |prefix| names.clone().filter_map(move |name| read(prefix, name));
    NOTES.into_iter().rev().flat_map(with).collect()
}

pub fn stat(path: &str) -> Result<Entry> {
    describe(&to_path(path), &Names::read()).or_cannot(format_args!("find {path:?}"))
}

pub fn annotate(path: &str, notes: &BTreeMap<String, String>) -> Result<Entry> {
    for (key, value) in notes {
        rustix::fs::setxattr(
            to_path(path),
            format!("{}{key}", NOTES[0]),
            value.as_bytes(),
            XattrFlags::empty(),
        )
        .or_cannot(format_args!("keep metadata on {path:?}"))?;
    }
    stat(path)
}

/// Lists entries in the order of their paths.
pub async fn list(path: &str, depth: u32) -> Result<Vec<Entry>> {
    let (names, mut entries) = (Names::read(), Vec::new());
    let mut folders = vec![(to_path(path), 1)];
    while let Some((folder, level)) = folders.pop() {
        let children = match fs::read_dir(&folder) {
            Err(error) if level > 1 && error.kind() == io::ErrorKind::NotFound => continue,
            children => children.or_cannot(format_args!("list {folder:?}"))?,
        };
        for child in children.flatten() {
            // It may have gone since it was listed.
            let Ok(entry) = describe(&child.path(), &names) else { continue };
            if level < depth && entry.kind == Some(EntryKind::Folder) && entry.link.is_none() {
                folders.push((child.path(), level + 1));
            }
            entries.push(entry);
            if entries.len() > MAX_ENTRIES {
                return Err(Failure::invalid(format!("{path:?} has over {MAX_ENTRIES} entries")));
            } else if entries.len() % STRIDE == 0 {
                yield_now().await;
            }
        }
    }
    entries.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
    Ok(entries)
}

pub fn make_dir(path: &str, owner: &Account) -> Result<Option<Entry>> {
    match fs::metadata(to_path(path)) {
        Ok(old) if old.is_dir() => return Ok(None),
        Ok(_) => return Err(Failure::invalid(format!("{path:?} exists, and is not a folder"))),
        Err(_) => make_folders(&to_path(path), owner).or_cannot(format_args!("make {path:?}"))?,
    }
    stat(path).map(Some)
}

pub fn rename(from: &str, to: &str, owner: &Account) -> Result<Entry> {
    let attempt = || {
        let (from, to) = (to_path(from), to_path(to));
        fs::symlink_metadata(&from)?;
        to.parent().map_or(Ok(()), |folder| make_folders(folder, owner))?;
        fs::rename(from, to)
    };
    attempt().or_cannot(format_args!("move {from:?} to {to:?}"))?;
    stat(to)
}

pub async fn remove(path: &str) -> Result<()> {
    if path == "/" {
        return Err(Failure::invalid("cannot remove the root"));
    }
    match remove_tree(&to_path(path)).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        done => done.or_cannot(format_args!("remove {path:?}")),
    }
}

/// It holds one folder open and names the rest from there, so no depth is too great.
async fn remove_tree(path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let (mut folder, mut visited) = (rustix::fs::open(parent, flags, Mode::empty())?, 0);
    // Each level has a folder's inode, and what is left in that folder. The last of that is being
    // emptied.
    let mut levels =
        vec![(rustix::fs::fstat(&folder)?.st_ino, vec![CString::new(name.as_bytes())?])];
    while let Some((_, names)) = levels.last_mut() {
        let Some(name) = names.last() else {
            levels.pop();
            let Some((inode, names)) = levels.last_mut() else { break };
            folder = rustix::fs::openat(&folder, "..", flags, Mode::empty())?;
            if rustix::fs::fstat(&folder)?.st_ino != *inode {
                return Err(io::Error::other("it was moved meanwhile"));
            }
            rustix::fs::unlinkat(&folder, names.pop().unwrap_or_default(), AtFlags::REMOVEDIR)?;
            continue;
        };
        match rustix::fs::unlinkat(&folder, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => drop(names.pop()),
            Err(Errno::ISDIR) => {
                folder =
                    rustix::fs::openat(&folder, name, flags | OFlags::NOFOLLOW, Mode::empty())?;
                let names =
                    Dir::read_from(&folder)?.flatten().map(|entry| entry.file_name().to_owned());
                let names =
                    names.filter(|name| ![c".", c".."].contains(&name.as_c_str())).collect();
                levels.push((rustix::fs::fstat(&folder)?.st_ino, names));
            }
            Err(error) => return Err(error.into()),
        }
        visited += 1;
        if visited % STRIDE == 0 {
            yield_now().await;
        }
    }
    Ok(())
}
