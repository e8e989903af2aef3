//! Sandboxes as processes and files: one [`Backend`] contract, kept by `namespace`, `gvisor`
//! and `firecracker`.
//!
//! A backend [prepares](Backend::prepare) a template into something that makes [`Machine`]s. A
//! sandbox that may last is also a folder, `sandboxes/<id>`, which holds all that it needs to start
//! again.

pub mod agent;
mod backend;
pub mod bulk_throttle;
mod bulk_writes;
mod cgroup;
pub mod compression;
pub mod disk;
#[cfg(feature = "fake")]
pub mod fake;
pub mod firecracker;
mod folder;
mod group;
pub mod gvisor;
mod hardware;
mod helper;
mod host;
mod ids;
mod loop_disk;
mod machine;
mod machine_file;
mod mounted;
mod namespace;
mod network;
pub mod overlay;
mod privilege;
mod process;
pub mod repair;
mod restore;
pub mod rootless;
pub mod saved;
mod scratch;
mod shared_images;
mod space;
pub mod spans;
mod spare_core;
mod template_snapshot;
pub mod ticks;
pub mod watchdog;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
pub use simmer_protocol::launch::Layer;

pub use crate::agent::Agent;
pub use crate::backend::{
    Backend, Image, Lifetime, Prepared, Resources, Sandboxes, Spawn, Started, Volume,
};
pub use crate::bulk_throttle::cores;
pub use crate::cgroup::check_cgroups;
use crate::host::Host;
pub use crate::machine::{CannotSave, Control, Machine};
pub use crate::network::EgressSockets;
use crate::process::Process;
pub use crate::scratch::Scratch;
pub use crate::spans::Phases;

/// A backend, with the programs that it needs.
pub enum Choice {
    Namespace,
    Gvisor(gvisor::Tools),
    Firecracker(firecracker::Tools),
}

/// `data_dir` is absolute, and locked by the caller. `agent` is the agent's binary.
pub fn open(
    data_dir: &Path,
    cgroup_parent: Option<&Path>,
    agent: &'static [u8],
    choice: Choice,
) -> Result<Arc<dyn Backend>> {
    let host = Host::open(data_dir, cgroup_parent, agent)?;
    Ok(match choice {
        Choice::Firecracker(tools) => Arc::new(firecracker::Firecracker::new(host, tools)),
        Choice::Gvisor(tools) => Arc::new(gvisor::Gvisor::new(host, tools)),
        Choice::Namespace if rootless::is_entered() => {
            Arc::new(namespace::rootless::Rootless(host))
        }
        Choice::Namespace => Arc::new(namespace::Namespace::new(host)),
    })
}

/// Runs file system work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    // This is boxed, so that tokio's task is compiled once for each kind of result and not for each
    // caller.
    let work: Box<dyn FnOnce() -> Result<T> + Send> = Box::new(work);
    tokio::task::spawn_blocking(work).await?
}
