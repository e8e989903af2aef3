//! Sparse files: making, copying and checking disk and memory images.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, StatVfs};
use rustix::io::Errno;
use xxhash_rust::xxh64::Xxh64;

use crate::privilege;

const BLOCK: usize = 4096;
/// A copy of this size may dip into the floor, so that a new sandbox can still be made.
const SMALL_COPY: usize = 4 << 20;
static ZEROS: [u8; BLOCK] = [0; BLOCK];

#[derive(Debug, thiserror::Error)]
#[error("the sandbox's disk has lost a write")]
pub struct LostWrite;

#[derive(Debug, thiserror::Error)]
#[error("the disk is full, or nearly")]
pub struct Full;

/// Calls `visit` with the offset and bytes of each run of blocks that are not all zero.
pub fn scan(file: &File, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; 64 * BLOCK];
    let mut offset = 0;
    loop {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(()),
            found => found? / BLOCK as u64 * BLOCK as u64,
        };
        let hole = rustix::fs::seek(file, SeekFrom::Hole(offset + 1)).unwrap_or(0);
        let end = hole.max(offset + 1).next_multiple_of(BLOCK as u64).min(file.metadata()?.len());
        while offset < end {
            let length = buffer.len().min((end - offset) as usize);
            file.read_exact_at(&mut buffer[..length], offset)?;
            scan_bytes(offset, &buffer[..length], &mut visit)?;
            offset += length as u64;
        }
    }
}

/// This is like `scan`, for bytes that belong at `offset` in a file.
pub fn scan_bytes(
    mut offset: u64,
    mut rest: &[u8],
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    while let Some(first) = rest.chunks(BLOCK).next() {
        let is_zero = |block: &[u8]| block == &ZEROS[..block.len()];
        let zero = is_zero(first);
        let alike = rest.chunks(BLOCK).take_while(|block| is_zero(block) == zero);
        let (run, after) = rest.split_at(alike.map(<[u8]>::len).sum());
        if !zero {
            visit(offset, run)?;
        }
        offset += run.len() as u64;
        rest = after;
    }
    Ok(())
}

pub fn create(path: &Path) -> Result<File> {
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).truncate(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot create {path:?}"))
}

/// Shares blocks if the file system can, and otherwise copies only those that hold data.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let source = File::open(from).with_context(|| format!("cannot open {from:?}"))?;
    let target = create(to)?;
    if rustix::fs::ioctl_ficlone(&target, &source).is_ok() {
        return Ok(());
    }
    let mut copied = 0;
    let write = |offset, data: &[u8]| {
        copied += data.len();
        if copied > SMALL_COPY {
            check_room(&target)?;
        }
        target.write_all_at(data, offset)
    };
    target
        .set_len(source.metadata()?.len())
        .and_then(|()| scan(&source, write))
        .with_context(|| format!("cannot copy {from:?}"))
}

/// Detects damage, not tampering. It does not depend on where the file has holes.
pub fn checksum(path: &Path) -> Result<String> {
    let file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
    let mut hash = Xxh64::new(file.metadata()?.len());
    scan(&file, |offset, data| {
        for (offset, block) in (offset..).step_by(BLOCK).zip(data.chunks(BLOCK)) {
            hash.update(&offset.to_le_bytes());
            hash.update(block);
        }
        Ok(())
    })
    .with_context(|| format!("cannot read {path:?}"))?;
    Ok(format!("{:016x}", hash.digest()))
}

pub fn allocated_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512)
}

/// Flushes a file, or a folder's entries.
pub fn sync(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .with_context(|| format!("cannot flush {path:?}"))
}

/// Moves a finished file or folder into place, durably.
pub fn commit(draft: &Path, path: &Path) -> Result<()> {
    sync(draft)?;
    fs::rename(draft, path).with_context(|| format!("cannot create {path:?}"))?;
    path.parent().map_or(Ok(()), sync)
}

/// This is for a folder that never changes. If another has put it there meanwhile, that one stays.
pub fn commit_once(draft: &Path, path: &Path) -> Result<()> {
    commit(draft, path).or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
}

/// Replaces a small file so that a crash leaves the old one or the new one.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let draft = path.with_extension("draft");
    create(&draft)?.write_all(contents).with_context(|| format!("cannot write {path:?}"))?;
    commit(&draft, path)
}

/// Removes a file or a tree, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    let removed = match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => match privilege::is_entered() {
            // A guest made this tree, and `rm` is safe from its links and its depth.
            true => return run(Command::new("rm").args(["-rf", "--"]).arg(path)).map(drop),
            false => fs::remove_dir_all(path),
        },
        other => other,
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {path:?}")),
    }
}

/// Runs a host tool, and fails with what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output = command.output().with_context(|| format!("cannot run {program:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program:?} failed: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Makes an ext4 image that is nearly all holes, holding a copy of `contents`.
pub fn format(path: &Path, size_mib: u64, contents: Option<&Path>, extra: &[&str]) -> Result<()> {
    create(path)?.set_len(size_mib << 20)?;
    let mut mkfs = Command::new("mkfs.ext4");
    mkfs.env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin")
        .args(["-q", "-F", "-T", "default", "-b", "4096", "-m", "0"])
        .args(["-O", "sparse_super2,^resize_inode"])
        .args(["-E", "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,nodiscard"])
        .args(extra);
    if let Some(contents) = contents {
        mkfs.arg("-d").arg(contents);
    }
    let made = run(mkfs.arg(path)).map_err(|error| blame_if_full(error, path));
    made.map(drop).context("cannot make a disk (is e2fsprogs installed?)")
}

/// An image that a sandbox will write to, and that must survive a power cut.
pub fn format_journaled(path: &Path, size_mib: u32, contents: Option<&Path>) -> Result<()> {
    let journal = format!("size={}", journal_mib(size_mib.into()));
    format(path, size_mib.into(), contents, &["-J", &journal])
}

fn journal_mib(size_mib: u64) -> u64 {
    (size_mib / 64).clamp(4, 32)
}

/// About what such an image sets aside for its journal and its inodes. Most of that stays a hole.
pub(crate) fn overhead(size: u64) -> u64 {
    (journal_mib(size >> 20) << 20) + size / 64 + size / 16384
}

/// Whether an error comes down to a full disk. Its text never decides, since a sandbox's output
/// can be part of that.
pub fn is_full(error: &anyhow::Error) -> bool {
    let kind = |cause: &(dyn std::error::Error + 'static)| match cause.downcast_ref::<Errno>() {
        Some(errno) => Some(errno.kind()),
        None => cause.downcast_ref().map(io::Error::kind),
    };
    let means_full = |kind| matches!(kind, ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    error.is::<Full>() || error.chain().filter_map(kind).any(means_full)
}

/// Explains the failure of another program, which was writing to `path` and gives only words.
pub(crate) fn blame_if_full(error: anyhow::Error, path: &Path) -> anyhow::Error {
    if is_nearly_full(path) { error.context(Full) } else { error }
}

/// Whether the next writes under `folder` may fail.
pub fn is_nearly_full(folder: &Path) -> bool {
    Room::of(folder).is_ok_and(Room::is_nearly_full)
}

/// Fails if more of sandboxes' data would take the disk that holds `file` below its floor.
pub fn check_room(file: &File) -> io::Result<()> {
    match Room::from(rustix::fs::fstatvfs(file)?).above_floor() {
        0 => Err(ErrorKind::StorageFull.into()),
        _ => Ok(()),
    }
}

/// The free bytes of one of the host's disks.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Room {
    pub free: u64,
    /// What is kept for records, for journals, and for writes that are on their way.
    pub floor: u64,
}

impl From<StatVfs> for Room {
    fn from(disk: StatVfs) -> Self {
        let floor = (disk.f_blocks * disk.f_frsize / 20).clamp(256 << 20, 2 << 30);
        Self { free: disk.f_bavail * disk.f_frsize, floor }
    }
}

impl Room {
    pub fn of(path: &Path) -> io::Result<Self> {
        Ok(rustix::fs::statvfs(path)?.into())
    }

    pub fn above_floor(self) -> u64 {
        self.free.saturating_sub(self.floor)
    }

    /// Whether not even a new sandbox's first blocks can be spared.
    pub fn is_critical(self) -> bool {
        self.free < self.floor / 4
    }

    pub fn is_nearly_full(self) -> bool {
        self.free < 64 << 20
    }
}

/// Removes what a crash left in `folder` between writing files and writing their record.
pub fn sweep(folder: &Path, listed: std::collections::HashSet<&str>) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {folder:?}"))?;
    let entries = folder.read_dir()?.flatten();
    let mut strays =
        entries.filter(|entry| !listed.contains(&*entry.file_name().to_string_lossy()));
    strays.try_for_each(|entry| remove(&entry.path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cause_and_never_a_text_makes_a_disk_full() {
        let written = fs::write("/dev/full", "text").context("cannot write").unwrap_err();
        assert!(is_full(&written) && is_full(&Errno::DQUOT.into()));
        assert!(!is_full(&anyhow::anyhow!("it printed {written:#}")));
    }

    #[test]
    fn copies_and_checksums_see_content_and_not_holes() {
        let folder = tempfile::tempdir().unwrap();
        let [dense, sparse] = ["dense", "sparse"].map(|name| folder.path().join(name));
        let mut content = vec![0; (4 << 20) + 5];
        for at in [0, 4095, 4096, 300_000, (4 << 20) + 4] {
            content[at] = 7;
        }
        fs::write(&dense, &content).unwrap();
        copy(&dense, &sparse).unwrap();
        assert_eq!(fs::read(&sparse).unwrap(), content);
        assert_eq!(checksum(&dense).unwrap(), checksum(&sparse).unwrap());

        File::options().write(true).open(&sparse).unwrap().write_all_at(&[1], 2 << 20).unwrap();
        assert_ne!(checksum(&dense).unwrap(), checksum(&sparse).unwrap());
    }
}
