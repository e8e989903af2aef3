//! The few routing requests that the host and the agent make. A general library would double the
//! size of the agent, which every sandbox maps.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use libc::{AF_INET, AF_INET6, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
pub const LOOPBACK: u32 = 1;

const VETH_INFO_PEER: u16 = 1;

fn attributes(all: &[(u16, &[u8])]) -> Vec<u8> {
    let mut packed = Vec::new();
    for (kind, value) in all {
        packed.extend([(4 + value.len() as u16).to_ne_bytes(), kind.to_ne_bytes()].concat());
        packed.extend(*value);
        packed.resize(packed.len().next_multiple_of(4), 0);
    }
    packed
}

/// Speaks for the network namespace of the thread that opened it.
pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?))
    }

    /// Returns the start of the answer, past its header.
    fn ask(
        &self,
        kind: u16,
        flags: i32,
        body: &[u8],
        extras: &[(u16, &[u8])],
    ) -> io::Result<[u8; 8]> {
        let mut message = [&[0; HEADER], body, &attributes(extras)].concat();
        let length = message.len() as u32;
        message[..4].copy_from_slice(&length.to_ne_bytes());
        message[4..6].copy_from_slice(&kind.to_ne_bytes());
        message[6..8].copy_from_slice(&((flags | NLM_F_REQUEST) as u16).to_ne_bytes());
        rustix::net::send(&self.0, &message, SendFlags::empty())?;
        let mut answer = [0; HEADER + 8];
        rustix::net::recv(&self.0, &mut answer, RecvFlags::empty())?;
        let [_, _, _, _, low, high, .., a, b, c, d, e, f, g, h] = answer;
        let is_status = i32::from(u16::from_ne_bytes([low, high])) == libc::NLMSG_ERROR;
        match i32::from_ne_bytes([a, b, c, d]) {
            errno if is_status && errno != 0 => Err(io::Error::from_raw_os_error(-errno)),
            _ => Ok([a, b, c, d, e, f, g, h]),
        }
    }

    /// One that exists already is no error.
    fn add(&self, kind: u16, body: &[u8], extras: &[(u16, &[u8])]) -> io::Result<()> {
        match self.ask(kind, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL, body, extras) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => Ok(()),
        }
    }

    pub fn index(&self, interface: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, interface)?)
    }

    /// Makes a pair of interfaces, with `peer` in the network namespace `there`.
    pub fn add_veth(&self, name: &str, peer: &str, there: BorrowedFd) -> io::Result<()> {
        let (link, there) = ([0; 16], there.as_raw_fd().to_ne_bytes());
        let peer = [(libc::IFLA_IFNAME, peer.as_bytes()), (libc::IFLA_NET_NS_FD, &there)];
        let data = attributes(&[(VETH_INFO_PEER, &[&link, &attributes(&peer)[..]].concat())]);
        let info = attributes(&[(libc::IFLA_INFO_KIND, b"veth"), (libc::IFLA_INFO_DATA, &data)]);
        let extras = [(libc::IFLA_IFNAME, name.as_bytes()), (libc::IFLA_LINKINFO, &info)];
        self.add(libc::RTM_NEWLINK, &link, &extras)
    }

    pub fn set_up(&self, index: u32, hardware_address: Option<[u8; 6]>) -> io::Result<()> {
        let up = libc::IFF_UP as u32;
        let body = [0, index, up, up].map(u32::to_ne_bytes).concat();
        let address = hardware_address.as_ref().map(|address| (libc::IFLA_ADDRESS, &address[..]));
        self.ask(libc::RTM_NEWLINK, NLM_F_ACK, &body, address.as_slice()).map(drop)
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
        let body = [[AF_INET as u8, prefix, 0, 0], index.to_ne_bytes()].concat();
        self.add(libc::RTM_NEWADDR, &body, &[(libc::IFA_LOCAL, &address.octets())])
    }

    fn add_default_route(&self, scope: u8, kind: u8, extras: &[(u16, &[u8])]) -> io::Result<()> {
        let (table, origin) = (libc::RT_TABLE_MAIN, libc::RTPROT_BOOT);
        let body = [AF_INET as u8, 0, 0, 0, table, origin, scope, kind, 0, 0, 0, 0];
        self.add(libc::RTM_NEWROUTE, &body, extras)
    }

    pub fn route_through(&self, router: Ipv4Addr) -> io::Result<()> {
        let extras = [(libc::RTA_GATEWAY, &router.octets()[..])];
        self.add_default_route(libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST, &extras)
    }

    /// Makes every address that has no other route one of this namespace's own.
    pub fn route_to_self(&self, source: Ipv4Addr) -> io::Result<()> {
        let extras =
            [(libc::RTA_OIF, &LOOPBACK.to_ne_bytes()[..]), (libc::RTA_PREFSRC, &source.octets())];
        self.add_default_route(libc::RT_SCOPE_HOST, libc::RTN_LOCAL, &extras)
    }

    /// Whether a packet for `address` would be delivered here.
    pub fn is_local(&self, address: IpAddr) -> io::Result<bool> {
        let (family, octets) = match address {
            IpAddr::V4(address) => (AF_INET, address.octets().to_vec()),
            IpAddr::V6(address) => (AF_INET6, address.octets().to_vec()),
        };
        let mut body = [0; 12];
        (body[0], body[1]) = (family as u8, (octets.len() * 8) as u8);
        match self.ask(libc::RTM_GETROUTE, 0, &body, &[(libc::RTA_DST, &octets)]) {
            Ok([.., kind]) => Ok(kind != libc::RTN_UNICAST),
            Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => Ok(false),
            Err(error) if error.kind() == io::ErrorKind::HostUnreachable => Ok(false),
            Err(error) => Err(error),
        }
    }
}
