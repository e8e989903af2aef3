//! Building a namespace sandbox.
//!
//! The helper, which is the host's root, does what needs that: id maps, the loop device, the
//! overlay and device nodes. Its child is born in the new namespaces, waits for this, enters
//! the new root, gives up its privileges and becomes the agent. Every mount lives in a
//! private mount namespace, so the kernel removes them all when the sandbox ends.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use simmer_protocol::launch::{ID_RANGE, Report, Sandbox};
use simmer_sys::device::{LoopDevice, attach_loop};
use simmer_sys::mount::map_ids;
use simmer_sys::process::{Fork, fork, unshare};

use super::helper::{enter, exactly, report, report_failure};
use super::seccomp::Setns;
use super::{Kernel, Listener, World, confine, view};
use crate::exec::Groups;
use crate::mounts::{self, Kind, PLAIN, TTY_GROUP, mount};

/// The sandbox's first process makes its other namespaces itself.
pub const AT_BIRTH: UnshareFlags = UnshareFlags::NEWUSER
    .union(UnshareFlags::NEWPID)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWUTS);

pub fn launch(sandbox: &Sandbox) -> Result<()> {
    rustix::process::umask(Mode::from(0o022));
    let cgroup = enter(&sandbox.cgroup)?;
    for delegated in [&sandbox.cgroup.unified, &sandbox.cgroup.unified.join("cgroup.procs")] {
        chown(delegated, Some(sandbox.id_base), None).context("cannot delegate the cgroup")?;
    }
    let view = view::Server::spawn(sandbox, true)?;
    let oom_counter = File::open(&sandbox.cgroup.oom_counter)?;
    std::env::set_current_dir(&sandbox.dir)?;
    let listener = UnixListener::bind(&sandbox.socket).context("cannot bind the agent's socket")?;
    let disk = open_image(Path::new(&sandbox.disk))?;

    own_mounts()?;
    enter_stage(&sandbox.dir)?;
    view.attach(sandbox)?;

    let (mut go, wait) = UnixStream::pair()?;
    let (null, stdout) = (File::open("/dev/null")?, std::io::stdout());
    let options = Fork {
        namespaces: AT_BIRTH,
        sibling: true,
        cgroup: Some(cgroup.as_fd()),
        descriptors: &[
            null.as_fd(),
            stdout.as_fd(),
            null.as_fd(),
            wait.as_fd(),
            listener.as_fd(),
            oom_counter.as_fd(),
        ],
    };
    // Per-user kernel quotas, such as inotify's, are charged to the user namespace's creator.
    // And an overlay writes as whoever mounted it, who needs an id on the mounts beneath.
    confine::become_user(sandbox.id_base)?;
    let init = |descriptors, sandbox: &Sandbox| serve(enter_root(descriptors, sandbox));
    let pid = fork(options, init, sandbox).context("cannot create namespaces")?;
    report(&Report::Pid(pid.as_raw_pid()));
    // This comes after the fork, so that the sandbox does not inherit it.
    if sandbox.cgroup.background {
        rustix::process::setpriority_process(None, 19)?;
    }

    build_root(sandbox, &disk, &map_range(pid, sandbox.id_base)?)?;
    let ipc = File::open(format!("/proc/{pid}/ns/ipc"))?;
    rustix::thread::move_into_link_name_space(ipc.as_fd(), None)?;
    confine::limit_ipc(sandbox.memory_mib)?;
    Ok(go.write_all(b"!")?)
}

/// Gives the new user namespace of `pid` its ids, and opens it.
pub fn map_range(pid: Pid, id_base: u32) -> Result<File> {
    for map in ["uid_map", "gid_map"] {
        fs::write(format!("/proc/{pid}/{map}"), format!("0 {id_base} {ID_RANGE}"))
            .with_context(|| format!("cannot write {map}"))?;
    }
    Ok(File::open(format!("/proc/{pid}/ns/user"))?)
}

pub fn own_mounts() -> Result<()> {
    unshare(UnshareFlags::NEWNS).context("cannot create a mount namespace")?;
    Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// Covers `dir` with an empty working directory, in which to put the root together.
pub fn enter_stage(dir: &Path) -> Result<()> {
    let stage = dir.to_str().context("the data folder's path is not UTF-8")?;
    mount("tmpfs", stage, PLAIN, "mode=1777,size=2m")?;
    Ok(std::env::set_current_dir(stage)?)
}

/// Attaches an image to a loop device, which keeps it locked until the last mount is gone.
pub fn open_image(path: &Path) -> Result<LoopDevice> {
    let image = File::options().read(true).write(true).open(path)?;
    // Two mounts of one image would corrupt it, and the last one may still be flushing.
    image.lock()?;
    let device = attach_loop(&image).context("cannot attach a loop device")?;
    report(&Report::Device(device.path.clone()));
    Ok(device)
}

/// Mounts a disk at `disk`.
pub fn place_disk(disk: &LoopDevice, users: BorrowedFd, kind: Kind) -> Result<()> {
    // Most disks are thrown away. The gateway turns barriers on for those that are not.
    let mut flags = vec!["noinit_itable", "no_prefetch_block_bitmaps", "nobarrier"];
    if matches!(kind, Kind::Lasting) {
        // Freed blocks become holes in the image, and so go back to the host.
        flags.push("discard");
    }
    mounts::place_mapped(mounts::detached("ext4", &disk.path, &flags)?, users, "disk")
}

/// Mounts the disk over the template's layers, at `root`.
pub fn stack_layers(sandbox: &Sandbox, disk: &LoopDevice, users: BorrowedFd) -> Result<()> {
    place_disk(disk, users, Kind::Lasting)?;
    mounts::stack(&mounts::attach_mapped_lowers(&sandbox.layers, users)?, Kind::Lasting)
}

fn build_root(sandbox: &Sandbox, disk: &LoopDevice, users: &File) -> Result<()> {
    stack_layers(sandbox, disk, users.as_fd())?;
    view::mount_sys()?;
    mounts::place_dev(mounts::dev_with_nodes()?)?;
    mounts::finish_dev(sandbox.id_base + TTY_GROUP, sandbox.memory_mib.into())
}

/// The life of the sandbox's first process, once it has tried to enter its root.
pub fn serve(entered: Result<Option<World>>) -> i32 {
    match entered {
        Ok(Some(world)) => drop(crate::server::serve(world)),
        Ok(None) => {}
        Err(error) => report_failure(&error),
    }
    1
}

/// Returns `None` if the helper gave up; it has then reported why.
fn enter_root(descriptors: Vec<OwnedFd>, sandbox: &Sandbox) -> Result<Option<World>> {
    let [wait, listener, oom_counter] = exactly(descriptors)?;
    if !wait_for_root(wait, &sandbox.hostname)? {
        return Ok(None);
    }
    confine::become_user(0)?;
    confine::allow_ping()?;
    rebind_root()?;
    set_up_proc()?;
    view::cover_proc()?;
    // A fresh mount has no ".." that leads to the host.
    let folder = mounts::detached("cgroup2", Path::new("cgroup2"), &[])?;
    pivot("root")?;
    confine_to_root(Setns::Denied)?;
    let groups = Groups::cgroups(folder, oom_counter.into());
    let listener = Listener::Accepting(listener);
    Ok(Some(World::new(listener, groups, Kernel::Shared)))
}

/// Makes the remaining namespaces. Returns whether the helper has built the root.
pub fn wait_for_root(wait: OwnedFd, hostname: &str) -> Result<bool> {
    rustix::process::setsid()?;
    rustix::system::sethostname(hostname.as_bytes())?;
    // The slowest namespace is made here, while the helper mounts.
    unshare(UnshareFlags::NEWNET).context("cannot create a network namespace")?;
    simmer_sys::net::loopback_up()?;
    if UnixStream::from(wait).read(&mut [0])? == 0 {
        return Ok(false);
    }
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP)?;
    Ok(true)
}

/// Inherited mounts are locked in place, and only a fresh one can become the root.
pub fn rebind_root() -> Result<()> {
    Ok(mount::mount_bind_recursive("root", "root")?)
}

/// Its `sys` is read-only, which closes the way to the namespaces' own limits.
pub fn mount_proc(target: &str) -> Result<()> {
    let (flags, settings) = (PLAIN | MountFlags::NOEXEC, format!("{target}/sys"));
    mount("proc", target, flags, "")?;
    mount::mount_bind(&settings, &settings)?;
    Ok(mount::mount_remount(&settings, flags | MountFlags::BIND | MountFlags::RDONLY, "")?)
}

/// For a sandbox whose user namespace is new.
pub fn set_up_proc() -> Result<()> {
    confine::forbid_nested_users()?;
    mount_proc("root/proc")?;
    confine::cover_host_facts()?;
    mounts::cover_boot_id()
}

/// Makes the mount at `folder` the root, and lets go of every mount outside it.
pub fn pivot(folder: &str) -> Result<()> {
    std::env::set_current_dir(folder)?;
    rustix::process::pivot_root(".", ".").context("cannot enter the new root")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(std::env::set_current_dir("/")?)
}

/// Leaves all privileges behind, once the root is the sandbox's.
pub fn confine_to_root(setns: Setns) -> Result<()> {
    confine::drop_privileges(confine::KEPT, setns)?;
    // Closing the report pipe tells the gateway that the sandbox is up.
    close_stdio()
}

pub fn close_stdio() -> Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

pub fn attach(pid: i32, image: &Path, target: &str) -> Result<()> {
    let users = File::open(format!("/proc/{pid}/ns/user"))?;
    let mounts = File::open(format!("/proc/{pid}/ns/mnt"))?;
    let device = open_image(image)?;
    let workspace = mounts::open_workspace(&device.path)?;
    map_ids(workspace.as_fd(), users.as_fd())?;
    // From here on, every path resolves inside the sandbox.
    rustix::thread::move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
    mounts::place_volume(workspace, target)
}
