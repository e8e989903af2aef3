//! Safe wrappers for the Linux calls that rustix lacks. All of Simmer's `unsafe` is here.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("Simmer runs on x86-64 Linux");

pub mod device;
pub mod mount;
pub mod net;
pub mod process;

use std::io;

/// Turns the C convention of -1 and `errno` into a result.
fn check<T: PartialEq + From<i8>>(value: T) -> io::Result<T> {
    if value == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(value) }
}
