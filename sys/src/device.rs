//! Loop devices and the kernel's random pool.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use crate::check;

const LOOP_SET_DIRECT_IO: libc::Ioctl = 0x4c08;
const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// `struct loop_config`, with the fields that stay zero left unnamed.
#[repr(C)]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

const _: () = assert!(size_of::<LoopConfig>() == 304);

/// A loop device that detaches itself once this handle and every mount of it are gone.
pub struct LoopDevice {
    pub path: PathBuf,
    _open: File,
}

pub fn attach_loop(image: &File) -> io::Result<LoopDevice> {
    let control = File::open("/dev/loop-control")?;
    let config = LoopConfig {
        fd: image.as_raw_fd() as u32,
        block_size: 4096,
        before_flags: [0; 13],
        flags: LO_FLAGS_AUTOCLEAR,
        after_flags: [0; 30],
    };
    // Another process can take the free device first, or it can still be detaching.
    for _ in 0..1000 {
        // SAFETY: the request takes no argument.
        let number = check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let attached = File::options().read(true).write(true).open(&path).and_then(|device| {
            // SAFETY: `config` has the size and layout that the request reads.
            check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &config) })?;
            Ok(device)
        });
        match attached {
            Ok(device) => return Ok(LoopDevice { path, _open: device }),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENXIO)) => {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("no loop device stays free"))
}

/// Makes a loop device go past the page cache. Its I/O stands still for some milliseconds.
pub fn set_direct_io(device: &File) -> io::Result<()> {
    // SAFETY: the request takes a number, and reads no memory.
    check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_SET_DIRECT_IO, 1 as libc::c_ulong) })
        .map(drop)
}

/// Mixes `seed` into the kernel's pool and reseeds its generator at once.
pub fn reseed(seed: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: i32,
        length: i32,
        seed: [u8; 32],
    }
    let random = File::open("/dev/urandom")?;
    let info = PoolInfo { bits: 256, length: 32, seed };
    // SAFETY: the kernel reads the two counts and `length` bytes after them.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &info) })?;
    // SAFETY: the request takes no argument.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) }).map(drop)
}
