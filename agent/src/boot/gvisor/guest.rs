//! Booting as PID 1 of a gVisor sandbox, whose root and network `runsc` has set up.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result, bail};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mount::{self, UnmountFlags};
use rustix::thread::CpuSet;
use simmer_protocol::OWN_ADDRESS;

use super::AGENT_PORT;
use crate::boot::{Kernel, Listener, World, namespace, seccomp};
use crate::exec::Groups;
use crate::guest::{CGROUPS, SHARED};
use crate::mounts::{BOOT_ID, BOOT_ID_IN_PROC};
use crate::oom_killer::OomKiller;

/// The agent's name in the folder that the host shares.
pub const AGENT: &str = "agent";

/// The sandbox's cores, its memory in MiB and its processes are the last arguments.
pub fn boot() -> Result<World> {
    if env::current_exe()?.starts_with(SHARED) {
        return Err(move_into_memory()?).context("cannot run the agent from memory");
    }
    rustix::thread::set_name(c"simmer-agent")?;
    simmer_sys::epoll::clear_tokens_on_delete();
    simmer_sys::seccomp::install(&seccomp::without_long_ranges())
        .context("cannot install a filter")?;
    let size = env::args().skip(2).map(|word| word.parse()).collect::<Result<Vec<u64>, _>>()?;
    let [vcpu, memory_mib, pids] = size[..] else { bail!("the sandbox's size is missing") };
    // `runsc` covers an empty /tmp with memory, and its files must be on the disk as any others.
    let _ = mount::unmount("/tmp", UnmountFlags::empty());
    File::create(BOOT_ID)?;
    mount::mount_bind(BOOT_ID, format!("/proc/{BOOT_ID_IN_PROC}"))?;
    crate::process_limit::set(pids as usize);
    // gVisor enforces the first, in part. The others are there for programs that look up their limits.
    let limits = [
        ("pids/pids.max", pids),
        ("memory/memory.limit_in_bytes", memory_mib << 20),
        ("cpu/cpu.cfs_period_us", 100_000),
        ("cpu/cpu.cfs_quota_us", vcpu * 100_000),
    ];
    for (name, limit) in limits {
        fs::write(format!("{CGROUPS}/{name}"), limit.to_string()).context(name)?;
    }
    // This binds nothing to a core of the host. It is what `nproc` counts.
    let mut cores = CpuSet::new();
    (0..vcpu as usize).for_each(|core| cores.set(core));
    rustix::thread::sched_setaffinity(None, &cores)?;

    let work = format!("{CGROUPS}/cpuacct/work");
    fs::create_dir(&work)?;
    let killer = OomKiller::new()?;
    let groups = Groups::accounts(File::open(work)?.into(), killer.counter()?);
    let listener = TcpListener::bind((OWN_ADDRESS, AGENT_PORT)).context("cannot listen")?;
    rustix::net::listen(&listener, 1024)?;
    // A checkpoint cannot hold the host's descriptors.
    namespace::close_stdio()?;
    let world = World::new(Listener::Accepting(listener.into()), groups, Kernel::Gvisor);
    Ok(World { oom_killer: Some(killer), ..world })
}

/// A checkpoint only names the files that it maps, and a later gateway has another agent.
fn move_into_memory() -> io::Result<io::Error> {
    let mut copy = File::from(memfd_create("simmer-agent", MemfdFlags::CLOEXEC)?);
    io::copy(&mut File::open(env::current_exe()?)?, &mut copy)?;
    let path = format!("/proc/self/fd/{}", copy.as_raw_fd());
    Ok(Command::new(path).arg0("simmer-agent").args(env::args().skip(1)).exec())
}
