//! Ranges of host user ids, unique among all the gateways of a host.
//!
//! A lease is a symbolic link from the range's number to its sandbox's folder, and one back.
//! Creating a link is atomic, and it outlives a gateway that crashes, as the sandbox does.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, bail};
use simmer_protocol::launch::ID_RANGE;

const LEASES: &str = "/run/simmer/ids";
const BACK_LINK: &str = "ids";
/// Above what login users and container tools are given, and below 2^31, which trips old code.
const FIRST_ID: u32 = 0x4000_0000;
const RANGES: u32 = 0x3fff;

pub struct Ids {
    next: AtomicU32,
}

impl Ids {
    pub fn open() -> Result<Self> {
        let mut folder = fs::DirBuilder::new();
        folder.recursive(true).mode(0o700).create(LEASES).context("cannot create /run/simmer")?;
        Ok(Self { next: AtomicU32::new(rand::random_range(0..RANGES)) })
    }

    /// The first id of a range that now belongs to the sandbox in `dir`.
    pub fn lease(&self, dir: &Path) -> Result<u32> {
        for _ in 0..RANGES {
            let number = self.next.fetch_add(1, Ordering::Relaxed) % RANGES;
            let lease = Path::new(LEASES).join(number.to_string());
            // The way back comes first, so that a crash leaves no lease that cannot be found.
            symlink(&lease, dir.join(BACK_LINK))?;
            match symlink(dir, &lease) {
                Ok(()) => return Ok(FIRST_ID + number * ID_RANGE),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    fs::remove_file(dir.join(BACK_LINK))?;
                }
                Err(error) => return Err(error).context("cannot lease user ids"),
            }
        }
        bail!("all {RANGES} ranges of user ids are in use")
    }

    pub fn release(&self, dir: &Path) {
        let Ok(lease) = fs::read_link(dir.join(BACK_LINK)) else { return };
        // After a reboot the number may be another sandbox's.
        if fs::read_link(&lease).is_ok_and(|owner| owner == dir) {
            let _ = fs::remove_file(lease);
        }
        let _ = fs::remove_file(dir.join(BACK_LINK));
    }
}
