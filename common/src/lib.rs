//! What templates, pools, sandboxes and the cluster all use: errors, tasks, locks and deadlines.

mod deadlines;
mod error;
mod locks;
mod tasks;

pub use crate::deadlines::Deadlines;
pub use crate::error::{Error, Invalid, Result, Subject, Unreachable};
pub use crate::locks::KeyedLocks;
pub use crate::tasks::Tasks;

pub const DEFAULT_TEAM: &str = "default";

/// Microseconds are fine enough to order what is made in one millisecond.
pub fn unix_us() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

pub fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}
