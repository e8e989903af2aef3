//! The records that the store keeps. Their JSON is part of the data format.

mod changes;
mod expiry;
mod ports;
mod sandbox;
mod snapshot;
pub mod tags;
mod workspace;

pub use self::changes::Changes;
pub use self::expiry::{Expiry, ExpiryChange};
pub use self::ports::{Port, PortChange, Ports};
pub use self::sandbox::{Paused, Reason, Record, Stored, TemplateRef, check_secrets};
pub use self::snapshot::Snapshot;
pub use self::workspace::{IMAGE, Version, WorkspaceRecord, version_file};
