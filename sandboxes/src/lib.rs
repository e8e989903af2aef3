//! Sandboxes that outlive a call and the gateway, with their snapshots and workspaces.
//!
//! Start with `lifecycle`, which has the phases. Work that changes a sandbox runs in a task of its
//! own, so a client that hangs up cannot leave it half done.

mod activity;
mod assembly;
mod backlog;
mod clock;
mod creator;
mod directory;
mod disk_watch;
mod launcher;
mod lifecycle;
mod objects;
pub mod orphans;
mod ownership;
mod pressure;
mod quotas;
mod record;
mod records;
mod recovery;
mod registry;
mod request;
mod sandbox;
mod sandboxes;
mod schedule;
mod sealing;
mod snapshot_index;
mod snapshots;
mod state;
mod tar;
#[cfg(test)]
mod tests;
mod timers;
mod transit;
mod upload_timers;
mod uploader;
mod usage;
mod workspace;
mod workspaces;

pub use crate::assembly::{Assembly, Inputs, assemble};
pub use crate::creator::Creator;
pub use crate::directory::{Directory, Found, Query};
pub use crate::disk_watch::DiskWatch;
pub use crate::ownership::{Ownership, SoleOwner};
pub use crate::record::{
    Changes, Expiry, ExpiryChange, Port, PortChange, Ports, Record, Snapshot, Stored, Version,
    WorkspaceRecord, check_secrets, tags,
};
pub use crate::recovery::{Recovery, migrate, purge};
pub use crate::registry::Registry;
pub use crate::request::{Created, NewSandbox, Origin};
pub use crate::sandbox::Sandbox;
pub use crate::sandboxes::Sandboxes;
pub use crate::snapshots::Snapshots;
pub use crate::state::{Holder, Status, View};
pub use crate::timers::IdleSettings;
pub use crate::uploader::{UploadSettings, Uploader, upload_lanes};
pub use crate::usage::Sample;
pub use crate::workspace::WorkspaceView;
pub use crate::workspaces::{Branch, Workspaces};
