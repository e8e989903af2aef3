//! Whether this host can run gVisor, and with which `runsc`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::disk;
use crate::hardware::{cpu_fingerprint, find_program};

const HOW_TO_INSTALL: &str =
    "install `runsc` from gvisor.dev, or Debian's package of 2024 or later";

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub runsc: Option<PathBuf>,
}

/// Proof that the host has a `runsc` that is new enough.
#[derive(Debug, Clone)]
pub struct Tools {
    pub version: String,
    pub(super) runsc: PathBuf,
    /// All that must be unchanged for saved memory to be restored.
    pub(super) fingerprint: String,
}

impl Tools {
    pub fn find(settings: &Settings) -> Result<Self> {
        let wanted = settings.runsc.as_deref().unwrap_or(Path::new("runsc"));
        let runsc = find_program(wanted)
            .with_context(|| format!("{wanted:?} was not found: {HOW_TO_INSTALL}"))?
            .canonicalize()?;
        ensure!(
            runsc.metadata()?.permissions().mode() & 0o005 == 0o005,
            "{runsc:?} runs as each sandbox's own user: run `chmod a+rx` on it"
        );
        let banner = disk::run(Command::new(&runsc).arg("--version"))?;
        let version = banner.split_whitespace().nth(2).context("it printed no version")?.to_owned();
        // This is the newest of the flags that are used. An older `runsc` refuses it.
        disk::run(Command::new(&runsc).args(["--net-disconnect-ok", "--version"]))
            .ok()
            .with_context(|| format!("runsc {version} is too old: {HOW_TO_INSTALL}"))?;
        let fingerprint = format!("runsc {version}; {}", cpu_fingerprint()?);
        Ok(Self { version, runsc, fingerprint })
    }
}
