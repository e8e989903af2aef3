//! Starting one sandbox in a slot.
//!
//! The launcher must stay the host's root, and a namespace belongs to the user namespace of the
//! process that makes it. So a short-lived child joins the slot's, and starts the agent from there.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_move, unmount};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use simmer_protocol::launch::{Order, Report, Resident};
use simmer_sys::passing;
use simmer_sys::process::{Fork, fork, run_apart, unshare};

use super::network::Network;
use super::root::BOOT_ID;
use crate::boot::helper::exactly;
use crate::boot::mounts;
use crate::boot::seccomp::Setns;
use crate::boot::{Listener, World, confine, namespace, view};
use crate::exec::{Groups, Shortcuts, Zygote};
use crate::guest::Kernel;
use crate::identity;

const AT_BIRTH: UnshareFlags =
    UnshareFlags::NEWPID.union(UnshareFlags::NEWUTS).union(UnshareFlags::NEWCGROUP);

/// The namespaces of the slot's last sandbox that are fit for the next.
#[derive(Default)]
pub struct Kept {
    pub network: Option<Network>,
    /// No sandbox can mount or unmount, so it stays as it was made for as long as the root does.
    pub mounts: Option<File>,
}

pub struct Start<'a> {
    pub slot: &'a Resident,
    pub order: &'a Order,
    /// Whether the root has the sandbox's names already.
    pub is_named: bool,
    /// Whether the mount namespace is the last sandbox's, and so needs only a new `/proc`.
    pub has_mounts: bool,
}

/// `sockets` are the gateway's and those that the order names. `plumbing` is the slot's cgroup, its user
/// namespace, its counters of OOM kills and of CPU time, and its `tasks` files of cgroup v1.
pub fn start(
    order: &Start,
    sockets: Vec<OwnedFd>,
    plumbing: &[OwnedFd],
    kept: &mut Kept,
) -> Result<()> {
    let ([gateway, named @ ..], [cgroup, users, rest @ ..]) = (&sockets[..], plumbing) else {
        bail!("descriptors are missing")
    };
    // Failures are reported on standard output.
    let mut descriptors = vec![gateway.as_fd(); 4];
    descriptors.extend([cgroup].into_iter().chain(rest).chain(named).map(AsFd::as_fd));
    let started = run_apart(cgroup.as_fd(), || start_agent(order, users, &descriptors, kept))?;
    started.inspect_err(|error| {
        let report = serde_json::to_vec(&crate::boot::helper::failure(error));
        let _ = passing::send(gateway, &report.unwrap_or_default(), &[]);
    })
}

fn start_agent(
    order: &Start,
    users: &OwnedFd,
    descriptors: &[BorrowedFd],
    kept: &mut Kept,
) -> Result<()> {
    confine::become_user(0)?;
    confine::join_users(users)?;
    match &kept.network {
        Some(network) => network.enter()?,
        None => kept.network = Some(Network::create()?),
    }
    unshare(UnshareFlags::NEWIPC).context("cannot create an IPC namespace")?;
    confine::limit_ipc(order.slot.sandbox.memory_mib)?;
    confine::become_user(0)?;
    if let Some(mounts) = &kept.mounts {
        move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
    } else {
        unshare(UnshareFlags::NEWNS).context("cannot create a mount namespace")?;
        kept.mounts = Some(File::open("/proc/self/ns/mnt")?);
    }

    let options = Fork { namespaces: AT_BIRTH, sibling: true, cgroup: None, descriptors };
    let agent = |descriptors, order: &Start| namespace::serve(boot(descriptors, order).map(Some));
    fork(options, agent, order).context("cannot create namespaces")?;
    Ok(())
}

fn boot(mut descriptors: Vec<OwnedFd>, order: &Start) -> Result<World> {
    let Start { slot, order, is_named, has_mounts } = order;
    let Order { renewal, has_zygote, has_node_snapshot, .. } = order;
    let node_snapshot = if *has_node_snapshot { descriptors.pop() } else { None };
    let zygote = if *has_zygote { descriptors.pop() } else { None };
    let tasks = descriptors.split_off(descriptors.len().min(4));
    let [gateway, cgroup, oom_counter, cpu_counter] = exactly(descriptors)?;

    rustix::system::sethostname(renewal.hostname.as_bytes())?;
    if *has_mounts {
        replace_proc()?
    } else {
        enter_root()?
    }
    namespace::confine_to_root(Setns::LeftToKernel)?;
    if !is_named {
        identity::renew(renewal, Kernel::Shared).map_err(|failure| anyhow!(failure.message))?;
    }

    let own = pidfd_open(getpid(), PidfdFlags::empty())?;
    passing::send(&gateway, &serde_json::to_vec(&Report::Ready)?, &[own.as_fd()])?;
    let capabilities = confine::KEPT;
    let zygote = zygote.map(|socket| Zygote { socket, cgroup, tasks, capabilities });
    Ok(World {
        listener: Listener::Receiving(gateway),
        groups: Groups::whole(File::from(oom_counter), File::from(cpu_counter)),
        shortcuts: Some(Shortcuts { prestart: slot.prestart.clone(), zygote, node_snapshot }),
        kernel: Kernel::Shared,
        oom_killer: None,
    })
}

fn enter_root() -> Result<()> {
    namespace::rebind_root()?;
    namespace::mount_proc("root/proc")?;
    confine::cover_host_facts()?;
    view::cover_proc()?;
    mounts::show_as_boot_id(BOOT_ID)?;
    namespace::pivot("root")
}

/// A `/proc` shows one PID namespace. The new one is put together on `/sys`, and gets the old one's
/// covers, since what they were made from is out of reach.
fn replace_proc() -> Result<()> {
    namespace::mount_proc("/sys")?;
    let covered =
        view::covered_in_proc().chain(confine::HOST_FACTS).chain([mounts::BOOT_ID_IN_PROC]);
    for name in covered {
        match mount_move(format!("/proc/{name}"), format!("/sys/{name}")) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error).context(format!("cannot cover /proc/{name}")),
        }
    }
    unmount("/proc", UnmountFlags::DETACH)?;
    Ok(mount_move("/sys", "/proc")?)
}
