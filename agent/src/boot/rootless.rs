//! Building a namespace sandbox for a gateway that has no root.
//!
//! The steps are those of [`super::namespace`], but the helper is root only in the gateway's user
//! namespace, which has one id. So the sandbox's changes go to a plain folder, its devices are
//! the host's own nodes, and it has no cgroup.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::mount;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use simmer_protocol::launch::{Report, Rootless};
use simmer_sys::process::{Fork, fork};
use simmer_sys::procfs::birth_mark;

use super::helper::{exactly, report};
use super::seccomp::Setns;
use super::{Kernel, Listener, World, namespace};
use crate::exec::Groups;
use crate::mounts::{self, DEVICES, Kind};

pub fn launch(sandbox: &Rootless) -> Result<()> {
    rustix::process::umask(Mode::from(0o022));
    std::env::set_current_dir(&sandbox.dir)?;
    let listener = UnixListener::bind(&sandbox.socket).context("cannot bind the agent's socket")?;
    let mut birth = File::create(&sandbox.birth)?;
    namespace::own_mounts()?;
    let files = mounts::clone_folder(Path::new(&sandbox.files))?;
    namespace::enter_stage(&sandbox.dir)?;

    let (mut go, wait) = UnixStream::pair()?;
    let (null, stdout) = (File::open("/dev/null")?, std::io::stdout());
    let options = Fork {
        namespaces: namespace::AT_BIRTH,
        sibling: true,
        cgroup: None,
        descriptors: &[null.as_fd(), stdout.as_fd(), null.as_fd(), wait.as_fd(), listener.as_fd()],
    };
    let init = |descriptors, sandbox: &Rootless| namespace::serve(enter_root(descriptors, sandbox));
    let pid = fork(options, init, sandbox).context("cannot create namespaces")?;
    report(&Report::Pid(pid.as_raw_pid()));
    // Until it is told to go, the child ends with us. After that, only this can find it.
    birth.write_all(birth_mark(pid.as_raw_pid()).context("the sandbox has ended")?.as_bytes())?;

    for map in ["uid_map", "gid_map"] {
        fs::write(format!("/proc/{pid}/{map}"), "0 0 1")
            .with_context(|| format!("cannot write {map}"))?;
    }
    build_root(sandbox, files)?;
    Ok(go.write_all(b"!")?)
}

fn build_root(sandbox: &Rootless, files: OwnedFd) -> Result<()> {
    mounts::place(files, "disk")?;
    let overlays = mounts::attach_lowers(&sandbox.layers, |lower, name| {
        // The kernel will not let us uncover what a mount of the host's hides.
        let tree = mounts::clone_folder(lower).context("without root, no mount may lie below it");
        mounts::place(tree?, name)
    })?;
    mounts::stack(&overlays, Kind::Rootless)?;
    mounts::place_dev(mounts::empty_dev()?)?;
    for (name, ..) in DEVICES {
        let (node, target) = (format!("/dev/{name}"), format!("root/dev/{name}"));
        File::create(&target)?;
        mount::mount_bind(&node, &target).with_context(|| format!("cannot mount {node}"))?;
    }
    mounts::finish_dev(0, sandbox.memory_mib.into())
}

fn enter_root(descriptors: Vec<OwnedFd>, sandbox: &Rootless) -> Result<Option<World>> {
    let [wait, listener] = exactly(descriptors)?;
    if !namespace::wait_for_root(wait, &sandbox.hostname)? {
        return Ok(None);
    }
    namespace::rebind_root()?;
    namespace::set_up_proc()?;
    // The kernel counts processes for each user namespace apart, so this limits only the sandbox.
    let most =
        Some(getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(sandbox.pids.into()));
    setrlimit(Resource::Nproc, Rlimit { current: most, maximum: most })?;
    crate::account::allow_only_root();
    namespace::pivot("root")?;
    namespace::confine_to_root(Setns::Denied)?;
    let (listener, groups) = (Listener::Accepting(listener), Groups::marks());
    Ok(Some(World::new(listener, groups, Kernel::Shared)))
}
