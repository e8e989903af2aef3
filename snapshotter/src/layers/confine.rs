//! Threads whose `/` is an image's root, so that no link in there leads out.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

/// Lowers the calling thread's priority for good, so that builds yield to requests.
pub fn yield_to_requests() {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10);
}

fn in_own_thread(own: UnshareFlags, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let apart = || {
        yield_to_requests();
        simmer_sys::process::unshare(own).context("cannot confine a thread")?;
        rustix::process::umask(0o022.into());
        work()
    };
    std::thread::scope(|scope| scope.spawn(apart).join())
        .map_err(|_| anyhow!("a thread panicked"))?
}

fn enter(root: &Path) -> Result<()> {
    rustix::process::chroot(root).with_context(|| format!("cannot enter {root:?}"))?;
    Ok(std::env::set_current_dir("/")?)
}

/// Runs `work` with `root` as its `/`.
pub fn inside(root: &Path, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    in_own_thread(UnshareFlags::FS, || enter(root).and_then(|()| work()))
}

/// Runs `work` inside an overlay of `upper` on `lowers`, which it mounts in the new folder `spare`.
pub fn inside_overlay(
    upper: &Path,
    lowers: &[PathBuf],
    spare: &Path,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    for folder in ["work", "merged"] {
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
        rustix::mount::mount("overlay", "merged", "overlay", flags, options.as_c_str())
            .context("cannot mount the layers (can the data folder hold an overlay?)")?;
        let outside = File::open(".")?;
        enter(Path::new("merged"))?;
        let result = work();
        // A thread's mounts outlive its join, and the next layer needs `upper` to be free.
        rustix::process::fchdir(outside)?;
        enter(Path::new("."))?;
        rustix::mount::unmount("merged", UnmountFlags::DETACH).context("cannot unmount layers")?;
        result
    })
}
