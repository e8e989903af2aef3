//! Running the agent binary as a helper on the host.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, WaitOptions, waitpid};
use simmer_protocol::launch::{Job, Report};
use simmer_sys::passing;

use crate::disk;

#[derive(Default)]
pub struct Outcome {
    /// This is set even after a failure, since the child must still be reaped.
    pub pid: Option<i32>,
    pub view_pid: Option<i32>,
    pub device: Option<PathBuf>,
    /// What the job gave back.
    pub descriptor: Option<OwnedFd>,
    pub failure: Option<anyhow::Error>,
}

/// Blocks until the helper, and any sandbox that it starts, has finished setting up.
pub fn run(agent: &Path, job: &Job, given: &[OwnedFd]) -> Result<Outcome> {
    let (socket, theirs) = passing::pair()?;
    passing::send(&socket, b"!", &given.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    let mut helper = Command::new(agent);
    std::os::unix::process::CommandExt::arg0(&mut helper, "simmer-agent");
    // A process group of its own, so that Ctrl-C does not cut a start short.
    std::os::unix::process::CommandExt::process_group(&mut helper, 0);
    helper.env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(theirs);
    let mut helper = helper.spawn().with_context(|| format!("cannot run {agent:?}"))?;
    let mut reports = String::new();
    if let (Some(mut stdin), Some(stdout)) = (helper.stdin.take(), helper.stdout.take()) {
        // If either fails, the exit status says so.
        let _ = stdin.write_all(&serde_json::to_vec(job)?);
        drop(stdin);
        let _ = stdout.take(64 << 10).read_to_string(&mut reports);
    }
    let status = helper.wait()?;
    let descriptor = passing::receive(&socket).ok().and_then(|mut it| it.descriptors.pop());
    let mut outcome = Outcome { descriptor, ..Outcome::default() };
    for report in reports.lines().filter_map(|line| serde_json::from_str(line).ok()) {
        match report {
            Report::Pid(pid) => outcome.pid = Some(pid),
            Report::ViewPid(pid) => outcome.view_pid = Some(pid),
            Report::Device(device) => outcome.device = Some(device),
            Report::Ready => {}
            Report::Failed { message, errno } => {
                outcome.failure.get_or_insert(failure(message, errno));
            }
        }
    }
    if !status.success() {
        outcome.failure.get_or_insert(anyhow!("the helper ended with {status}"));
    }
    if let (None, Some(view)) = (outcome.pid, outcome.view_pid.and_then(Pid::from_raw)) {
        // It ends by itself, since it has nobody to serve.
        let _ = waitpid(Some(view), WaitOptions::empty());
    }
    // The agent is installed in the data folder.
    outcome.failure = outcome.failure.map(|error| disk::blame_if_full(error, agent));
    Ok(outcome)
}

/// Turns a helper's report into an error that a caller can tell a full disk by.
pub fn failure(message: String, errno: Option<i32>) -> anyhow::Error {
    let is_full =
        errno.is_some_and(|errno| disk::is_full(&std::io::Error::from_raw_os_error(errno).into()));
    if is_full { anyhow!(message).context(disk::Full) } else { anyhow!(message) }
}
