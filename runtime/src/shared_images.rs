//! Read-only images that many sandboxes mount through one loop device, and so cache once.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use simmer_sys::device::attach_loop;

use crate::loop_disk::check_holds;

/// Each image's last device. One that no sandbox mounts any more has detached itself.
#[derive(Default)]
pub struct SharedImages(Mutex<HashMap<PathBuf, PathBuf>>);

fn mount(device: &Path) -> Result<OwnedFd> {
    let settings = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&settings, "source", device)?;
    mount::fsconfig_set_flag(&settings, "ro")?;
    mount::fsconfig_create(&settings).context("cannot mount a read-only volume")?;
    Ok(mount::fsmount(&settings, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?)
}

impl SharedImages {
    /// Gives a new mount, which is attached nowhere. Blocks.
    pub fn open(&self, image: &Path) -> Result<OwnedFd> {
        let mut devices = self.0.lock();
        // Held open, the device cannot pass to another image between this check and the mount.
        if let Some(device) = devices.get(image)
            && let Ok(_held) = File::open(device)
            && check_holds(device, image).is_ok()
            && let Ok(mounted) = mount(device)
        {
            return Ok(mounted);
        }
        let device = attach_loop(&File::open(image)?).context("cannot attach a loop device")?;
        devices.retain(|_, other| *other != device.path);
        devices.insert(image.into(), device.path.clone());
        mount(&device.path)
    }
}
