//! What every backend does for the crates above.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use simmer_protocol::Prestart;

use crate::agent::service::{FIRST_START, RESTART, Service};
use crate::saved::SavedFiles;
use crate::{Layer, Machine, Scratch};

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
    /// These are the template's own, with which its snapshot is taken. A sandbox may have been resized.
    pub pooled: Resources,
    /// They are mounted whenever an existing sandbox starts.
    pub volumes: Vec<Volume>,
    pub prestart: Prestart,
    pub service: Service,
    /// Whether the operator or an admin made it. Only then may its code run outside a sandbox.
    pub is_admins: bool,
}

impl Image {
    /// Gives the image as its pool has it.
    pub(crate) fn as_pooled(&self) -> Self {
        let service = Service { is_skipped: false, ..self.service.clone() };
        Self { resources: self.pooled, volumes: Vec::new(), service, ..self.clone() }
    }

    /// Only a template of the host's own files can change, and it alone has several layers.
    pub(crate) fn can_change(&self) -> bool {
        self.layers.len() > 1
    }
}

/// An ext4 image, and where a sandbox sees it.
#[derive(Debug, Clone)]
pub struct Volume {
    pub image: PathBuf,
    pub path: String,
    /// With one, it is read-only, and other sandboxes may have it too. Without, it is the workspace.
    pub slot: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lifetime {
    /// It runs one program. It cannot be kept, copied, adopted or given a workspace.
    OneCall,
    /// It can do all that a [`Machine`] does, one call included.
    Lasting,
}

#[derive(Debug, Clone, Copy)]
pub struct Spawn {
    pub lifetime: Lifetime,
    /// Whether it is for a pool, and so yields the CPU to others until it is told otherwise.
    pub background: bool,
    /// What it is likely to run.
    pub python: bool,
    pub javascript: bool,
}

impl Spawn {
    pub fn new(lifetime: Lifetime, background: bool) -> Self {
        Self { lifetime, background, python: false, javascript: false }
    }
}

pub struct Started {
    pub machine: Arc<dyn Machine>,
    /// Whether processes that the folder had saved are running again.
    pub memory_preserved: bool,
    /// Why saved memory could not be used.
    pub warning: Option<String>,
}

impl Started {
    /// Describes a machine that has started again from files alone.
    pub async fn from_files(machine: Arc<dyn Machine>, image: &Image) -> Self {
        let (service, context) = (&image.service, &image.prestart.context);
        // Its owner must still get to the files, if only to mend them.
        let failure = machine.agent().start_service(service, context, RESTART).await.err();
        Self { machine, memory_preserved: false, warning: failure.map(|it| it.to_string()) }
    }
}

/// Runs the template's `start_cmd` in a new machine, and stops the machine if that fails.
pub(crate) async fn with_service(
    machine: Arc<dyn Machine>,
    image: &Image,
) -> Result<Arc<dyn Machine>> {
    match machine.agent().start_service(&image.service, &image.prestart.context, FIRST_START).await
    {
        Ok(()) => Ok(machine),
        Err(failure) => Err(crate::machine::and_stopped(failure.into(), machine.stop().await)),
    }
}

/// One data folder's sandboxes, whether or not they run.
#[async_trait]
pub trait Sandboxes: Send + Sync {
    /// Where a sandbox's files are kept.
    fn dir(&self, id: &str) -> PathBuf;

    /// An unused path on the data folder's file system.
    fn scratch(&self) -> Scratch;

    /// Every id that holds anything on the host.
    fn list(&self) -> Result<BTreeSet<String>>;

    /// The bytes that all sandboxes hold and the kernel cannot simply drop.
    fn memory_used(&self) -> u64;

    /// Has the kernel keep all sandboxes together within `bytes`, where the backend can.
    fn limit_memory(&self, _bytes: u64) -> Result<()> {
        Ok(())
    }

    /// Makes a stopped sandbox's disk at least this large. It must have no saved memory.
    async fn grow_disk(&self, _id: &str, _size_mib: u32) -> Result<()> {
        Ok(())
    }

    /// Ends whatever of a sandbox runs, and gives back all but its files.
    async fn clear(&self, id: &str) -> Result<()>;

    /// The same, and then removes its files.
    async fn destroy(&self, id: &str) -> Result<()>;

    /// Gives back what the gateway itself holds on the host, unless a sandbox lives on in it.
    fn close(&self);
}

/// Its futures must run to the end: a cancelled one can leave a sandbox half made.
#[async_trait]
pub trait Backend: Sandboxes {
    fn name(&self) -> &'static str;

    /// Whether a sandbox's memory can go to disk, and into snapshots.
    fn saves_memory(&self) -> bool;

    /// What memory that is saved here needs of the host that restores it.
    fn fingerprint(&self) -> Option<&str> {
        None
    }

    /// Whether an image can be a live view of the host's folders.
    fn shares_host_files(&self) -> bool;

    /// Whether [`Lifetime::OneCall`] is any cheaper. If not, it gives a lasting sandbox.
    fn has_one_call_sandboxes(&self) -> bool {
        false
    }

    /// Fails, with the reason, if templates cannot be built or imported.
    fn check_takes_images(&self) -> Result<()> {
        Ok(())
    }

    /// Fails, with the reason, if sandboxes cannot have workspaces.
    fn check_takes_workspaces(&self) -> Result<()> {
        Ok(())
    }

    /// Fails, with the reason, if a sandbox cannot have a size of its own.
    fn check_takes_sizes(&self) -> Result<()> {
        Ok(())
    }

    /// Whether [`Machine::resize`] can change a running sandbox's CPUs and memory.
    fn resizes_at_once(&self) -> bool {
        false
    }

    /// What the folder of a stopped sandbox, a snapshot or a copy of disks holds.
    fn saved_files(&self, dir: &Path) -> SavedFiles {
        SavedFiles::read(dir)
    }

    /// Makes what new sandboxes of `image` start from, unless that exists and still fits.
    async fn prepare(self: Arc<Self>, image: &Image) -> Result<Arc<dyn Prepared>>;

    /// Boots an image that has not been prepared, on an empty disk, and runs none of its commands. On failure
    /// nothing is left of it.
    async fn start_blank(&self, id: &str, image: &Image) -> Result<Arc<dyn Machine>>;

    /// Starts a sandbox from what its folder holds. On failure nothing runs, and the folder stays.
    async fn restore(&self, id: &str, image: &Image) -> Result<Started>;

    /// Takes over a sandbox that an earlier gateway left running.
    async fn adopt(&self, id: &str) -> Result<Option<Arc<dyn Machine>>>;

    /// Does its work in the background. This one may be cancelled.
    async fn tend(&self) {}

    /// Ends what its templates keep running. Their machines must have been destroyed.
    async fn shut_down(&self) {}
}

/// A template that is ready to make machines. It owns their snapshot, or their zygote.
#[async_trait]
pub trait Prepared: Send + Sync {
    /// On failure nothing is left of the sandbox.
    async fn spawn(&self, id: &str, how: Spawn) -> Result<Arc<dyn Machine>>;

    /// Why each sandbox must start its own Python, if that is so.
    fn zygote_obstacle(&self) -> Option<String> {
        None
    }
}
