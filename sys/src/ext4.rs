//! The free blocks of a mounted ext4 file system that has blocks of 4 KiB.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::check;

const BLOCK: u64 = 4096;
/// What ext4 keeps back unasked, in blocks: a fiftieth of the disk, up to this.
const OWN_RESERVE: u64 = 4096;
const FS_IOC_GETFSMAP: libc::Ioctl = 0xc0c0_583b;
const SPECIAL_OWNER: u32 = 0x10;
const OWNER_FREE: u64 = 1;

/// Less what waits in the page cache to be written. It needs no way into the mount.
pub fn free_bytes(device: &Path) -> io::Result<u64> {
    let (number, mut answer) = (fs::metadata(device)?.rdev(), [0_u32; 8]);
    // SAFETY: the kernel writes one `struct ustat`, which has this size and starts with the count.
    check(unsafe { libc::syscall(libc::SYS_ustat, number, answer.as_mut_ptr()) })?;
    Ok(u64::from(answer[0]) * BLOCK)
}

/// The blocks that no program may take, not even root's. It stays with the mount that it was opened
/// on, even if the device passes to another.
pub struct Reserve {
    setting: File,
    device: PathBuf,
    blocks: u64,
}

impl Reserve {
    pub fn open(device: &Path) -> io::Result<Self> {
        let name = device.file_name().ok_or(io::ErrorKind::InvalidInput)?.display();
        let sectors = fs::read_to_string(format!("/sys/block/{name}/size"))?;
        let sectors: u64 = sectors.trim().parse().map_err(io::Error::other)?;
        let setting = format!("/sys/fs/ext4/{name}/reserved_clusters");
        let setting = File::options().write(true).open(setting)?;
        Ok(Self { setting, device: device.into(), blocks: sectors * 512 / BLOCK })
    }

    /// Makes writes fail with `ENOSPC` once they have taken `growth` more bytes, if there is a limit.
    pub fn leave(mut self, growth: Option<u64>) -> io::Result<()> {
        let kept = free_bytes(&self.device)?.saturating_sub(growth.unwrap_or(u64::MAX)) / BLOCK;
        let kept = kept.max(OWN_RESERVE.min(self.blocks / 50));
        self.setting.write_all(kept.to_string().as_bytes())
    }
}

/// `struct fsmap`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Extent {
    device: u32,
    flags: u32,
    start: u64,
    owner: u64,
    offset: u64,
    length: u64,
    reserved: [u64; 3],
}

/// `struct fsmap_head`, with room for its answers.
#[repr(C)]
struct Query {
    flags: [u32; 2],
    room: u32,
    found: u32,
    reserved: [u64; 6],
    after: Extent,
    until: Extent,
    extents: [Extent; 256],
}

/// The bytes of its device that are not in use. That holds only while the file system is frozen.
pub fn free_ranges(root: BorrowedFd) -> io::Result<Vec<Range<u64>>> {
    let (none, mut ranges) = (Extent::default(), Vec::new());
    let (device, flags, most) = (u32::MAX, u32::MAX, u64::MAX);
    let mut query = Query {
        flags: [0; 2],
        room: 256,
        found: 0,
        reserved: [0; 6],
        after: none,
        until: Extent { device, flags, start: most, owner: most, offset: most, ..none },
        extents: [none; 256],
    };
    loop {
        // SAFETY: the kernel reads the head, and writes it and at most `room` extents behind it.
        check(unsafe { libc::ioctl(root.as_raw_fd(), FS_IOC_GETFSMAP, &raw mut query) })?;
        let found = &query.extents[..query.found as usize];
        let free =
            found.iter().filter(|it| it.flags & SPECIAL_OWNER != 0 && it.owner == OWNER_FREE);
        ranges.extend(free.map(|extent| extent.start..extent.start + extent.length));
        match found.last() {
            Some(last) if query.found == query.room => query.after = *last,
            _ => return Ok(ranges),
        }
    }
}
