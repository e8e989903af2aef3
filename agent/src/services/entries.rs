//! Describing, listing, making, moving and removing files.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use simmer_protocol::Failure;
use simmer_protocol::services::{Entry, EntryKind};
use tokio::task::yield_now;

use crate::account::{Account, Names};
use crate::failure::{Explain, Result};
use crate::files::make_folders;

const MAX_ENTRIES: usize = 100_000;
/// Notes on a file are extended attributes with this prefix.
const NOTE: &str = "user.simmer.";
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
        path: path.to_string_lossy().into(),
        kind,
        link: link.transpose()?.map(|link| link.to_string_lossy().into()),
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
    let read = |name: &[u8]| {
        let (key, mut value) = (str::from_utf8(name).ok()?.strip_prefix(NOTE)?, [0; 4096]);
        let length = rustix::fs::getxattr(path, name, &mut value).ok()?;
        Some((key.into(), String::from_utf8_lossy(&value[..length]).into()))
    };
    names[..length].split(|byte| *byte == 0).filter_map(read).collect()
}

pub fn stat(path: &str) -> Result<Entry> {
    describe(Path::new(path), &Names::read()).or_cannot(format_args!("find {path:?}"))
}

pub fn annotate(path: &str, notes: &BTreeMap<String, String>) -> Result<Entry> {
    for (key, value) in notes {
        rustix::fs::setxattr(path, format!("{NOTE}{key}"), value.as_bytes(), XattrFlags::empty())
            .or_cannot(format_args!("keep metadata on {path:?}"))?;
    }
    stat(path)
}

/// In the order of their paths.
pub async fn list(path: &str, depth: u32) -> Result<Vec<Entry>> {
    let (names, mut entries) = (Names::read(), Vec::new());
    let mut folders = vec![(PathBuf::from(path), 1)];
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
    match fs::metadata(path) {
        Ok(old) if old.is_dir() => return Ok(None),
        Ok(_) => return Err(Failure::invalid(format!("{path:?} exists, and is not a folder"))),
        Err(_) => make_folders(Path::new(path), owner).or_cannot(format_args!("make {path:?}"))?,
    }
    stat(path).map(Some)
}

pub fn rename(from: &str, to: &str, owner: &Account) -> Result<Entry> {
    let attempt = || {
        fs::symlink_metadata(from)?;
        Path::new(to).parent().map_or(Ok(()), |folder| make_folders(folder, owner))?;
        fs::rename(from, to)
    };
    attempt().or_cannot(format_args!("move {from:?} to {to:?}"))?;
    stat(to)
}

pub async fn remove(path: &str) -> Result<()> {
    if path == "/" {
        return Err(Failure::invalid("cannot remove the root"));
    }
    // A folder comes up twice: to be emptied, then to be removed.
    let (mut pending, mut visited) = (vec![(PathBuf::from(path), false)], 0);
    while let Some((path, emptied)) = pending.pop() {
        let mut step = || match fs::symlink_metadata(&path)?.is_dir() {
            false => fs::remove_file(&path),
            true if emptied => fs::remove_dir(&path),
            true => {
                let children = fs::read_dir(&path)?.flatten();
                pending.push((path.clone(), true));
                pending.extend(children.map(|child| (child.path(), false)));
                Ok(())
            }
        };
        match step() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            done => done.or_cannot(format_args!("remove {path:?}"))?,
        }
        visited += 1;
        if visited % STRIDE == 0 {
            yield_now().await;
        }
    }
    Ok(())
}
