//! Starts real gateways and talks to them as a user would.

mod api;
mod gateway;
pub mod host;
mod seed;
mod setting;
mod socket;
mod stream;

pub use api::{Api, Exec, Reply, Sandbox};
pub use gateway::{Gateway, Ran, run, simmer};
pub use setting::{Backend, Scratch, backend, emulated, eventually, only_on, patience, skip};
pub use socket::Socket;
pub use stream::Events;
