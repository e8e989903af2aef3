//! What the host and the agent say to each other.
//!
//! A connection carries one operation at a time, as HTTP/1.1 does, and the host opens more
//! connections for concurrent work. The socket's own buffers then give back-pressure per
//! operation, with no windows to manage.
//!
//! Paused sandboxes keep the agent that they started with, so messages only ever gain
//! optional fields and new variants.

mod frame;
pub mod launch;
mod message;

pub use frame::{CHUNK, Frame, FrameReader, FrameWriter, MAX_REPLY, MAX_REQUEST};
pub use message::*;

/// The vsock port on which a microVM's agent listens.
pub const VSOCK_PORT: u32 = 52;

/// Where a workspace is mounted in a sandbox.
pub const WORKSPACE: &str = "/workspace";

/// The kernel's limit on one argument or environment entry, less its terminator.
pub const MAX_ARGUMENT: usize = 128 * 1024 - 1;
