//! Egress, secrets and previews. Each test has a mock internet of its own, and no other route.

mod bad_input;
mod closed;
mod custody;
mod log;
mod operator;
mod packages;
mod previews;
mod rules;
mod secrets;
mod support;
pub mod world;
