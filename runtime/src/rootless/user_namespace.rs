//! Making an ordinary user's process the root of a user namespace, whose only id is that user's.
//!
//! Sandboxes' user namespaces are made inside it, which is what lets the gateway into their
//! networks. So a gateway that finds sandboxes alive joins the namespace of the one before.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{getegid, geteuid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use simmer_sys::process::{parent_namespace, unshare};

use super::tree;
use crate::disk;
use crate::privilege::{is_entered, note_entered};

/// Marks a data folder whose gateways have no root.
const MARK: &str = "rootless";

/// The process must have only one thread.
pub fn enter(data_dir: &Path) -> Result<()> {
    let entered = match tree::all_in(&data_dir.join("sandboxes")).find_map(|it| it.open("ns/user"))
    {
        Some(of_sandbox) => join(of_sandbox.into()),
        None => create(),
    };
    entered.and_then(|()| Ok(unshare(UnshareFlags::NEWNS)?)).context(
        "this host does not let an ordinary user have a user namespace: use sudo, or see the sysctls \
         user.max_user_namespaces, kernel.unprivileged_userns_clone and \
         kernel.apparmor_restrict_unprivileged_userns",
    )?;
    note_entered();
    Ok(())
}

fn join(of_sandbox: OwnedFd) -> Result<()> {
    let earlier = parent_namespace(of_sandbox.as_fd())?;
    Ok(move_into_link_name_space(earlier.as_fd(), Some(LinkNameSpaceType::User))?)
}

fn create() -> Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    Ok(fs::write("/proc/self/gid_map", format!("0 {gid} 1"))?)
}

/// Gateways with and without root store sandboxes differently, and hide parts of the `host`
/// template by marks that the other kind would not see.
pub fn check_data_dir(data_dir: &Path) -> Result<()> {
    let mark = data_dir.join(MARK);
    if !is_entered() {
        ensure!(!mark.exists(), "{data_dir:?} was made without root: use it as the user who did");
    } else if !mark.exists() {
        ensure!(
            !data_dir.join("sandboxes").exists(),
            "{data_dir:?} was made with root: use sudo, or name another with --data-dir"
        );
        disk::write_atomically(&mark, b"")?;
    }
    Ok(())
}

/// A mount of `file` alone, through which not even its owner can change it.
pub fn read_only(file: &Path) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = open_tree(CWD, file, flags).with_context(|| format!("cannot mount {file:?}"))?;
    simmer_sys::mount::make_read_only(mount.as_fd())?;
    Ok(mount)
}
