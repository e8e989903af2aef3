//! Threads that see a stack of layers as one tree.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

/// Where [`with_overlay`] mounts, relative to the thread's working directory.
pub const MERGED: &str = "merged";

/// The extended attribute by which a layer's folder hides those below it from a sandbox.
pub fn opaque_mark() -> &'static str {
    if crate::rootless::is_entered() { "user.overlay.opaque" } else { "trusted.overlay.opaque" }
}

/// Lowers the calling thread's priority for good, so that builds yield to requests.
pub fn yield_to_requests() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10);
}

pub fn in_own_thread(own: UnshareFlags, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let apart = || {
        yield_to_requests();
        simmer_sys::process::unshare(own).context("cannot confine a thread")?;
        rustix::process::umask(0o022.into());
        work()
    };
    std::thread::scope(|scope| scope.spawn(apart).join())
        .map_err(|_| anyhow!("a thread panicked"))?
}

/// Runs `work` in the new folder `spare`, where only its thread sees `upper` laid on `lowers`.
pub fn with_overlay(
    upper: &Path,
    lowers: &[PathBuf],
    spare: &Path,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    for folder in ["work", MERGED] {
        fs::create_dir_all(spare.join(folder))?;
    }
    // A mount's options must fit in one page, so every folder gets a short name.
    symlink(upper, spare.join("upper"))?;
    let names: Vec<_> = (0..lowers.len()).map(|index| index.to_string()).collect();
    lowers.iter().zip(&names).try_for_each(|(lower, name)| symlink(lower, spare.join(name)))?;
    // With these three off, `upper` gains only whiteouts and opaque marks. Unless it is
    // volatile, unmounting flushes the whole file system.
    let options = CString::new(format!(
        "lowerdir={},upperdir=upper,workdir=work,redirect_dir=off,index=off,metacopy=off,volatile",
        names.join(":")
    ))?;
    in_own_thread(UnshareFlags::FS | UnshareFlags::NEWNS, || {
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private).context("cannot make mounts private")?;
        std::env::set_current_dir(spare)?;
        let flags = MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOATIME;
        rustix::mount::mount("overlay", MERGED, "overlay", flags, options.as_c_str())
            .context("cannot mount the layers (can the data folder hold an overlay?)")?;
        let result = work();
        // A thread's mounts outlive its join, and the next layer needs `upper` to be free.
        rustix::mount::unmount(MERGED, UnmountFlags::DETACH).context("cannot unmount layers")?;
        result
    })
}
