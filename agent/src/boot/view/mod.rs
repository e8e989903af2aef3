//! What a namespace sandbox sees of its machine: its own size and load, and not the host's.
//!
//! A small server process beside the sandbox answers for `/sys` and some files of `/proc` over FUSE,
//! and for three system calls through seccomp. It runs within the sandbox's limits, but outside its
//! namespaces and outside the cgroup that freezes, since a program that waits for it cannot freeze.

mod calls;
mod files;
mod fuse;
mod usage;

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{MountFlags, MoveMountFlags, mount_bind, mount_remount, move_mount};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags, set_capabilities};
use simmer_protocol::launch::{Report, Sandbox};
use simmer_sys::passing;
use simmer_sys::process::{Fork, fork};
use simmer_sys::seccomp::Listener;

use self::files::Tree;
pub use self::files::covered_in_proc;
use self::fuse::Session;
use self::usage::Usage;
use super::helper::{exactly, report};
use super::seccomp;
use crate::mounts::{self, PLAIN};

/// Where the files are mounted, in the stage.
const FOLDER: &str = "view";

/// A server that waits for its files to be mounted.
pub struct Server {
    socket: OwnedFd,
    /// `None` on a host that has no FUSE. The files then stay as they were at the start.
    device: Option<File>,
    restarts: OwnedFd,
}

impl Server {
    /// Call this before entering a mount namespace, which the server would keep alive.
    pub fn spawn(sandbox: &Sandbox, can_resize: bool) -> Result<Self> {
        let cgroup = File::open(sandbox.cgroup.unified.parent().context("no parent cgroup")?)?;
        let device = File::options().read(true).write(true).open("/dev/fuse").ok();
        let restarts = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (null, (socket, theirs)) = (File::open("/dev/null")?, passing::pair()?);
        let options = Fork {
            namespaces: UnshareFlags::empty(),
            sibling: true,
            cgroup: Some(cgroup.as_fd()),
            descriptors: &[null.as_fd(), null.as_fd(), null.as_fd(), theirs.as_fd()],
        };
        let main =
            |descriptors, given: &(&Sandbox, bool)| i32::from(serve(descriptors, *given).is_err());
        let pid = fork(options, main, &(sandbox, can_resize))
            .context("cannot start the view's server")?;
        report(&Report::ViewPid(pid.as_raw_pid()));
        Ok(Self { socket, device, restarts })
    }

    /// Mounts the files in the stage, and has the server answer this process's descendants.
    ///
    /// A write to the result tells the server that a new sandbox begins, whose counters start at 0.
    pub fn attach(self, sandbox: &Sandbox) -> Result<OwnedFd> {
        fs::create_dir(FOLDER)?;
        let flags = PLAIN | MountFlags::NOEXEC | MountFlags::RDONLY;
        if let Some(device) = &self.device {
            let owner = "rootmode=40555,user_id=0,group_id=0,allow_other,default_permissions";
            mounts::mount("fuse", FOLDER, flags, &format!("fd={},{owner}", device.as_raw_fd()))?;
        } else {
            mounts::mount("tmpfs", FOLDER, PLAIN, "mode=755")?;
            let mut usage = Usage::of(sandbox);
            Tree::new(usage.cpus).write_to(Path::new(FOLDER), &mut usage)?;
            mount_remount(FOLDER, flags, "")?;
        }
        let listener = Listener::install(&seccomp::intercepting(&calls::ANSWERED))
            .context("cannot intercept system calls")?;
        let given = [listener.as_fd(), self.restarts.as_fd()].into_iter();
        let given: Vec<_> = given.chain(self.device.as_ref().map(AsFd::as_fd)).collect();
        passing::send(&self.socket, b"!", &given)?;
        Ok(self.restarts)
    }
}

/// Mounts `root/sys`, unless the sandbox has put something else in that folder's place.
pub fn mount_sys() -> Result<()> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let Ok(target) = rustix::fs::openat(CWD, "root/sys", flags, Mode::empty()) else {
        return Ok(());
    };
    let sys = mounts::clone_folder(&Path::new(FOLDER).join("sys"))?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(sys, "", target, "", flags).context("cannot mount /sys")
}

/// Covers the files of `root/proc` that would show the host's size or load.
pub fn cover_proc() -> Result<()> {
    for name in covered_in_proc() {
        match mount_bind(format!("{FOLDER}/proc/{name}"), format!("root/proc/{name}")) {
            Ok(()) | Err(rustix::io::Errno::NOENT) => {}
            Err(error) => return Err(error).context(format!("cannot cover /proc/{name}")),
        }
    }
    Ok(())
}

/// Returns once the sandbox has no process left.
fn serve(descriptors: Vec<OwnedFd>, (sandbox, can_resize): (&Sandbox, bool)) -> Result<()> {
    rustix::process::setsid()?;
    rustix::thread::set_name(c"simmer-view")?;
    std::env::set_current_dir("/")?;
    // It is small, and the sandbox ends with it. Some containers may not lower this.
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
    // These two open a caller's memory.
    let kept = CapabilitySet::SYS_PTRACE | CapabilitySet::DAC_OVERRIDE;
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;

    let [socket] = exactly(descriptors)?;
    let mut given = passing::receive(socket)?.descriptors;
    let device = given.split_off(given.len().min(2)).pop();
    let [listener, restarts] = exactly(given)?;
    let (listener, mut usage) = (Listener(listener), Usage::of(sandbox));
    let mut session = device.map(|device| Session::new(device, Tree::new(usage.most_cpus)));
    loop {
        let watched = [listener.as_fd()].into_iter().chain(session.iter().map(AsFd::as_fd));
        let mut watched: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let events: Vec<_> = watched.iter().map(PollFd::revents).collect();
        if events.iter().any(|it| it.intersects(PollFlags::HUP | PollFlags::ERR)) {
            return Ok(());
        }
        if rustix::io::read(&restarts, &mut [0; 8]).is_ok() {
            usage.restart();
        }
        if can_resize {
            usage.follow_limits();
        }
        if !events[0].is_empty() {
            calls::answer_one(&listener, &mut usage);
        }
        if let Some(session) = session.as_mut().filter(|_| !events[1].is_empty()) {
            session.answer_one(&mut usage)?;
        }
    }
}
