//! A slot's launcher, which starts one sandbox after another, each for one call.
//!
//! The slot is what those sandboxes use in turn: a cgroup, a range of ids with its user namespace,
//! a mounted [`root`] and perhaps a [`network`]. The launcher is the host's root, and never sees a request. It lives in a
//! mount namespace that holds only the slot, so that a sandbox has few mounts to copy.

mod network;
mod root;
mod sandbox;
mod workdir;

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{WaitOptions, wait};
use rustix::thread::UnshareFlags;
use simmer_protocol::launch::{Order, Report, Resident};
use simmer_sys::passing::{self, Message};
use simmer_sys::process::{Fork, fork};

use self::root::Root;
use self::sandbox::{Kept, Start};
use super::helper::{enter, report};
use super::{confine, namespace, view};
use crate::mounts::{self, Kind, PLAIN};

/// Sets the slot up, and leaves its launcher running.
pub fn launch(slot: &Resident, [users, orders]: [OwnedFd; 2]) -> Result<()> {
    let sandbox = &slot.sandbox;
    rustix::process::umask(Mode::from(0o022));
    enter(&sandbox.cgroup)?;
    let view = view::Server::spawn(sandbox, false)?;
    let run = &sandbox.cgroup.unified;
    let own_cgroup = File::open(run.parent().context("the cgroup has no parent")?)?;
    // A zygote gets this too, and a mount of its own has no ".." that leads to other cgroups.
    let cgroup = mounts::clone_folder(run)?;
    let (oom_counter, cpu_counter) =
        (File::open(&sandbox.cgroup.oom_counter)?, File::open(run.join("cpu.stat"))?);
    let open_tasks = |path| File::options().write(true).open(path);
    let tasks = sandbox.cgroup.legacy.iter().map(open_tasks).collect::<Result<Vec<_>, _>>()?;
    let null = File::open("/dev/null")?;
    let disk = namespace::open_image(&sandbox.dir.join(Path::new(&sandbox.disk)))?;

    namespace::own_mounts()?;
    namespace::enter_stage(&sandbox.dir)?;
    let restarts = view.attach(sandbox)?;
    // An overlay writes as whoever mounted it, who needs an id on the mounts beneath.
    confine::become_user(sandbox.id_base)?;
    namespace::place_disk(&disk, users.as_fd(), Kind::Volatile)?;
    let overlays = mounts::attach_mapped_lowers(&sandbox.layers, users.as_fd())?;
    let root = Root::mount(overlays, slot)?;
    // The kernel lets a sandbox mount its own /proc only where one is in full view.
    fs::create_dir("proc")?;
    mounts::mount("proc", "proc", PLAIN, "")?;
    namespace::pivot(".")?;

    let mut descriptors = vec![null.as_fd(); 3];
    descriptors.extend([orders.as_fd(), restarts.as_fd(), cgroup.as_fd(), users.as_fd()]);
    descriptors.extend([&oom_counter, &cpu_counter].into_iter().chain(&tasks).map(AsFd::as_fd));
    let options = Fork {
        namespaces: UnshareFlags::empty(),
        sibling: true,
        cgroup: Some(own_cgroup.as_fd()),
        descriptors: &descriptors,
    };
    let launcher = |descriptors, (slot, root): &(&Resident, Root)| {
        i32::from(serve(descriptors, slot, root.clone()).is_err())
    };
    let pid = fork(options, launcher, &(slot, root)).context("cannot start the launcher")?;
    report(&Report::Pid(pid.as_raw_pid()));
    Ok(())
}

/// Returns when the gateway has gone, or fails if the slot cannot be used again.
fn serve(descriptors: Vec<OwnedFd>, slot: &Resident, mut root: Root) -> Result<()> {
    let [orders, restarts, plumbing @ ..] = &descriptors[..] else {
        bail!("descriptors are missing")
    };
    let mut kept = Kept::default();
    // This is done once for all its agents. Their programs each get a session of their own.
    rustix::process::setsid()?;
    loop {
        let Message { bytes, descriptors: sockets } = passing::receive(orders)?;
        if bytes.is_empty() {
            return Ok(());
        }
        let order: Order = serde_json::from_slice(&bytes)?;
        rustix::io::write(restarts, &1u64.to_ne_bytes())?;
        let is_named = root.name(&order.renewal)?;
        kept.network.take_if(|network| order.was_wired || !network.is_unused());
        let order = Start { slot, order: &order, is_named, has_mounts: kept.mounts.is_some() };
        sandbox::start(&order, sockets, plumbing, &mut kept)?;
        // The agent is PID 1, so it can be reaped only once every other process of its sandbox is gone.
        while !matches!(wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
        if !root.reset()? {
            kept.mounts = None;
            root.remount()?;
        }
        passing::send(orders, b"!", &[])?;
    }
}
