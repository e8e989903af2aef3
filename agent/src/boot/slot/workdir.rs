//! A slot's working directory, in which every exec of code has a file for a while.
//!
//! That changes the folder's times, which would otherwise cost a new mount of the root. So it is
//! copied up ahead, and serves again if its times are all that has changed.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, IFlags, Mode, OFlags, ResolveFlags, Timespec, Timestamps};

#[derive(Clone)]
pub struct Workdir {
    /// Its path in the overlay's upper folder.
    pub upper: PathBuf,
    times: Timestamps,
    traits: Traits,
}

/// All that a sandbox can set on an empty folder, but for its times.
#[derive(Clone, PartialEq)]
struct Traits {
    mode: u32,
    owner: (u32, u32),
    size: i64,
    flags: IFlags,
    attributes: Vec<u8>,
}

fn traits(folder: &File) -> io::Result<Traits> {
    let (found, mut names) = (rustix::fs::fstat(folder)?, [0; 256]);
    let length = rustix::fs::flistxattr(folder, &mut names)?;
    Ok(Traits {
        mode: found.st_mode,
        owner: (found.st_uid, found.st_gid),
        size: found.st_size,
        flags: rustix::fs::ioctl_getflags(folder)?,
        attributes: names[..length].to_vec(),
    })
}

impl Workdir {
    /// `None` unless `path` is a plain folder of the root's own overlay.
    pub fn copy_up(path: &str) -> Option<Self> {
        let inside =
            Path::new(path).strip_prefix("/").ok().filter(|it| it.iter().next().is_some())?;
        let root = rustix::fs::openat(CWD, "root", OFlags::PATH, Mode::empty()).ok()?;
        let plainly = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let folder =
            rustix::fs::openat2(root, inside, OFlags::DIRECTORY, Mode::empty(), plainly).ok()?;
        let modified = Timespec { tv_sec: rustix::fs::fstat(&folder).ok()?.st_mtime, tv_nsec: 0 };
        let times = Timestamps { last_access: modified, last_modification: modified };
        rustix::fs::futimens(&folder, &times).ok()?;

        let upper = Path::new("disk/root").join(inside);
        let traits = traits(&File::open(&upper).ok()?).ok()?;
        // Only names are compared, so there must be none whose value a sandbox can change.
        let mut names = traits.attributes.split(|byte| *byte == 0);
        let is_plain = names.all(|name| name.is_empty() || name.starts_with(b"trusted."));
        is_plain.then_some(Self { upper, times, traits })
    }

    /// Only while the folders above it are unchanged. Returns whether it is as new again.
    pub fn reset(&self) -> io::Result<bool> {
        let folder = File::open(&self.upper)?;
        // Every folder lists itself and its parent.
        if traits(&folder)? != self.traits || Dir::read_from(&folder)?.nth(2).is_some() {
            return Ok(false);
        }
        rustix::fs::futimens(&folder, &self.times)?;
        Ok(true)
    }
}
