//! Safe wrappers for the Linux calls that rustix lacks. All of Simmer's `unsafe` is here.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("Simmer runs on x86-64 Linux");

pub mod bpf;
pub mod device;
pub mod epoll;
pub mod ext4;
pub mod mount;
pub mod net;
pub mod netlink;
pub mod passing;
pub mod process;
pub mod procfs;
pub mod seccomp;
pub mod tproxy;
pub mod upper;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use tokio::io::unix::AsyncFd;

/// Turns the C convention of -1 and `errno` into a result.
fn check<T: PartialEq + From<i8>>(value: T) -> io::Result<T> {
    if value == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(value) }
}

/// Registers a descriptor with the current tokio runtime.
pub fn watch(fd: OwnedFd) -> io::Result<AsyncFd<File>> {
    // SAFETY: a `File` owns its descriptor, which so stays open for as long as the result.
    Ok(unsafe { AsyncFd::register(File::from(fd)) }?)
}
