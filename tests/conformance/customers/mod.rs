//! What a sandbox needs to be kept for months.

mod backup;
mod events;
mod mounts;
mod resize;
mod schedules;
mod services;
pub mod support;
mod upgrade;
mod usage;
