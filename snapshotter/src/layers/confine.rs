//! Threads whose `/` is an image's root, so that no link in there leads out.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::thread::UnshareFlags;
use simmer_runtime::overlay::{MERGED, in_own_thread, with_overlay};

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
    with_overlay(upper, lowers, spare, || {
        let outside = File::open(".")?;
        enter(Path::new(MERGED))?;
        let result = work();
        rustix::process::fchdir(outside)?;
        enter(Path::new(".")).and(result)
    })
}
