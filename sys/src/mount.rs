//! Mount attributes, and freezing and probing file systems.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;

use crate::check;

const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;

/// Makes the detached `mount` show its files' owners through `user_namespace`.
pub fn map_ids(mount: BorrowedFd, user_namespace: BorrowedFd) -> io::Result<()> {
    let flags = libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_NODEV;
    set_attributes(mount, flags, user_namespace.as_raw_fd() as u64)
}

pub fn make_read_only(mount: BorrowedFd) -> io::Result<()> {
    set_attributes(mount, libc::MOUNT_ATTR_RDONLY, 0)
}

fn set_attributes(mount: BorrowedFd, attr_set: u64, userns_fd: u64) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd };
    // SAFETY: the kernel reads the empty path and the structure, whose size is given.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &attributes,
            size_of_val(&attributes),
        )
    })
    .map(drop)
}

/// Flushes the file system that holds `file` and blocks writes to it, or lets them go on.
pub fn set_frozen(file: BorrowedFd, frozen: bool) -> io::Result<()> {
    let request = if frozen { FIFREEZE } else { FITHAW };
    // SAFETY: both requests ignore their argument.
    check(unsafe { libc::ioctl(file.as_raw_fd(), request, 0) }).map(drop)
}

/// Fails if the file system that holds `folder` has lost a write. It makes one of its own.
pub fn probe(folder: BorrowedFd) -> io::Result<()> {
    probe_journal(folder)?;
    Ok(rustix::fs::syncfs(folder)?)
}

/// This is like [`probe`], but flushes nothing, and so sees only failures that have already
/// happened.
pub fn probe_journal(folder: BorrowedFd) -> io::Result<()> {
    // A flush may report a failure only once, perhaps to another program. But a journal that has
    // given up refuses every transaction, even one that finds nothing to remove.
    match rustix::fs::fremovexattr(folder, "user.simmer.probe") {
        Err(error @ (Errno::IO | Errno::ROFS)) => Err(error.into()),
        _ => Ok(()),
    }
}
