//! Ranges of host user ids, unique among all the gateways of a host.
//!
//! A reservation is a symbolic link from the range's number to its sandbox's folder, and one back.
//! Creating a link is atomic, and it outlives a gateway that crashes, as the sandbox does.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, bail};
use simmer_protocol::launch::ID_RANGE;

const LEASES: &str = "/run/simmer/ids";
/// Above login users and the defaults of `/etc/subuid`, and below 2^31, which trips old code.
/// `systemd-nspawn` may also pick its ranges here.
const FIRST_ID: u32 = 0x4000_0000;
const RANGES: u32 = 0x3fff;

/// A folder's leases are numbered from 0, without gaps.
fn back_link(dir: &Path, index: usize) -> PathBuf {
    dir.join(if index == 0 { "ids".into() } else { format!("ids.{index}") })
}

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
    pub fn reserve(&self, dir: &Path, index: usize) -> Result<u32> {
        for _ in 0..RANGES {
            let number = self.next.fetch_add(1, Ordering::Relaxed) % RANGES;
            let reservation = Path::new(LEASES).join(number.to_string());
            // The way back comes first, so that a crash leaves no reservation that cannot be found.
            symlink(&reservation, back_link(dir, index))?;
            match symlink(dir, &reservation) {
                Ok(()) => return Ok(FIRST_ID + number * ID_RANGE),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    fs::remove_file(back_link(dir, index))?;
                }
                Err(error) => return Err(error).context("cannot reserve user ids"),
            }
        }
        bail!("all {RANGES} ranges of user ids are in use")
    }

    pub fn release(&self, dir: &Path) {
        let leases: Vec<_> = (0..).map_while(|at| fs::read_link(back_link(dir, at)).ok()).collect();
        for (index, reservation) in leases.iter().enumerate().rev() {
            // After a reboot the number may be another sandbox's.
            if fs::read_link(reservation).is_ok_and(|owner| owner == dir) {
                let _ = fs::remove_file(reservation);
            }
            let _ = fs::remove_file(back_link(dir, index));
        }
    }
}
