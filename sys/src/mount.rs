//! Mount attributes and file system freezing.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::check;

const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;

/// Makes the detached `mount` show its files' owners through `user_namespace`.
pub fn map_ids(mount: BorrowedFd, user_namespace: BorrowedFd) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        propagation: 0,
        userns_fd: user_namespace.as_raw_fd() as u64,
    };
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
