//! Building the place in which `runsc` runs one sandbox.
//!
//! The helper mounts the same disk and layers as for a namespace sandbox. Its child, the
//! [`supervisor`], is born in new namespaces, and its root holds only those mounts and `runsc`. So
//! no part of gVisor has a privilege on the host, or sees its files. [`runsc`] then starts the
//! sentry there, in which the agent boots as a [`guest`].

pub mod guest;
pub mod runsc;
mod supervisor;

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::mount::{self, MountPropagationFlags};
use rustix::thread::UnshareFlags;
use simmer_protocol::launch::{GVISOR_LOG, Gvisor, Report, TAP, volume_name};
use simmer_protocol::{OWN_ADDRESS, RESOLVER, SLOTS};
use simmer_sys::netlink::Netlink;
use simmer_sys::process::{Fork, fork, unshare};

use super::helper::{enter, exactly, report, report_failure};
use super::seccomp::Setns;
use super::{confine, namespace};
use crate::host_cpu::Teller;
use crate::mounts::{self, PLAIN, mount};

/// Names in the supervisor's root.
const RUNSC: &str = "runsc";
const CHECKPOINTS: &str = "checkpoints";
const NETWORK: &str = "network";
const NO_ROOM: &str = "no-room";
const SENTRY_PID: &str = "sentry.pid";
/// The guest sees this folder, and what the host later mounts in it.
const SHARED: &str = "shared";

/// No standard gives this port a use, so no program should want it.
const AGENT_PORT: u16 = 4;

pub fn launch(job: &Gvisor) -> Result<()> {
    let sandbox = &job.sandbox;
    rustix::process::umask(Mode::from(0o022));
    let cgroup = enter(&sandbox.cgroup)?;
    std::env::set_current_dir(&sandbox.dir)?;
    let listener = UnixListener::bind(&sandbox.socket).context("cannot bind the agent's socket")?;
    let disk = namespace::open_image(Path::new(&sandbox.disk))?;
    let cpu_stat = File::open(sandbox.cgroup.unified.join("cpu.stat"))?;
    namespace::own_mounts()?;
    let checkpoints = mounts::clone_folder(Path::new(&job.checkpoints))?;
    let runsc = mounts::clone_folder(&job.runsc)?;
    namespace::enter_stage(&sandbox.dir)?;

    let (mut go, wait) = UnixStream::pair()?;
    let (null, stdout) = (File::open("/dev/null")?, std::io::stdout());
    let agent = File::open("/proc/self/exe")?;
    let options = Fork {
        namespaces: namespace::AT_BIRTH,
        sibling: true,
        cgroup: Some(cgroup.as_fd()),
        descriptors: &[
            null.as_fd(),
            stdout.as_fd(),
            null.as_fd(),
            wait.as_fd(),
            listener.as_fd(),
            agent.as_fd(),
            cpu_stat.as_fd(),
        ],
    };
    confine::become_user(sandbox.id_base)?;
    let supervise = |descriptors, job: &Gvisor| {
        let _ = supervise(descriptors, job).inspect_err(report_failure);
        1
    };
    let pid = fork(options, supervise, job).context("cannot create namespaces")?;
    report(&Report::Pid(pid.as_raw_pid()));

    let users = namespace::map_range(pid, sandbox.id_base)?;
    namespace::stack_layers(sandbox, &disk, users.as_fd())?;
    mounts::place_mapped(checkpoints, users.as_fd(), CHECKPOINTS)?;
    mounts::place(mounts::dev_with_nodes()?, "dev")?;
    File::create(RUNSC)?;
    mounts::place_on(runsc, RUNSC)?;
    // The helper that runs `runsc` has no id of its own in these namespaces.
    File::create(&GVISOR_LOG[1..])?.set_permissions(fs::Permissions::from_mode(0o666))?;
    fs::write("config.json", runsc::spec(job).to_string())?;
    Ok(go.write_all(b"!")?)
}

fn supervise(descriptors: Vec<OwnedFd>, job: &Gvisor) -> Result<()> {
    let [wait, listener, agent, cpu_stat] = exactly(descriptors)?;
    if !namespace::wait_for_root(wait, &job.sandbox.hostname)? {
        return Ok(());
    }
    confine::become_user(0)?;
    ["tmp", "proc", "whole", "stage", NO_ROOM, SHARED].iter().try_for_each(fs::create_dir)?;
    mount("proc", "proc", PLAIN, "")?;
    // `runsc` gives a sandbox as much memory as this file shows.
    fs::write("meminfo", format!("MemTotal: {} kB\n", job.sandbox.memory_mib << 10))?;
    mount::mount_bind("meminfo", "proc/meminfo")?;
    // It mounts `proc` again, which the kernel allows only beside one that has no part covered.
    mount("proc", "whole", PLAIN, "")?;
    mount("tmpfs", SHARED, PLAIN, "mode=755,size=16m,nr_inodes=16")?;
    mount("tmpfs", NO_ROOM, PLAIN, "size=64k")?;
    if job.boots {
        let mut copy = File::create(format!("{SHARED}/{}", guest::AGENT))?;
        std::io::copy(&mut File::from(agent), &mut copy)?;
        copy.set_permissions(fs::Permissions::from_mode(0o755))?;
    }
    add_card().context("cannot make the sandbox's network card: run `modprobe veth`")?;
    let teller = Teller::bind(cpu_stat.into())?;
    mount::mount_bind_recursive(".", "stage")?;
    namespace::pivot("stage")?;
    mount::mount_change(SHARED, MountPropagationFlags::SHARED)?;
    for slot in (0..SLOTS).map(Some).chain([None]) {
        fs::create_dir(format!("{SHARED}/{}", volume_name(slot)))?;
    }
    namespace::confine_to_root(Setns::Denied)?;
    supervisor::serve(listener.into(), teller)
}

/// Leaves this network namespace to `runsc`, which takes over the card that it finds there, and
/// moves to a new one that has the card's other end.
fn add_card() -> Result<()> {
    let (inside, own) = (Netlink::open()?, "proc/self/ns/net");
    let _ = fs::write("proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    // `runsc` takes a namespace with these settings for the host's, and newer kernels show them in all.
    mount("tmpfs", "proc/sys/net/core", PLAIN, "size=4k")?;
    File::create(NETWORK)?;
    mount::mount_bind(own, NETWORK)?;
    unshare(UnshareFlags::NEWNET)?;
    Netlink::open()?.add_veth(TAP, "eth0", File::open(NETWORK)?.as_fd())?;
    let card = inside.index("eth0")?;
    inside.set_up(card, Some(simmer_protocol::OWN_HARDWARE_ADDRESS))?;
    inside.add_address(card, OWN_ADDRESS, 30)?;
    Ok(inside.route_through(RESOLVER)?)
}
