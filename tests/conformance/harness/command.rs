//! The `simmer` binary, and commands that run to their end.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fmt};

use super::simmer_as_owner_of;

/// The binary under test, cut off from whatever gateway the caller's shell is set up for.
pub fn simmer() -> Command {
    let binary = env::var("SIMMER_TEST_BIN").ok();
    let binary = binary.as_deref().or(option_env!("CARGO_BIN_EXE_simmer"));
    simmer_at(Path::new(binary.expect("SIMMER_TEST_BIN is not set")))
}

pub(super) fn simmer_at(binary: &Path) -> Command {
    let mut command = Command::new(binary);
    let cluster = ["DATABASE", "STORAGE", "HOST_NAME", "CLUSTER_LISTEN"];
    for name in ["API_KEY", "URL", "DATA_DIR", "CONFIG", "BACKEND"].iter().chain(&cluster) {
        command.env_remove(format!("SIMMER_{name}"));
    }
    command.stdin(Stdio::null());
    command
}

/// A command that has ended.
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

pub fn run(command: &mut Command) -> Ran {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    Ran {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
        command: format!("{command:?}"),
    }
}

impl Ran {
    /// Its standard output, if it succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self}");
        self.stdout
    }

    /// Requires a failure, short of a panic, whose message has `cause` in it.
    #[track_caller]
    pub fn failure(self, cause: &str) {
        assert!(!matches!(self.code, None | Some(0 | 101)), "expected a refusal: {self}");
        assert!(self.stderr.contains(cause), "expected a mention of {cause:?}: {self}");
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, stdout, stderr, command } = self;
        write!(f, "{command} exited with {code:?}\nstdout: {stdout}\nstderr: {stderr}")
    }
}

pub(super) fn purge(data: &Path) -> Ran {
    run(simmer_as_owner_of(data).args(["purge", "--yes", "--data-dir"]).arg(data))
}
