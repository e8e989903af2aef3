//! Flushing, measuring and probing the sandbox's disks from inside.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::OnceLock;

use rustix::fs::{AtFlags, Mode, StatVfsMountFlags};
use rustix::io::Errno;

use crate::drives;
use crate::small_files::read_config;

const PROBE: &str = ".simmer-probe";

static WORKSPACE: OnceLock<String> = OnceLock::new();

pub fn add_workspace(path: &str) {
    let _ = WORKSPACE.set(path.into());
}

fn roots() -> impl Iterator<Item = io::Result<File>> {
    // The trailing dot makes the open fail, not block, if this is no longer a folder.
    let workspace = WORKSPACE.get().map(|path| format!("{path}/."));
    let opened = workspace.into_iter().chain(["/".into()]).map(File::open);
    // Any other failure is of the owner's making.
    opened.filter(|root| {
        root.as_ref().err().is_none_or(|e| Errno::from_io_error(e) == Some(Errno::IO))
    })
}

pub fn flush() -> io::Result<()> {
    drives::flush()?;
    roots().try_for_each(|root| Ok(rustix::fs::syncfs(root?)?))
}

/// With what is still waiting to be written.
pub fn used_bytes() -> u64 {
    let disks = roots().flatten().flat_map(rustix::fs::fstatvfs);
    disks.map(|disk| disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize).sum()
}

/// What live processes have read and written. The kernel shows only those of the agent's own user.
pub fn moved_by_processes() -> u64 {
    let moved = |pid| -> u64 {
        let counts = read_config(&format!("/proc/{pid}/io"));
        let bytes = counts.lines().filter_map(|line| match line.split_once(": ")? {
            ("read_bytes" | "write_bytes", count) => count.parse::<u64>().ok(),
            _ => None,
        });
        bytes.fold(0, u64::wrapping_add)
    };
    simmer_sys::procfs::pids("/proc".as_ref()).into_iter().map(moved).fold(0, u64::wrapping_add)
}

/// gVisor passes the usual probe on to no disk. It does pass on a change of names.
fn probe_by_name(root: &File) -> io::Result<()> {
    if let Err(error @ Errno::ROFS) = rustix::fs::mkdirat(root, PROBE, Mode::empty()) {
        return Err(error.into());
    }
    let _ = rustix::fs::unlinkat(root, PROBE, AtFlags::REMOVEDIR);
    Ok(())
}

/// Fails if a disk has lost a write. One that its owner has made read-only has not.
pub fn probe() -> io::Result<()> {
    for root in roots() {
        let root = root?;
        if !rustix::fs::fstatvfs(&root)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            simmer_sys::mount::probe(root.as_fd())?;
            if crate::guest::is_gvisor() {
                probe_by_name(&root)?;
            }
        } else if rustix::fs::fsync(&root) == Err(Errno::ROFS) {
            // On older kernels a failure also shows as read-only, and only this tells them apart.
            return Err(Errno::ROFS.into());
        }
    }
    drives::flush()
}
