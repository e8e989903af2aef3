//! The upper folders of a sandbox's overlays, which hold what it has changed.
//!
//! The sandbox decides what is in them, so no link is followed.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, openat2};

/// The listing stops once its paths take this much. The shallowest come first.
const MAX_BYTES: usize = 16 << 20;
const OPAQUE_MARKS: [&str; 2] = ["trusted.overlay.opaque", "user.overlay.opaque"];
/// Each upper folder on the disk, and where the sandbox sees it.
const UPPERS: [(&str, &str); 2] = [("root", ""), ("usr", "/usr")];

fn open(disk: BorrowedFd, upper: &str, path: &str) -> io::Result<OwnedFd> {
    let (flags, confined) =
        (OFlags::DIRECTORY | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
    Ok(openat2(disk, format!("{upper}{path}"), flags, Mode::empty(), confined)?)
}

/// Gives the files and the marks of deletion. A folder is given, with a final slash, only if it hides the
/// one beneath it.
fn list(disk: BorrowedFd) -> io::Result<Vec<String>> {
    let mut folders: VecDeque<_> = UPPERS.map(|upper| (upper, String::new())).into();
    let (mut paths, mut bytes) = (Vec::new(), 0);
    while let Some(((upper, seen_at), path)) = folders.pop_front() {
        // It may have gone, or lie deeper than a path can name.
        let Ok(folder) = open(disk, upper, &path) else { continue };
        let is_marked = |mark: &&str| rustix::fs::fgetxattr(&folder, *mark, &mut [0u8; 1]).is_ok();
        paths.extend(OPAQUE_MARKS.iter().any(is_marked).then(|| format!("{seen_at}{path}/")));
        for entry in Dir::new(folder)? {
            let entry = entry?;
            let Ok(name) = entry.file_name().to_str() else { continue };
            bytes += path.len() + name.len() + 8;
            match entry.file_type() {
                _ if bytes > MAX_BYTES => return Ok(paths),
                _ if [".", ".."].contains(&name) => {}
                FileType::Directory => {
                    folders.push_back(((upper, seen_at), format!("{path}/{name}")))
                }
                _ => paths.push(format!("{seen_at}{path}/{name}")),
            }
        }
    }
    Ok(paths)
}

/// Removes what `list` gave. A folder keeps its files, and only stops hiding. The overlay shows the change
/// once it is mounted again.
fn remove(disk: BorrowedFd, paths: &[String]) -> io::Result<()> {
    for (path, (upper, seen_at)) in paths.iter().flat_map(|path| UPPERS.map(|it| (path, it))) {
        let Some((folder, name)) = path.strip_prefix(seen_at).and_then(|it| it.rsplit_once('/'))
        else {
            continue;
        };
        let Ok(folder) = open(disk, upper, folder) else { continue };
        if name.is_empty() {
            OPAQUE_MARKS.iter().for_each(|mark| _ = rustix::fs::fremovexattr(&folder, *mark));
        } else if let Err(error) = rustix::fs::unlinkat(&folder, name, AtFlags::empty())
            && error != rustix::io::Errno::NOENT
        {
            return Err(error.into());
        }
    }
    Ok(())
}

/// Removes the paths `dropped`, and lists what is left.
pub fn review(disk: BorrowedFd, dropped: &[String]) -> io::Result<Vec<String>> {
    remove(disk, dropped).and_then(|()| list(disk))
}
