//! Everything that happens before the agent serves.

mod confine;
pub mod helper;
pub mod microvm;
mod mounts;
mod namespace;
mod rootless;
mod seccomp;

use std::fs::File;
use std::os::fd::OwnedFd;

/// What a booted agent serves with.
pub struct World {
    pub listener: OwnedFd,
    /// `None` if the gateway has no root.
    pub cgroup: Option<OwnCgroup>,
    /// Whether the kernel, and so the clock and the random pool, is the sandbox's own.
    pub own_kernel: bool,
}

pub struct OwnCgroup {
    /// The cgroup v2 folder under which each exec gets a cgroup.
    pub folder: OwnedFd,
    /// Has an `oom_kill N` line.
    pub oom_counter: File,
}
