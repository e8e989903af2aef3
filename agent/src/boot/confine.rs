//! What a namespace sandbox gives up before any of its code runs.

use std::fs;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::mount;
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid, getrlimit, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType};

use super::seccomp::{self, Setns};

/// These are enough to manage the sandbox's own files, users and processes, and no more.
pub const KEPT: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    // Debian's `ping` cannot be started without it. The seccomp filter denies raw sockets.
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::AUDIT_WRITE);

/// Takes `id` as user and group, and keeps every capability.
pub fn become_user(id: u32) -> Result<()> {
    take_ids(id, id, &[])
}

/// Keeps every capability.
pub fn take_ids(uid: u32, gid: u32, groups: &[Gid]) -> Result<()> {
    let capabilities = thread::capabilities(None)?;
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(groups)?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    thread::set_keep_capabilities(false)?;
    Ok(thread::set_capabilities(None, capabilities)?)
}

pub fn join_users(namespace: impl AsFd) -> Result<()> {
    thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))
        .context("cannot join a user namespace")
}

/// Limits this process's IPC namespace. System V objects outlive their processes, so they must not
/// be able to fill the memory limit.
///
/// Newer kernels take these limits from the namespace's root, and older ones only from the host's.
/// The caller is one of the two, and becomes user 0, which is the other, if the kernel refuses.
pub fn limit_ipc(memory_mib: u32) -> Result<()> {
    let quarter_in_pages = (memory_mib * 64).to_string();
    let limits = [("shmall", &*quarter_in_pages), ("msgmni", "16"), ("sem", "32000 32000 500 128")];
    let set = || {
        limits
            .iter()
            .try_for_each(|(name, value)| fs::write(format!("/proc/sys/kernel/{name}"), value))
    };
    if set().is_err() {
        become_user(0)?;
        set().context("cannot limit System V IPC")?;
    }
    Ok(())
}

/// Lets every user of this process's network namespace open an ICMP echo socket.
pub fn allow_ping() -> Result<()> {
    fs::write("/proc/sys/net/ipv4/ping_group_range", "0 65535").context("cannot allow ping")
}

pub fn forbid_nested_users() -> Result<()> {
    // A filter cannot read the flags of `clone3`, so this is what denies them.
    fs::write("/proc/sys/user/max_user_namespaces", "0")
        .context("cannot forbid nested user namespaces")
}

pub const HOST_FACTS: [&str; 2] = ["cmdline", "keys"];

pub fn cover_host_facts() -> Result<()> {
    for about_the_host in HOST_FACTS.map(|name| format!("root/proc/{name}")) {
        match mount::mount_bind("root/dev/null", &about_the_host) {
            Ok(()) | Err(rustix::io::Errno::NOENT) => {}
            Err(error) => return Err(error).context(format!("cannot cover {about_the_host}")),
        }
    }
    Ok(())
}

pub fn drop_privileges(kept: CapabilitySet, setns: Setns) -> Result<()> {
    // A core pattern can pipe dumps to a program on the host. Only a limit of 1 stops that.
    let core = Some(getrlimit(Resource::Core).maximum.map_or(1, |most| most.min(1)));
    setrlimit(Resource::Core, Rlimit { current: core, maximum: core })?;
    let files = getrlimit(Resource::Nofile).maximum.map_or(65536, |most| most.min(65536));
    setrlimit(Resource::Nofile, Rlimit { current: Some(files), maximum: Some(files) })?;
    simmer_sys::seccomp::install(&seccomp::filter(setns))
        .context("cannot install the seccomp filter")?;
    for bit in 0..64 {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        if !kept.contains(capability) {
            match thread::remove_capability_from_bounding_set(capability) {
                Ok(()) => {}
                // This is past the last one that this kernel knows.
                Err(rustix::io::Errno::INVAL) if bit > 37 => break,
                Err(error) => return Err(error).context("cannot drop a capability"),
            }
        }
    }
    let inheritable = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable },
    )?;
    // Keeps the sandbox's root out of the agent's memory and descriptors.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
