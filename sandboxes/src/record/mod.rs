//! The records that the store keeps. Their JSON is part of the data format.

mod changes;
mod event;
mod expiry;
mod mounts;
mod ports;
mod sandbox;
mod schedule;
mod service;
mod size;
mod snapshot;
pub mod tags;
mod workspace;

pub use self::changes::Changes;
pub use self::event::EventKind;
pub use self::expiry::{Expiry, ExpiryChange};
pub use self::mounts::{Mounts, NewMount, VersionMount};
pub use self::ports::{Port, PortChange, Ports, VIEWER_PORT};
pub use self::sandbox::{Paused, Reason, Record, Stored, TemplateRef, Upgrade, check_secrets};
pub use self::schedule::Schedule;
pub use self::service::{Invocation, Service, Services};
pub use self::size::Size;
pub use self::snapshot::Snapshot;
pub use self::workspace::{IMAGE, Version, WorkspaceRecord, version_file};
