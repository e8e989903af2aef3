//! Another project's server, as a process that the benchmark owns.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process};

use super::pace::Pace;

/// Dropping it stops the process.
pub struct Service {
    process: Child,
    stop: Signal,
}

impl Service {
    /// Returns once `answers` holds. `stop` must end it at once, since its data is not kept.
    pub async fn start(
        name: &'static str,
        command: &mut Command,
        (log, stop): (PathBuf, Signal),
        pace: &Pace,
        answers: impl AsyncFn() -> bool,
    ) -> anyhow::Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?);
        // It has to outlive the gateways after Ctrl-C.
        let process = command.process_group(0).spawn();
        let process = process.with_context(|| format!("cannot start {name}"))?;
        let (mut service, mut wait) = (Self { process, stop }, pace.wait_for(name));
        while !answers().await {
            if let Some(status) = service.process.try_wait()? {
                bail!("{name} ended ({status}), see {log:?}");
            }
            wait.again().await?;
        }
        Ok(service)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if matches!(self.process.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.process), self.stop);
            let _ = self.process.wait();
        }
    }
}

pub fn on_path(program: impl AsRef<Path>) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH")?;
    let mut paths = std::env::split_paths(&folders).map(|folder| folder.join(&program));
    paths.find(|path| path.is_file())?.canonicalize().ok()
}
