//! A namespace sandbox's disk, reached from the host through its loop device.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::disk::LostWrite;

pub fn attribute(device: &Path, name: &str) -> Result<String> {
    let folder = Path::new("/sys/block").join(device.file_name().context("not a device")?);
    Ok(fs::read_to_string(folder.join("loop").join(name))?.trim_end().to_owned())
}

/// The sandbox's id and the image's name. The rest of the path may be another mount namespace's.
pub fn image_of(device: &Path) -> Result<PathBuf> {
    let path = PathBuf::from(attribute(device, "backing_file")?);
    Ok(path.iter().skip(path.iter().count().saturating_sub(2)).collect())
}

/// The root of the file system that a sandbox has mounted from `image`, reached without
/// following any path of the sandbox's: mounting a device again gives the same file system.
pub fn open_mounted(image: &Path, device: &Path) -> Result<OwnedFd> {
    // Held open, the device cannot pass to another sandbox between this check and the mount.
    let _held = File::open(device)?;
    let mounted = image_of(device)?;
    ensure!(mounted.iter().count() == 2 && image.ends_with(mounted), "{image:?} is not mounted");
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
