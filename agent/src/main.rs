//! PID 1 of every sandbox.
//!
//! [`boot`] builds the sandbox's world, in namespaces or in a microVM, and [`server`] then
//! answers the host. The agent has one thread, so a program that uses up the sandbox's PIDs
//! cannot stall it, and it can fork freely.

mod account;
mod boot;
mod connection;
mod dial;
mod disks;
mod drives;
mod entries;
mod exec;
mod failure;
mod files;
mod guest;
mod identity;
mod mounts;
mod server;
mod services;
mod small_files;
mod trust;
mod watch;

use std::process::ExitCode;

fn main() -> ExitCode {
    if rustix::process::getpid().is_init() {
        let Err(error) = boot::microvm::boot().and_then(server::serve);
        eprintln!("simmer-agent: {error:#}");
        return ExitCode::FAILURE;
    }
    boot::helper::run()
}
