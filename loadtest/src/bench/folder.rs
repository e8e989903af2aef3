//! Data folders that clean up after themselves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use super::args::{Backend, name};
use super::bucket;
use super::settings::{Settings, TEMPLATE};

/// How variables start that would aim a command at a gateway, a database or a bucket that is not
/// the benchmark's.
const FOREIGN: [&str; 8] = [
    "SIMMER_URL",
    "SIMMER_API_KEY",
    "SIMMER_CONFIG",
    "SIMMER_BACKEND",
    "SIMMER_DATABASE",
    "SIMMER_STORAGE",
    "SIMMER_CLUSTER_",
    "AWS_",
];

/// Dropping it destroys its sandboxes and removes it.
pub struct DataFolder {
    path: PathBuf,
    backend: Backend,
}

impl DataFolder {
    /// A folder with `rootfs` as its template.
    pub async fn import(path: PathBuf, backend: Backend, rootfs: &Path) -> anyhow::Result<Self> {
        let folder = Self::create(path, backend, Settings::pool(0))?;
        let mut import = folder.command(&["template", "import", TEMPLATE])?;
        import.arg(rootfs);
        tokio::task::spawn_blocking(move || succeed(&mut import)).await??;
        Ok(folder)
    }

    /// Another folder with the same template, linked so that all share one page cache.
    pub fn sibling(&self, path: PathBuf, settings: Settings) -> anyhow::Result<Self> {
        let folder = Self::create(path, self.backend, settings)?;
        let (templates, format) = (self.path.join("templates"), self.path.join("format"));
        succeed(Command::new("cp").arg("-al").arg(templates).arg(&folder.path))?;
        fs::copy(&format, folder.path.join("format"))
            .with_context(|| format!("cannot copy {format:?}"))?;
        Ok(folder)
    }

    fn create(path: PathBuf, backend: Backend, settings: Settings) -> anyhow::Result<Self> {
        fs::create_dir(&path).with_context(|| format!("cannot create {path:?}"))?;
        let folder = Self { path, backend };
        fs::write(folder.settings_file(), settings.to_toml(backend))?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// This executable, with this folder, its settings and its backend.
    pub fn command(&self, args: &[&str]) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(args).arg("--data-dir").arg(&self.path).stdin(Stdio::null());
        command.arg("--config").arg(self.settings_file()).arg("--backend").arg(name(&self.backend));
        for (variable, _) in std::env::vars_os() {
            if FOREIGN.iter().any(|start| variable.to_string_lossy().starts_with(start)) {
                command.env_remove(variable);
            }
        }
        command.envs(bucket::VARIABLES).env("NO_PROXY", "127.0.0.1");
        Ok(command)
    }

    /// Gives the bytes allocated on disk, counting linked files once.
    pub fn disk_bytes(&self) -> anyhow::Result<f64> {
        // The status is not checked, because a file that vanishes meanwhile makes it fail.
        let output = Command::new("du").args(["-sx", "-B1"]).arg(&self.path).output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        text.split_whitespace().next().and_then(|n| n.parse().ok()).context("du gave no size")
    }

    fn settings_file(&self) -> PathBuf {
        self.path.with_extension("toml")
    }

    fn destroy(&self) -> anyhow::Result<()> {
        if fs::read_dir(&self.path)?.next().is_some() {
            succeed(&mut self.command(&["purge", "--yes"])?)?;
        }
        remove_tree(&self.path)?;
        Ok(fs::remove_file(self.settings_file())?)
    }
}

impl Drop for DataFolder {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            eprintln!("warning: {:?} is left behind: {error:#}", self.path);
        }
    }
}

/// Refuses while anything is mounted below `path`, since that would be emptied too.
pub fn remove_tree(path: &Path) -> anyhow::Result<()> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let prefix = path.to_string_lossy().replace(' ', "\\040");
    let mut points = mounts.lines().filter_map(|line| line.split(' ').nth(1));
    ensure!(!points.any(|point| Path::new(point).starts_with(&prefix)), "it still holds a mount");
    Ok(fs::remove_dir_all(path)?)
}

pub fn succeed(command: &mut Command) -> anyhow::Result<()> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?}: {}: {}", output.status, stderr.trim());
    Ok(())
}
