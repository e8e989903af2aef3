//! Putting a build's files in place.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;

use rustix::fs::XattrFlags;
use simmer_protocol::CopyTask;

use super::find_account;
use crate::files::make_folders;

pub fn clear(path: &str, folder: Option<&(String, u32)>) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
    let Some((owner, mode)) = folder else { return Ok(()) };
    let owner = find_account(owner)?;
    fs::create_dir_all(&path)?;
    lchown(&path, Some(owner.uid), Some(owner.gid))?;
    fs::set_permissions(path, Permissions::from_mode(*mode))
}

pub fn copy(task: &CopyTask) -> io::Result<()> {
    let (owner, destination) =
        (find_account(task.owner.as_deref().unwrap_or("0"))?, Path::new(&task.destination));
    let renames = task.is_one_file && !task.destination.ends_with('/') && !destination.is_dir();
    make_folders(destination.parent().filter(|_| renames).unwrap_or(destination), &owner)?;
    let mut archive = tar::Archive::new(io::stdin().lock());
    archive.set_preserve_permissions(true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let target = if renames { destination.into() } else { destination.join(entry.path()?) };
        let header = entry.header();
        let (kind, mode) = (header.entry_type(), task.mode.unwrap_or(header.mode()?));
        let (uid, gid) = match task.owner {
            Some(_) => (owner.uid, owner.gid),
            None => (header.uid()? as u32, header.gid()? as u32),
        };
        // A folder that is there already, such as /usr or /tmp, stays as it is.
        if kind.is_dir() && target.is_dir() {
            continue;
        }
        target.parent().map_or(Ok(()), |parent| make_folders(parent, &owner))?;
        if let Some(first) = entry.link_name()?.filter(|_| kind.is_hard_link()) {
            let _ = fs::remove_file(&target);
            fs::hard_link(destination.join(first), &target)?;
            continue;
        }
        entry.unpack(&target)?;
        lchown(&target, Some(uid), Some(gid))?;
        if !kind.is_symlink() {
            fs::set_permissions(&target, Permissions::from_mode(mode))?;
        }
        // They come last, since a change of owner clears capabilities.
        for field in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if let Some(name) = field.key_bytes().strip_prefix(b"SCHILY.xattr.") {
                // gVisor has none.
                let _ =
                    rustix::fs::lsetxattr(&target, name, field.value_bytes(), XattrFlags::empty());
            }
        }
    }
    Ok(())
}
