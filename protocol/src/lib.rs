//! What the host and the agent say to each other.
//!
//! A connection carries one operation at a time, as HTTP/1.1 does, and the host opens more
//! connections for concurrent work. The socket's own buffers then give back-pressure per
//! operation, with no windows to manage.
//!
//! Paused sandboxes keep the agent that they started with, so messages only ever gain
//! optional fields and new variants.

pub mod contents;
pub mod desktop;
mod frame;
pub mod launch;
mod limits;
mod message;
pub mod names;
pub mod services;
pub mod supervision;

use std::net::Ipv4Addr;

pub use frame::{CHUNK, Frame, FrameReader, FrameWriter, MAX_REPLY, MAX_REQUEST};
pub use limits::{Cost, Limit, Limits, starved_after};
pub use message::*;

/// The vsock port on which a microVM's agent listens.
pub const VSOCK_PORT: u32 = 52;

/// Every sandbox has the same address, and finds the gateway's DNS at the same one.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 21);
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 22);
/// This is the same for every sandbox with its own kernel, since saved memory remembers it.
pub const OWN_HARDWARE_ADDRESS: [u8; 6] = [6, 0, 169, 254, 0, 21];

/// What every `/etc/hosts` has.
pub const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

/// This is the `PATH` for a template that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// An upload that must reach the disk is sent on its way in pieces of this size, so that the flush
/// at its end has little left to do.
pub const WRITEBACK_STEP: u64 = 4 << 20;

/// How one of the agent's own programs ends when the sandbox's disk has no room for its work.
pub const EXIT_DISK_FULL: i32 = 28;

/// Where a workspace is mounted in a sandbox, unless its owner says otherwise.
pub const WORKSPACE: &str = "/workspace";
/// A microVM cannot gain drives, so every sandbox has this many slots for read-only volumes.
pub const SLOTS: usize = 4;

/// This machine's clock, as messages and records give it.
pub fn unix_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// A sandbox's `path` as seen from `folder`, with no `.`, `..` or final slash.
pub fn absolute(folder: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in if path.starts_with('/') { "" } else { folder }.split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}
