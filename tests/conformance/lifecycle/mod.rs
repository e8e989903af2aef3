//! Tenants, pauses, snapshots, workspaces, teams and restarts.

mod audit;
mod crash;
mod damage;
mod full_disk;
mod idle;
mod memory;
mod pause;
mod power_cut;
mod property;
mod restart;
mod sandboxes;
mod snapshots;
pub mod support;
mod teams;
mod tenants;
mod timers;
mod tokens;
mod workspaces;
