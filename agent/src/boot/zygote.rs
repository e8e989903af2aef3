//! Starting a zygote: a Python that has done a template's imports, and forks into its sandboxes.
//!
//! It has an unprivileged id on the host, a sandbox's seccomp filter, no network, and a read-only view
//! of the template. Its one further right is `CAP_SYS_ADMIN` in the user namespace that its
//! slots' are nested in, which lets a child join one of them.

use std::convert::Infallible;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount_remount};
use rustix::process::Gid;
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use simmer_protocol::launch::{DISK_FOLDERS, ID_RANGE, Report, Resident, ZYGOTE_GROUP};
use simmer_sys::passing;
use simmer_sys::process::{Fork, fork, reset_signals};

use super::helper::{enter, exactly, report};
use super::seccomp::Setns;
use super::{confine, namespace, view};
use crate::exec::Launch;
use crate::mounts::{self, Kind, PLAIN};

pub fn launch(zygote: &Resident, [users, orders, output]: [OwnedFd; 3]) -> Result<()> {
    let sandbox = &zygote.sandbox;
    rustix::process::umask(Mode::from(0o022));
    let cgroup = enter(&sandbox.cgroup)?;
    let view = view::Server::spawn(sandbox, false)?;
    namespace::own_mounts()?;
    namespace::enter_stage(&sandbox.dir)?;
    view.attach(sandbox)?;
    confine::become_user(sandbox.id_base)?;
    DISK_FOLDERS.iter().try_for_each(|name| fs::create_dir_all(format!("disk/{name}")))?;
    let overlays = mounts::attach_mapped_lowers(&sandbox.layers, users.as_fd())?;
    mounts::stack(&overlays, Kind::Volatile)?;
    mounts::place_dev(mounts::dev_with_nodes()?)?;
    fs::write("root/dev/.zygote.so", include_bytes!(concat!(env!("OUT_DIR"), "/libzygote.so")))?;
    // A child reaches these mounts through /proc/self/exe, and must leave nothing there for the next.
    let read_only = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID;
    mount_remount("root/dev", read_only, "")?;
    for overlay in &overlays {
        mount_remount(mounts::overlay_target(&overlay.name), read_only | PLAIN, "")?;
    }
    // It must share the host's PID namespace, since it can join only those below its own.
    mounts::mount("proc", "root/proc", PLAIN | MountFlags::RDONLY, "hidepid=ptraceable")?;
    confine::cover_host_facts()?;
    view::cover_proc()?;
    view::mount_sys()?;
    namespace::pivot("root")?;

    // Python sets its streams up for the kind of file that they are, and a child's are pipes.
    let (input, _) = rustix::pipe::pipe()?;
    let options = Fork {
        namespaces: UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS,
        sibling: true,
        cgroup: Some(cgroup.as_fd()),
        descriptors: &[&input, &output, &output, &orders, &users].map(AsFd::as_fd),
    };
    let start = |descriptors, zygote: &Resident| {
        let Ok([orders, users]) = exactly(descriptors) else { return 126 };
        let Err(error) = run(zygote, &orders, users);
        let _ = passing::send(orders, format!("E{error:#}").as_bytes(), &[]);
        127
    };
    let pid = fork(options, start, zygote).context("cannot start the zygote")?;
    report(&Report::Pid(pid.as_raw_pid()));
    Ok(())
}

fn run(zygote: &Resident, orders: &OwnedFd, users: OwnedFd) -> Result<Infallible> {
    let launch = Launch::zygote(&zygote.prestart).map_err(|failure| anyhow!(failure.message))?;
    let account = &launch.account;
    let on_host = |id: u32| {
        ensure!(id < ID_RANGE, "the user {:?} has an id above 65535", account.name);
        Ok(zygote.sandbox.id_base + id)
    };
    let groups = account.groups.iter().map(|id| on_host(*id)).chain([Ok(ZYGOTE_GROUP)]);
    let groups = groups.map(|id| id.map(Gid::from_raw)).collect::<Result<Vec<_>>>()?;
    reset_signals();
    rustix::process::setsid()?;
    rustix::system::sethostname(zygote.sandbox.hostname.as_bytes())?;
    simmer_sys::net::loopback_up()?;
    confine::take_ids(on_host(account.uid)?, on_host(account.gid)?, &groups)?;
    confine::join_users(users)?;

    let mut kept = CapabilitySet::SYS_ADMIN;
    kept.set(CapabilitySet::DAC_OVERRIDE, account.uid == 0);
    confine::drop_privileges(kept, Setns::LeftToKernel)?;
    // Only an ambient capability survives the exec of a user other than root.
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: kept };
    thread::set_capabilities(None, sets)?;
    thread::configure_capability_in_ambient_set(CapabilitySet::SYS_ADMIN, true)?;
    std::env::set_current_dir(&launch.working_dir).context("cannot enter the working directory")?;
    launch.exec(orders.as_fd()).map_err(|failure| anyhow!(failure.message))
}
