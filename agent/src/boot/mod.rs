//! Everything that happens before the agent serves.

mod confine;
pub mod helper;
pub mod microvm;
mod mounts;
mod namespace;
mod seccomp;

use std::fs::File;
use std::os::fd::OwnedFd;

/// What a booted agent serves with.
pub struct World {
    pub listener: OwnedFd,
    /// The cgroup v2 folder under which each exec gets a cgroup.
    pub cgroup: OwnedFd,
    /// Has an `oom_kill N` line.
    pub oom_counter: File,
    /// Whether the kernel, and so the clock and the random pool, is the sandbox's own.
    pub own_kernel: bool,
}
