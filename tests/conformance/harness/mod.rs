//! Starts real gateways and talks to them as a user would.

#[macro_use]
pub mod runner;

mod api;
mod census;
mod command;
pub mod disk;
mod gateway;
pub mod host;
mod namespace;
mod ordinary;
mod raw;
mod seed;
mod setting;
mod socket;
mod stream;

pub use api::{Api, Exec, Reply, Sandbox};
pub use census::Census;
pub use command::{run, simmer};
pub use gateway::{Builder, Gateway};
pub use namespace::{Namespace, Visit};
pub use ordinary::{ORDINARY_USER, simmer_as_owner_of};
pub use raw::Raw;
pub use seed::{Seed, busybox_root, lasting_folder, rootfs};
pub use setting::{
    Backend, Scratch, backend, emulated, eventually, has_linux, not_on, only_on, patience, rounds,
    skip, skip_part,
};
pub use socket::Socket;
pub use stream::Events;
