//! Booting a microVM from the initramfs.
//!
//! The drives are `vda`, the template's read-only base, and `vdb`, the sandbox's own disk. The rest
//! are placeholders until the host swaps in a workspace, as `vdc`, or a read-only volume.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Resource, Rlimit};
use rustix::thread::UnshareFlags;
use simmer_protocol::{OWN_ADDRESS, RESOLVER, VSOCK_PORT};
use simmer_sys::netlink::{LOOPBACK, Netlink};

use super::{Kernel, Listener, World};
use crate::drives;
use crate::exec::Groups;
use crate::guest::CGROUPS;
use crate::mounts::{self, PLAIN, mount};

/// Guest memory that programs cannot take from the kernel and the agent.
const RESERVE_KIB: u64 = 12 * 1024;

pub fn boot() -> Result<World> {
    load_modules()?;
    mount("devtmpfs", "/dev", MountFlags::NOSUID, "")?;
    mounts::place(mounts::detached("ext4", Path::new("/dev/vda"), &["ro"])?, "base")?;
    let flags = ["noinit_itable", "no_prefetch_block_bitmaps"];
    mounts::place(mounts::detached("ext4", Path::new("/dev/vdb"), &flags)?, "disk")?;
    drives::hold_disk("disk")?;
    fs::create_dir_all("root")?;
    mounts::overlay("root", "base", mounts::Kind::Lasting)?;
    rustix::mount::mount_move("/dev", "root/dev")?;
    mount("proc", "root/proc", PLAIN, "")?;
    mount("sysfs", "root/sys", PLAIN, "")?;
    mount("cgroup2", "root/sys/fs/cgroup", PLAIN, "")?;
    let available_kib = available_kib()?;
    mounts::finish_dev(mounts::TTY_GROUP, available_kib / 1024)?;
    mounts::cover_boot_id()?;
    std::env::set_current_dir("root")?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    std::env::set_current_dir("/")?;

    configure_network().context("cannot configure the network")?;
    super::confine::allow_ping()?;
    // A program that asks for too much then meets the limit, as in a cgroup of a large host.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    let files = Some(65536);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
    let work = &Path::new(CGROUPS).join("work");
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids")
        .context("the guest kernel lacks the memory or pids cgroup controller")?;
    fs::create_dir(work)?;
    fs::write(work.join("memory.max"), format!("{}K", available_kib.saturating_sub(RESERVE_KIB)))?;
    // The kernel hands the `name=value` words of its command line to init as variables.
    fs::write(work.join("pids.max"), std::env::var("SIMMER_PIDS")?)?;
    let (folder, events) = (File::open(work)?, File::open(work.join("memory.events"))?);
    show_as_root_cgroup(work).context("cannot show programs their cgroup")?;
    let listener = simmer_sys::net::vsock_listen(VSOCK_PORT).context("cannot listen on vsock")?;
    let groups = Groups::in_microvm(folder.into(), events, File::open("/proc/stat")?);
    Ok(World::new(Listener::Accepting(listener), groups, Kernel::MicroVm))
}

/// Programs look for their limits in `/sys/fs/cgroup`, and the true root has none.
fn show_as_root_cgroup(work: &Path) -> Result<()> {
    let mut outside = File::options().write(true).open(format!("{CGROUPS}/cgroup.procs"))?;
    fs::write(work.join("cgroup.procs"), "0")?;
    simmer_sys::process::unshare(UnshareFlags::NEWCGROUP)?;
    outside.write_all(b"0")?;
    rustix::mount::unmount(CGROUPS, UnmountFlags::DETACH)?;
    mount("cgroup2", CGROUPS, PLAIN, "")
}

fn configure_network() -> std::io::Result<()> {
    let netlink = Netlink::open()?;
    netlink.set_up(LOOPBACK, None)?;
    let card = netlink.index("eth0")?;
    // Its solicitations would wake an idle guest, and there is no IPv6 route to find.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    netlink.set_up(card, None)?;
    netlink.add_address(card, OWN_ADDRESS, 30)?;
    netlink.route_through(RESOLVER)
}

/// Loads `/modules` in the order of their names, and frees their files.
fn load_modules() -> Result<()> {
    let mut modules = fs::read_dir("/modules")?.collect::<Result<Vec<_>, _>>()?;
    modules.sort_by_key(fs::DirEntry::file_name);
    for path in modules.iter().map(fs::DirEntry::path) {
        rustix::system::finit_module(File::open(&path)?, c"", 0)
            .with_context(|| format!("cannot load {path:?}"))?;
        fs::remove_file(path)?;
    }
    Ok(())
}

fn available_kib() -> Result<u64> {
    let info = fs::read_to_string("root/proc/meminfo")?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    Ok(line.context("no MemAvailable")?.trim_end_matches("kB").trim().parse()?)
}
