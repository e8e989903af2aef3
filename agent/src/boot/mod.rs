//! Everything that happens before the agent serves.

mod confine;
pub mod gvisor;
pub mod helper;
pub mod microvm;
mod namespace;
mod rootless;
mod seccomp;
mod slot;
mod users;
mod view;
mod zygote;

use crate::guest::Kernel;
use crate::mounts;
use crate::server::{Listener, World};
