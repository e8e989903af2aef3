//! What differs where the kernel is the sandbox's own.

use std::net::SocketAddrV4;
use std::os::fd::BorrowedFd;
use std::{fs, io};

use simmer_protocol::RESOLVER;

/// Once a microVM's agent has booted, this shows the cgroup of every process but itself.
pub const CGROUPS: &str = "/sys/fs/cgroup";
/// In gVisor, the host shares this folder and what it mounts there.
pub const SHARED: &str = "/dev/.simmer";

/// The agent's first argument in gVisor.
pub const GVISOR: &str = "gvisor";

pub fn is_gvisor() -> bool {
    std::env::args_os().nth(1).is_some_and(|mode| mode == GVISOR)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    Shared,
    /// It takes its clock and its randomness from the host.
    Gvisor,
    MicroVm,
}

impl Kernel {
    /// Readies a new connection, unless it comes from a program in the sandbox.
    pub fn admits(self, socket: BorrowedFd) -> bool {
        match self {
            Self::Shared => true,
            Self::Gvisor => {
                let _ = rustix::net::sockopt::set_tcp_nodelay(socket, true);
                let peer = rustix::net::getpeername(socket).ok().flatten();
                peer.and_then(|it| SocketAddrV4::try_from(it).ok())
                    .is_some_and(|it| *it.ip() == RESOLVER)
            }
            Self::MicroVm => simmer_sys::net::vsock_peer_is_host(socket),
        }
    }
}

pub fn hold_programs(held: bool) -> io::Result<()> {
    fs::write(format!("{CGROUPS}/cgroup.freeze"), if held { "1" } else { "0" })
}
