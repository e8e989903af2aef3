//! Sandboxes that outlive a call and the gateway, with their snapshots and workspaces.
//!
//! Start with `lifecycle`, which has the phases. Work that changes a sandbox runs in a task of its
//! own, so a client that hangs up cannot leave it half done.

mod activity;
mod assembly;
mod backlog;
mod backup;
mod clock;
mod contents;
mod creator;
pub mod cron;
mod directory;
mod disk_watch;
mod journal;
mod launcher;
mod lifecycle;
mod meter;
mod mounter;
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
mod resizer;
mod sandbox;
mod sandboxes;
mod schedule;
mod sealing;
mod services;
mod snapshot_index;
mod snapshots;
mod state;
mod supervisor;
mod tar;
#[cfg(test)]
mod tests;
mod timers;
mod transit;
mod upgrader;
mod upload_timers;
mod uploader;
mod usage;
mod version_cache;
mod webhooks;
mod workspace;
mod workspaces;

pub use crate::assembly::{Assembly, Inputs, assemble};
pub use crate::backup::Backups;
pub use crate::contents::Contents;
pub use crate::creator::Creator;
pub use crate::directory::{Directory, Found, Query};
pub use crate::disk_watch::DiskWatch;
pub use crate::mounter::{Mounter, Plan};
pub use crate::ownership::{Ownership, SoleOwner};
pub use crate::record::{
    Changes, EventKind, Expiry, ExpiryChange, Invocation, NewMount, Port, PortChange, Ports,
    Record, Schedule, Size, Snapshot, Stored, VIEWER_PORT, Version, WorkspaceRecord, check_secrets,
    tags,
};
pub use crate::recovery::{Recovery, migrate, purge};
pub use crate::registry::Registry;
pub use crate::request::{Created, NewSandbox, Origin};
pub use crate::resizer::Resizer;
pub use crate::sandbox::{Keep, Sandbox};
pub use crate::sandboxes::Sandboxes;
pub use crate::services::{ServiceView, Services};
pub use crate::snapshots::Snapshots;
pub use crate::state::{Holder, Status, View};
pub use crate::timers::IdleSettings;
pub use crate::upgrader::{Upgraded, Upgrader};
pub use crate::uploader::{UploadSettings, Uploader, upload_lanes};
pub use crate::usage::Sample;
pub use crate::webhooks::{Foreign, Receiver, Translate, Webhook, Webhooks, event_json};
pub use crate::workspace::WorkspaceView;
pub use crate::workspaces::{Branch, Workspaces};
