//! Starting one sandbox in a slot.
//!
//! The launcher must stay the host's root, and a namespace belongs to the user namespace of the
//! process that makes it. So a short-lived child joins the slot's, and starts the agent from there.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use rustix::thread::UnshareFlags;
use simmer_protocol::Renewal;
use simmer_protocol::launch::{Report, Resident};
use simmer_sys::passing;
use simmer_sys::process::{Fork, fork, unshare};

use crate::boot::helper::{exactly, report_failure};
use crate::boot::mounts::{self, TTY_GROUP};
use crate::boot::seccomp::Setns;
use crate::boot::{Listener, World, confine, namespace};
use crate::exec::{Groups, Zygote};
use crate::identity;

const AT_BIRTH: UnshareFlags = UnshareFlags::NEWPID
    .union(UnshareFlags::NEWNS)
    .union(UnshareFlags::NEWNET)
    .union(UnshareFlags::NEWUTS)
    .union(UnshareFlags::NEWCGROUP);

struct Order<'a> {
    slot: &'a Resident,
    renewal: &'a Renewal,
    has_zygote: bool,
}

/// `sockets` are the gateway's and perhaps a zygote's. `plumbing` is the slot's cgroup, its user
/// namespace, its counters of OOM kills and of CPU time, and its `tasks` files of cgroup v1.
pub fn start(
    slot: &Resident,
    renewal: &Renewal,
    sockets: Vec<OwnedFd>,
    plumbing: &[OwnedFd],
) -> Result<()> {
    let (gateway, cgroup) = sockets.first().zip(plumbing.first()).context("no socket")?;
    // Failures are reported on standard output.
    let mut descriptors = vec![gateway.as_fd(); 3];
    descriptors.extend(plumbing.iter().chain(sockets.get(1)).map(AsFd::as_fd));
    let options = Fork {
        namespaces: UnshareFlags::empty(),
        sibling: false,
        cgroup: Some(cgroup.as_fd()),
        descriptors: &descriptors,
    };
    let child = |descriptors, order: &Order| {
        start_agent(descriptors, order).inspect_err(report_failure).map_or(1, |()| 0)
    };
    fork(options, child, &Order { slot, renewal, has_zygote: sockets.len() > 1 })?;
    Ok(())
}

fn start_agent(descriptors: Vec<OwnedFd>, order: &Order) -> Result<()> {
    let [cgroup, users, rest @ ..] = &descriptors[..] else { bail!("descriptors are missing") };
    let dev = mounts::dev_with_nodes()?;
    confine::become_user(0)?;
    confine::join_users(users)?;
    unshare(UnshareFlags::NEWIPC).context("cannot create an IPC namespace")?;
    confine::limit_ipc(order.slot.sandbox.memory_mib)?;
    confine::become_user(0)?;

    let gateway = std::io::stdout();
    let mut inherited: Vec<BorrowedFd> = vec![gateway.as_fd(); 4];
    inherited.extend([&dev, cgroup].into_iter().chain(rest).map(AsFd::as_fd));
    let options =
        Fork { namespaces: AT_BIRTH, sibling: true, cgroup: None, descriptors: &inherited };
    let agent = |descriptors, order: &Order| namespace::serve(boot(descriptors, order).map(Some));
    fork(options, agent, order).context("cannot create namespaces")?;
    Ok(())
}

fn boot(mut descriptors: Vec<OwnedFd>, order: &Order) -> Result<World> {
    let Order { slot, renewal, has_zygote } = order;
    let zygote = if *has_zygote { descriptors.pop() } else { None };
    let tasks = descriptors.split_off(descriptors.len().min(5));
    let [gateway, dev, cgroup, oom_counter, cpu_counter] = exactly(descriptors)?;

    rustix::process::setsid()?;
    rustix::system::sethostname(renewal.hostname.as_bytes())?;
    simmer_sys::net::loopback_up()?;
    namespace::rebind_root()?;
    mounts::place_dev(dev)?;
    mounts::finish_dev(TTY_GROUP, slot.sandbox.memory_mib.into())?;
    namespace::mount_proc()?;
    namespace::shut_in(Setns::LeftToKernel)?;
    identity::renew(renewal, false).map_err(|failure| anyhow!(failure.message))?;

    let own = pidfd_open(getpid(), PidfdFlags::empty())?;
    passing::send(&gateway, &serde_json::to_vec(&Report::Ready)?, &[own.as_fd()])?;
    let (prestart, capabilities) = (slot.prestart.clone(), confine::KEPT);
    Ok(World {
        listener: Listener::Receiving(gateway),
        groups: Groups::whole(File::from(oom_counter), File::from(cpu_counter)),
        zygote: zygote.map(|socket| Zygote { socket, cgroup, tasks, prestart, capabilities }),
        own_kernel: false,
    })
}
