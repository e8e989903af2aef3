//! Sandboxes as processes and files: one [`Backend`] contract, kept by `namespace` and by
//! `firecracker`.
//!
//! A sandbox is a folder, `sandboxes/<id>`, which holds all that it needs to start again. While
//! it runs, it is also a [`Machine`].

pub mod agent;
mod bulk_writes;
mod cgroup;
pub mod compression;
pub mod disk;
pub mod firecracker;
mod group;
mod helper;
mod host;
mod ids;
mod loop_disk;
pub mod namespace;
mod network;
pub mod overlay;
mod process;
pub mod right_of_way;
pub mod rootless;
pub mod saved;
pub mod spans;
mod spare_core;
pub mod watchdog;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use simmer_protocol::Prestart;
pub use simmer_protocol::launch::Layer;

pub use crate::agent::Agent;
use crate::agent::service::{FIRST_START, RESTART};
pub use crate::cgroup::check_cgroups;
pub use crate::host::{Host, Scratch};
pub use crate::network::Landing;
pub use crate::process::Process;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub vcpu: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub pids: u32,
}

/// One version of a template, as a backend sees it.
#[derive(Debug, Clone)]
pub struct Image {
    pub name: String,
    /// A backend keeps what it derives from the layers in here.
    pub dir: PathBuf,
    pub layers: Vec<Layer>,
    pub resources: Resources,
    pub prestart: Prestart,
    pub service: agent::service::Service,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Start {
    /// A new sandbox for a pool. It yields the CPU to others until it is warm.
    Refill,
    /// A new sandbox that a request is waiting for.
    Cold,
    /// From what the sandbox's folder holds.
    Again,
    /// A sandbox for a build's steps, from an image that has not been prepared.
    Build,
}

pub struct Started {
    pub machine: Arc<dyn Machine>,
    /// Whether processes that the folder had saved are running again.
    pub memory_preserved: bool,
    /// Why saved memory could not be used.
    pub warning: Option<String>,
}

impl Started {
    /// For a machine that has started from files alone.
    async fn with_service(machine: Arc<dyn Machine>, image: &Image, how: Start) -> Result<Self> {
        let within = if how == Start::Again { RESTART } else { FIRST_START };
        let started =
            machine.agent().start_service(&image.service, &image.prestart.context, within).await;
        let warning = match started {
            // Its owner must still get to the files, if only to mend them.
            Err(failure) if how == Start::Again => Some(failure.to_string()),
            Err(failure) => return Err(machine.process().abandon(failure.into()).await),
            Ok(()) => None,
        };
        Ok(Self { machine, memory_preserved: false, warning })
    }
}

/// Its futures must run to the end: a cancelled one can leave a sandbox half made.
#[async_trait]
pub trait Backend: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether a sandbox's memory can go to disk, and into snapshots.
    fn saves_memory(&self) -> bool;

    /// What memory that is saved here needs of the host that restores it.
    fn fingerprint(&self) -> Option<&str> {
        None
    }

    /// Whether an image can be a live view of the host's folders.
    fn shares_host_files(&self) -> bool;

    /// Fails, with the reason, if templates cannot be built or imported.
    fn check_takes_images(&self) -> Result<()> {
        Ok(())
    }

    /// Fails, with the reason, if sandboxes cannot have workspaces.
    fn check_takes_workspaces(&self) -> Result<()> {
        Ok(())
    }

    fn host(&self) -> &Arc<Host>;

    /// Makes what new sandboxes of `image` start from, unless that exists and still fits.
    async fn prepare(&self, image: &Image) -> Result<()>;

    /// On failure nothing runs, and the folder is the caller's to keep or remove.
    async fn start(&self, id: &str, image: &Image, how: Start) -> Result<Started>;

    /// Takes over a sandbox that an earlier gateway left running.
    async fn adopt(&self, id: &str) -> Result<Option<Arc<dyn Machine>>>;

    /// Its work in the background. This one may be cancelled.
    async fn tend(&self) {}
}

/// A running sandbox. Calls that change its state must not overlap.
#[async_trait]
pub trait Machine: Send + Sync {
    fn agent(&self) -> &Arc<Agent>;

    fn process(&self) -> &Process;

    /// From here on, what the sandbox flushes survives a power cut.
    async fn make_durable(&self) -> Result<()>;

    /// Mounts an ext4 image as the workspace. Only before any of the user's code has run.
    async fn attach_workspace(&self, image: &Path) -> Result<()>;

    /// Puts all that has been written on the host's disk.
    async fn flush(&self) -> Result<()>;

    /// Whether a disk has lost a write, after which it takes no more until it is mounted again.
    async fn has_failed_disk(&self) -> bool {
        false
    }

    /// Frees as much RAM as the backend can. If it saves memory, the machine then has stopped.
    /// On failure the machine is as it was.
    async fn hibernate(&self) -> Result<()>;

    /// Fills the empty folder `to` with a snapshot. Open agent connections may break.
    async fn snapshot(&self, to: &Path) -> Result<()>;

    /// Copies those of the named disks that it has, as they are at one instant.
    async fn copy_disks(&self, targets: Vec<(&'static str, PathBuf)>) -> Result<()>;
}

/// Runs file system work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Records how long each phase of a start takes.
pub struct Phases<'a> {
    template: &'a str,
    since: Instant,
}

impl<'a> Phases<'a> {
    pub fn new(template: &'a str) -> Self {
        Self { template, since: Instant::now() }
    }

    pub fn finish(&mut self, phase: &'static str) {
        let since = std::mem::replace(&mut self.since, Instant::now());
        let template = self.template.to_owned();
        metrics::histogram!("simmer_boot_seconds", "template" => template, "phase" => phase)
            .record(self.since - since);
    }
}
