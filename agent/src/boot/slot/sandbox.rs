//! Starting one sandbox in a slot.
//!
//! The launcher must stay the host's root, and a namespace belongs to the user namespace of the
//! process that makes it. So a short-lived child joins the slot's, and starts the agent from there.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use rustix::thread::UnshareFlags;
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
use crate::identity;

const AT_BIRTH: UnshareFlags = UnshareFlags::NEWPID
    .union(UnshareFlags::NEWNS)
    .union(UnshareFlags::NEWUTS)
    .union(UnshareFlags::NEWCGROUP);

pub struct Start<'a> {
    pub slot: &'a Resident,
    pub order: &'a Order,
    /// Whether the root has the sandbox's names already.
    pub is_named: bool,
}

/// `sockets` are the gateway's and those that the order names. `plumbing` is the slot's cgroup, its user
/// namespace, its counters of OOM kills and of CPU time, and its `tasks` files of cgroup v1.
pub fn start(
    order: &Start,
    sockets: Vec<OwnedFd>,
    plumbing: &[OwnedFd],
    network: &mut Option<Network>,
) -> Result<()> {
    let ([gateway, named @ ..], [cgroup, users, rest @ ..]) = (&sockets[..], plumbing) else {
        bail!("descriptors are missing")
    };
    // Failures are reported on standard output.
    let mut descriptors = vec![gateway.as_fd(); 4];
    descriptors.extend([cgroup].into_iter().chain(rest).chain(named).map(AsFd::as_fd));
    let started = run_apart(cgroup.as_fd(), || start_agent(order, users, &descriptors, network))?;
    started.inspect_err(|error| {
        let report = serde_json::to_vec(&Report::Failed(format!("{error:#}")));
        let _ = passing::send(gateway, &report.unwrap_or_default(), &[]);
    })
}

fn start_agent(
    order: &Start,
    users: &OwnedFd,
    descriptors: &[BorrowedFd],
    network: &mut Option<Network>,
) -> Result<()> {
    confine::become_user(0)?;
    confine::join_users(users)?;
    match network {
        Some(network) => network.enter()?,
        None => *network = Some(Network::create()?),
    }
    unshare(UnshareFlags::NEWIPC).context("cannot create an IPC namespace")?;
    confine::limit_ipc(order.slot.sandbox.memory_mib)?;
    confine::become_user(0)?;

    let options = Fork { namespaces: AT_BIRTH, sibling: true, cgroup: None, descriptors };
    let agent = |descriptors, order: &Start| namespace::serve(boot(descriptors, order).map(Some));
    fork(options, agent, order).context("cannot create namespaces")?;
    Ok(())
}

fn boot(mut descriptors: Vec<OwnedFd>, order: &Start) -> Result<World> {
    let Start { slot, order: Order { renewal, has_zygote, has_node_snapshot, .. }, is_named } =
        order;
    let node_snapshot = if *has_node_snapshot { descriptors.pop() } else { None };
    let zygote = if *has_zygote { descriptors.pop() } else { None };
    let tasks = descriptors.split_off(descriptors.len().min(4));
    let [gateway, cgroup, oom_counter, cpu_counter] = exactly(descriptors)?;

    rustix::system::sethostname(renewal.hostname.as_bytes())?;
    namespace::rebind_root()?;
    namespace::mount_proc()?;
    confine::restrict_proc()?;
    view::cover_proc()?;
    mounts::show_as_boot_id(BOOT_ID)?;
    namespace::shut_in(Setns::LeftToKernel)?;
    if !is_named {
        identity::renew(renewal, false).map_err(|failure| anyhow!(failure.message))?;
    }

    let own = pidfd_open(getpid(), PidfdFlags::empty())?;
    passing::send(&gateway, &serde_json::to_vec(&Report::Ready)?, &[own.as_fd()])?;
    let capabilities = confine::KEPT;
    let zygote = zygote.map(|socket| Zygote { socket, cgroup, tasks, capabilities });
    Ok(World {
        listener: Listener::Receiving(gateway),
        groups: Groups::whole(File::from(oom_counter), File::from(cpu_counter)),
        shortcuts: Some(Shortcuts { prestart: slot.prestart.clone(), zygote, node_snapshot }),
        own_kernel: false,
    })
}
