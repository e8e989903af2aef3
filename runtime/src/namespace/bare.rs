//! Telling whether a frozen sandbox holds anything that a stop would lose.

use std::fs;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use simmer_protocol::{Reply, Request};

use crate::agent::{Agent, renewal};
use crate::{Control, Process, blocking};

/// The sandbox is thawed for a moment, but only once it is known to run nothing but its agent.
pub async fn is_bare(process: &Process, agent: &Agent) -> Result<bool> {
    let (pid, group) = (process.file.lock().pid, process.group.clone());
    let is_agent_alone = move || {
        let is_agents =
            |thread: &i32| fs::exists(format!("/proc/{pid}/task/{thread}")).unwrap_or(false);
        let threads = group.cgroup().context("it has no cgroup")?.threads();
        Ok(!threads.is_empty() && threads.iter().all(is_agents) && !has_ipc_objects(pid)?)
    };
    if !blocking(is_agent_alone).await? {
        return Ok(false);
    }
    process.set_frozen(false)?;
    let reply =
        agent.call(&Request::IsBare(renewal(&process.id, false)), Duration::from_secs(2)).await;
    process.set_frozen(true)?;
    Ok(matches!(reply, Ok(Reply::Bare(true))))
}

/// Shared memory, semaphores and message queues outlive the processes that made them.
fn has_ipc_objects(pid: i32) -> Result<bool> {
    let namespace = fs::File::open(format!("/proc/{pid}/ns/ipc"))?;
    let look = move || {
        move_into_link_name_space(
            namespace.as_fd(),
            Some(LinkNameSpaceType::InterProcessCommunication),
        )?;
        for kind in ["shm", "sem", "msg"] {
            // The first line is a heading.
            if fs::read_to_string(format!("/proc/sysvipc/{kind}"))?.lines().count() > 1 {
                return Ok(true);
            }
        }
        let queues = mount::fsopen("mqueue", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_create(&queues)?;
        let root = mount::fsmount(&queues, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let listing = Dir::new(rustix::fs::openat(
            root,
            ".",
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?)?;
        // It always has `.` and `..`.
        Ok(listing.count() > 2)
    };
    // A thread cannot be reused once it has entered the namespace.
    std::thread::spawn(look)
        .join()
        .map_err(|_| anyhow!("cannot look at the sandbox's IPC objects"))?
}
