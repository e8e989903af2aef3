//! Making a user namespace that outlasts its first process.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use rustix::thread::UnshareFlags;
use simmer_protocol::launch::Users;
use simmer_sys::passing;
use simmer_sys::process::{Fork, fork, unshare};

use super::confine;
use super::helper::{exactly, report_failure};

/// Quotas that the kernel charges to the owner of the outermost namespace, for all that it nests.
const SHARED_QUOTAS: [&str; 2] = ["max_inotify_instances", "max_inotify_watches"];
/// Limits that bind a namespace as a whole, at the values that its creator had.
const INHERITED_LIMITS: [Resource; 4] =
    [Resource::Nproc, Resource::Msgqueue, Resource::Sigpending, Resource::Memlock];

pub fn create(users: &Users, parent: Option<OwnedFd>) -> Result<OwnedFd> {
    let mut quotas = Vec::new();
    for path in SHARED_QUOTAS.map(|name| format!("/proc/sys/user/{name}")) {
        // A kernel without inotify has neither file.
        if let Ok(whole) = fs::read_to_string(&path) {
            quotas.push((path, (whole.trim().parse::<u32>()? / users.shared_by).max(1)));
        }
    }
    let is_slots = parent.is_some();
    match parent {
        Some(parent) => confine::join_users(parent)?,
        // Each nested namespace has these limits for itself, and they must not also bind the sum.
        None => INHERITED_LIMITS.into_iter().for_each(|limit| {
            let _ = setrlimit(limit, Rlimit { current: None, maximum: None });
        }),
    }

    if is_slots {
        quotas.push(("/proc/sys/user/max_user_namespaces".into(), 0));
    }

    let (ours, theirs) = passing::pair()?;
    let (null, stdout) = (File::open("/dev/null")?, std::io::stdout());
    let options = Fork {
        namespaces: UnshareFlags::empty(),
        sibling: false,
        cgroup: None,
        descriptors: &[null.as_fd(), stdout.as_fd(), null.as_fd(), theirs.as_fd()],
    };
    let first = |descriptors, (owner, quotas): &(u32, Vec<_>)| {
        first_process(descriptors, *owner, quotas).inspect_err(report_failure).map_or(1, |()| 0)
    };
    let pid = fork(options, first, &(users.owner, quotas))?;
    drop(theirs);
    let [made] = exactly(passing::receive(&ours)?.descriptors)?;
    for map in ["uid_map", "gid_map"] {
        fs::write(format!("/proc/{pid}/{map}"), &users.map)
            .with_context(|| format!("cannot write {map}"))?;
    }
    drop(ours);
    waitpid(Some(pid), WaitOptions::empty())?;
    Ok(made)
}

/// Sends the new namespace to the helper, and lives until that has written its maps.
fn first_process(descriptors: Vec<OwnedFd>, owner: u32, quotas: &[(String, u32)]) -> Result<()> {
    let [helper] = exactly(descriptors)?;
    confine::become_user(owner)?;
    unshare(UnshareFlags::NEWUSER).context("cannot create a user namespace")?;
    for (path, share) in quotas {
        fs::write(path, share.to_string()).with_context(|| format!("cannot write {path}"))?;
    }
    passing::send(&helper, b"!", &[File::open("/proc/self/ns/user")?.as_fd()])?;
    passing::receive(&helper)?;
    Ok(())
}
