//! A namespace sandbox's disk, reached from the host through its loop device.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use simmer_sys::ext4::{self, Reserve};

use crate::disk::{self, LostWrite};
use crate::space::Volumes;

pub fn attribute(device: &Path, name: &str) -> Result<String> {
    let folder = Path::new("/sys/block").join(device.file_name().context("not a device")?);
    Ok(fs::read_to_string(folder.join("loop").join(name))?.trim_end().to_owned())
}

/// The sandbox's id and the image's name. The rest of the path may be another mount namespace's.
pub fn image_of(device: &Path) -> Result<PathBuf> {
    let path = PathBuf::from(attribute(device, "backing_file")?);
    Ok(path.iter().skip(path.iter().count().saturating_sub(2)).collect())
}

pub fn check_holds(device: &Path, image: &Path) -> Result<()> {
    let mounted = image_of(device)?;
    ensure!(mounted.iter().count() == 2 && image.ends_with(mounted), "{image:?} is not mounted");
    Ok(())
}

/// The root of the file system that a sandbox has mounted from `image`, reached without
/// following any path of the sandbox's: mounting a device again gives the same file system.
pub fn open_mounted(image: &Path, device: &Path) -> Result<OwnedFd> {
    // Held open, the device cannot pass to another sandbox between this check and the mount.
    let _held = File::open(device)?;
    check_holds(device, image)?;
    let settings = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&settings, "source", device)?;
    mount::fsconfig_create(&settings).map_err(|error| match error {
        // On older kernels a failed disk turns read-only, and then refuses a writable mount.
        Errno::BUSY => anyhow!(error).context(LostWrite),
        _ => anyhow!(error).context(format!("cannot open {device:?}")),
    })?;
    let root = mount::fsmount(&settings, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(rustix::fs::openat(root, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

pub struct LoopDisks {
    /// Each image is listed with its device.
    disks: Vec<(PathBuf, PathBuf)>,
    may_be_limited: AtomicBool,
}

impl LoopDisks {
    pub fn new(disks: Vec<(PathBuf, PathBuf)>) -> Self {
        // An earlier gateway may have left a limit.
        Self { disks, may_be_limited: true.into() }
    }
}

impl Volumes for LoopDisks {
    fn used(&self) -> u64 {
        let used = |(image, device): &(PathBuf, PathBuf)| {
            let (size, free) = (fs::metadata(image)?.len(), ext4::free_bytes(device)?);
            check_holds(device, image).map(|()| size.saturating_sub(free + disk::overhead(size)))
        };
        self.disks.iter().flat_map(used).sum()
    }

    fn allow(&self, growth: Option<u64>) {
        if !self.may_be_limited.swap(growth.is_some(), Relaxed) && growth.is_none() {
            return;
        }
        for (image, device) in &self.disks {
            let limit = || {
                let reserve = Reserve::open(device)?;
                check_holds(device, image)?;
                anyhow::Ok(reserve.leave(growth)?)
            };
            // The sandbox may just have ended.
            if let Err(error) = limit() {
                tracing::debug!(?image, %error, "cannot limit a disk");
            }
        }
    }
}
