//! PID 1 of every sandbox.
//!
//! [`boot`] builds the sandbox's world, in namespaces, gVisor or a microVM, and [`server`] then
//! answers the host. The agent has one thread, so a program that uses up the sandbox's PIDs
//! cannot stall it, and it can fork freely.

mod account;
mod boot;
mod connection;
mod desktop;
mod dial;
mod disks;
mod drives;
mod entries;
mod exec;
mod failure;
mod files;
mod guest;
mod host_cpu;
mod identity;
mod mounts;
mod oom_killer;
mod process_limit;
mod server;
mod services;
mod small_files;
mod trust;
mod volumes;
mod watch;

use std::process::ExitCode;

use crate::boot::gvisor;

fn main() -> ExitCode {
    if rustix::process::getpid().is_init() {
        let world = if guest::is_gvisor() { gvisor::guest::boot() } else { boot::microvm::boot() };
        let Err(error) = world.and_then(server::serve);
        eprintln!("simmer-agent: {error:#}");
        return ExitCode::FAILURE;
    }
    boot::helper::run()
}
