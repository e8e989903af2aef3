//! Starts real gateways and talks to them as a user would.

mod api;
mod census;
mod gateway;
pub mod host;
mod raw;
mod seed;
mod setting;
mod socket;
mod stream;

pub use api::{Api, Exec, Reply, Sandbox};
pub use census::Census;
pub use gateway::{Builder, Gateway, run, simmer};
pub use raw::Raw;
pub use seed::rootfs;
pub use setting::{
    Backend, Scratch, backend, emulated, eventually, only_on, patience, rounds, skip,
};
pub use socket::Socket;
pub use stream::Events;
