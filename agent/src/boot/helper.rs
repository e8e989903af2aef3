//! The agent binary as the gateway's helper on the host.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::UnshareFlags;
use simmer_protocol::launch::{Job, Placement, Report};
use simmer_sys::passing;
use simmer_sys::process::{Fork, execve, fork, reset_signals};

use super::{gvisor, namespace, rootless, slot, users, zygote};

pub fn run() -> ExitCode {
    match run_job() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report_failure(&error);
            ExitCode::FAILURE
        }
    }
}

fn run_job() -> Result<()> {
    let job = serde_json::from_reader(io::stdin().lock()).context("cannot read the job")?;
    // Only the host's root can raise this from 0 to the limit that keeps dumps from the host.
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(1), maximum: Some(1) });
    let mut given = passing::receive(io::stderr())?.descriptors;
    match job {
        Job::Sandbox(sandbox) => namespace::launch(&sandbox),
        Job::Rootless(sandbox) => rootless::launch(&sandbox),
        Job::Confine { cgroup, argv, log } => confine(&cgroup, argv, &log),
        Job::Gvisor(job) => gvisor::launch(&job),
        Job::Runsc(order) => gvisor::runsc::run(&order, exactly(given)?),
        Job::Attach { pid, image, target } => namespace::attach(pid, &image, &target),
        Job::Users(users) => {
            let made = users::create(&users, given.pop())?;
            Ok(passing::send(io::stderr(), b"!", &[made.as_fd()])?)
        }
        Job::Launcher(slot) => slot::launch(&slot, exactly(given)?),
        Job::Zygote(zygote) => zygote::launch(&zygote, exactly(given)?),
    }
}

pub fn exactly<const N: usize>(descriptors: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
    descriptors.try_into().map_err(|_| anyhow!("descriptors are missing"))
}

pub fn report_failure(error: &anyhow::Error) {
    report(&failure(error));
}

pub fn failure(error: &anyhow::Error) -> Report {
    let errno = error.chain().find_map(|cause| match cause.downcast_ref::<rustix::io::Errno>() {
        Some(errno) => Some(errno.raw_os_error()),
        None => cause.downcast_ref::<io::Error>()?.raw_os_error(),
    });
    Report::Failed { message: format!("{error:#}"), errno }
}

pub fn report(report: &Report) {
    let mut line = serde_json::to_vec(report).unwrap_or_default();
    line.push(b'\n');
    // If the gateway is gone, its next start sweeps up whatever this job made.
    let _ = io::stdout().write_all(&line);
}

/// Joins the v1 cgroups, which a child inherits, and opens the v2 one for its birth.
pub fn enter(cgroup: &Placement) -> Result<File> {
    for tasks in &cgroup.legacy {
        // "0" moves only the calling thread, which spares the kernel an RCU grace period.
        fs::write(tasks, "0").with_context(|| format!("cannot join {tasks:?}"))?;
    }
    File::open(&cgroup.unified).with_context(|| format!("cannot open {:?}", cgroup.unified))
}

fn confine(cgroup: &Placement, argv: Vec<String>, log: &Path) -> Result<()> {
    let argv = argv.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let null = File::open("/dev/null")?;
    let log = File::options().write(true).open(log).context("cannot open the log")?;
    let cgroup = enter(cgroup)?;
    let options = Fork {
        namespaces: UnshareFlags::NEWNET | UnshareFlags::NEWIPC,
        sibling: true,
        cgroup: Some(cgroup.as_fd()),
        descriptors: &[null.as_fd(), log.as_fd(), log.as_fd()],
    };
    let start = |_: Vec<OwnedFd>, argv: &Vec<CString>| {
        reset_signals();
        // Its own session keeps a terminal's Ctrl-C, meant for the gateway, away from it.
        let _ = rustix::process::setsid();
        eprintln!("cannot run {:?}: {}", argv[0], execve(&argv[0], argv, &[]));
        127
    };
    let pid = fork(options, start, &argv).context("cannot create the process")?;
    report(&Report::Pid(pid.as_raw_pid()));
    Ok(())
}
