//! A server process that cannot outlive its test.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::process::Signal;

use crate::harness::{host, skip};

/// Whether a program can be run. Announces the skip if not.
pub fn is_installed(program: impl AsRef<OsStr>) -> bool {
    let program = program.as_ref();
    let mut probe = Command::new("sh");
    probe.args(["-c", r#"test -x "$(command -v "$0")""#]).arg(program);
    let found = probe.status().is_ok_and(|status| status.success());
    if !found {
        skip(&format!("needs {program:?}, which is not installed"));
    }
    found
}

/// Dropping it ends it with no orderly shutdown.
pub struct Server {
    process: Child,
    ending: Signal,
    log: PathBuf,
}

impl Server {
    /// Add `setpriv`'s further options and the program, and pass it to [`Self::start`].
    pub fn command() -> Command {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).stdin(Stdio::null());
        command
    }

    pub fn start(command: &mut Command, log: &Path, ending: Signal) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        let process = command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        Self { process, ending, log: log.into() }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn last_lines(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(8)..].join("\n")
    }

    #[track_caller]
    pub fn assert_alive(&self) {
        assert!(host::is_alive(self.pid()), "a server ended:\n{}", self.last_lines());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if thread::panicking() {
            note!("---- {:?} ends ----\n{}", self.log, self.last_lines());
        }
        host::signal(self.pid(), self.ending);
        let _ = self.process.wait();
    }
}
