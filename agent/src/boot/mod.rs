//! Everything that happens before the agent serves.

mod confine;
pub mod helper;
pub mod microvm;
mod mounts;
mod namespace;
mod rootless;
mod seccomp;
mod slot;
mod users;
mod view;
mod zygote;

pub use self::mounts::{DEVICES, LINKS};
use std::os::fd::OwnedFd;

use crate::exec::{Groups, Shortcuts};

/// What a booted agent serves with.
pub struct World {
    pub listener: Listener,
    pub groups: Groups,
    pub shortcuts: Option<Shortcuts>,
    /// Whether the kernel, and so the clock and the random pool, is the sandbox's own.
    pub own_kernel: bool,
}

/// Where the host's connections come from.
pub enum Listener {
    Accepting(OwnedFd),
    /// Each message on this socket carries one. The sandbox ends when the host closes it.
    Receiving(OwnedFd),
}
