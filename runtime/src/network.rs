//! Receiving a sandbox's traffic on sockets that the gateway holds.
//!
//! The sandbox's network namespace, or that of its VMM or supervisor, has no link to the host. In it every address is
//! local, and TCP to any of them is steered to one listener. When the gateway goes, so do the
//! sockets, and connections are refused.

use std::fs::{self, File};
use std::net::{SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use simmer_protocol::launch::TAP;
use simmer_protocol::{OWN_ADDRESS, RESOLVER};
use simmer_sys::bpf;
use simmer_sys::netlink::{LOOPBACK, Netlink};
use simmer_sys::tproxy::Tproxy;

use crate::rootless;

/// The same for every tap, since a restored guest remembers it.
const TAP_HARDWARE_ADDRESS: [u8; 6] = [6, 0, 169, 254, 0, 22];
const NO_TPROXY: &str = "without root, the network needs the kernel's nft_tproxy module";

/// This is the slow part of [`EgressSockets`]. Nothing reaches its sockets yet.
pub(crate) struct UnboundSockets {
    steering: Steering,
    connections: OwnedFd,
    dns: OwnedFd,
}

/// Both sockets are non-blocking. An accepted connection's local address is its destination.
pub struct EgressSockets {
    pub connections: TcpListener,
    /// This is `None` if a program in the sandbox has taken the port.
    pub dns: Option<UdpSocket>,
    /// Connections land for as long as this is held.
    pub steering: Steering,
}

/// What sends a namespace's connections to our listener.
pub enum Steering {
    Bpf(bpf::Steering),
    /// Loading BPF takes root.
    Tproxy(Tproxy),
}

impl Steering {
    /// Attaches the program to the calling thread's network namespace.
    fn attach() -> Result<Self> {
        if rootless::is_entered() {
            return Ok(Self::Tproxy(Tproxy::open().context(NO_TPROXY)?));
        }
        let attached =
            bpf::Steering::attach(File::open("/proc/thread-self/ns/net")?.as_fd(), OWN_ADDRESS);
        Ok(Self::Bpf(attached.context("cannot load the BPF program that steers connections")?))
    }

    fn steer_to(&self, listener: &OwnedFd) -> Result<()> {
        match self {
            Self::Bpf(program) => Ok(program.steer_to(listener.as_fd())?),
            Self::Tproxy(rule) => {
                let address = net::getsockname(listener)?.try_into()?;
                rule.steer_to(address, OWN_ADDRESS).context(NO_TPROXY)
            }
        }
    }
}

impl UnboundSockets {
    /// The calling thread must be in the sandbox's network namespace.
    pub fn open() -> Result<Self> {
        open_sockets()
    }

    pub fn bind(self) -> Result<EgressSockets> {
        let Self { steering, connections, dns } = self;
        steering.steer_to(&connections).context("cannot steer its connections")?;
        let dns = net::bind(&dns, &SocketAddrV4::new(RESOLVER, 53)).ok().map(|()| dns.into());
        Ok(EgressSockets { connections: connections.into(), dns, steering })
    }
}

pub fn add_tap(owner: u32) -> Result<()> {
    simmer_sys::net::create_tap(TAP, owner).context("cannot create a tap")?;
    set_up_tap()
}

/// Makes this namespace the router of the guest that is behind its tap.
pub fn set_up_tap() -> Result<()> {
    // The kernel would answer a ping to any address, as if that had been reached.
    fs::write("/proc/sys/net/ipv4/icmp_echo_ignore_all", "1")?;
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{TAP}/disable_ipv6"), "1");
    let netlink = Netlink::open()?;
    let tap = netlink.index(TAP)?;
    netlink.set_up(LOOPBACK, None)?;
    netlink.set_up(tap, Some(TAP_HARDWARE_ADDRESS))?;
    netlink.add_address(tap, RESOLVER, 30)?;
    Ok(netlink.route_to_self(RESOLVER)?)
}

fn open_sockets() -> Result<UnboundSockets> {
    let netlink = Netlink::open()?;
    // With no tap, the sandbox's own programs are in this namespace.
    if netlink.index(TAP).is_err() {
        netlink.add_address(LOOPBACK, OWN_ADDRESS, 32)?;
        netlink.route_to_self(OWN_ADDRESS)?;
    }
    let open = |kind| {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::INET, kind, flags, None)?;
        // Our use of a port must not keep a program in the sandbox from listening on it.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        simmer_sys::net::set_transparent(socket.as_fd())?;
        anyhow::Ok(socket)
    };
    let (connections, dns) = (open(SocketType::STREAM)?, open(SocketType::DGRAM)?);
    sockopt::set_tcp_nodelay(&connections, true)?;
    net::bind(&connections, &SocketAddrV4::new(RESOLVER, 0))?;
    net::listen(&connections, 1024)?;
    Ok(UnboundSockets { steering: Steering::attach()?, connections, dns })
}
