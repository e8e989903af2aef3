//! Flushing and probing the sandbox's disks from inside.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use simmer_protocol::WORKSPACE;

fn roots() -> impl Iterator<Item = io::Result<File>> {
    // The trailing dot makes the open fail, not block, if this is no longer a folder.
    let opened = [format!("{WORKSPACE}/."), "/".into()].into_iter().map(File::open);
    // Any other failure is of the owner's making.
    opened.filter(|root| {
        root.as_ref().err().is_none_or(|e| Errno::from_io_error(e) == Some(Errno::IO))
    })
}

pub fn flush() -> io::Result<()> {
    roots().try_for_each(|root| Ok(rustix::fs::syncfs(root?)?))
}

/// Fails if a disk has lost a write. One that its owner has made read-only has not.
pub fn probe() -> io::Result<()> {
    for root in roots() {
        let root = root?;
        if !rustix::fs::fstatvfs(&root)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            simmer_sys::mount::probe(root.as_fd())?;
        } else if rustix::fs::fsync(&root) == Err(Errno::ROFS) {
            // On older kernels a failure also shows as read-only, and only this tells them apart.
            return Err(Errno::ROFS.into());
        }
    }
    Ok(())
}
