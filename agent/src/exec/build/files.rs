//! Putting a build's files in place.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;

use simmer_protocol::CopyTask;

use super::find_account;
use crate::files::make_folders;

pub fn copy(task: &CopyTask) -> io::Result<()> {
    let (owner, destination) = (find_account(&task.owner)?, Path::new(&task.destination));
    let renames = task.is_one_file && !task.destination.ends_with('/') && !destination.is_dir();
    make_folders(destination.parent().filter(|_| renames).unwrap_or(destination), &owner)?;
    let mut archive = tar::Archive::new(io::stdin().lock());
    archive.set_preserve_permissions(true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let target = if renames { destination.into() } else { destination.join(entry.path()?) };
        let (kind, mode) =
            (entry.header().entry_type(), task.mode.unwrap_or(entry.header().mode()?));
        // A folder that is there already, such as /usr or /tmp, stays as it is.
        if kind.is_dir() && target.is_dir() {
            continue;
        }
        entry.unpack(&target)?;
        lchown(&target, Some(owner.uid), Some(owner.gid))?;
        if !kind.is_symlink() {
            fs::set_permissions(&target, Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}
