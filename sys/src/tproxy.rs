//! Steering connections with an nftables rule. It is slower to set up than [`crate::bpf`], but
//! the owner of a user namespace may do it.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use libc::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const NAME: &[u8] = b"simmer\0";
const HEADER: usize = 16;
/// The table goes when the socket that made it is closed.
const TABLE_HAS_OWNER: i32 = 2;
const DESTINATION_OFFSET: i32 = 16;

/// A rule in the network namespace of the thread that opened this, for as long as this is held.
pub struct Tproxy(OwnedFd);

impl Tproxy {
    /// It does nothing until it has a listener.
    pub fn open() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(netlink::NETFILTER))?))
    }

    /// From here on, the transparent socket at `listener` gets every IPv4 connection but those
    /// for loopback and for `spared`.
    pub fn steer_to(&self, listener: SocketAddrV4, spared: Ipv4Addr) -> io::Result<()> {
        let hook = [number(1, libc::NF_INET_PRE_ROUTING), number(2, libc::NF_IP_PRI_MANGLE)];
        let changes = [
            (libc::NFT_MSG_NEWTABLE, vec![field(1, NAME), number(2, TABLE_HAS_OWNER)]),
            (
                libc::NFT_MSG_NEWCHAIN,
                vec![field(1, NAME), field(3, NAME), nested(4, &hook), field(7, b"filter\0")],
            ),
            (
                libc::NFT_MSG_NEWRULE,
                vec![field(1, NAME), field(2, NAME), nested(4, &rule(listener, spared))],
            ),
        ];
        let mut batch = message(libc::NFNL_MSG_BATCH_BEGIN, 0, &[]);
        for (kind, fields) in &changes {
            let kind = libc::NFNL_SUBSYS_NFTABLES << 8 | kind;
            batch.extend(message(kind, NLM_F_CREATE | NLM_F_ACK, fields));
        }
        batch.extend(message(libc::NFNL_MSG_BATCH_END, 0, &[]));
        net::send(&self.0, &batch, SendFlags::empty())?;
        changes.iter().try_for_each(|_| self.acknowledgement())
    }

    /// The kernel has answered by the time that `send` returns.
    fn acknowledgement(&self) -> io::Result<()> {
        let mut answer = [0; HEADER + 4];
        net::recv(&self.0, &mut answer, RecvFlags::DONTWAIT)?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(-errno)),
        }
    }
}

/// `meta l4proto tcp ip daddr != 127.0.0.0/8 ip daddr != SPARED tproxy to LISTENER`. Fields are
/// numbered as in `linux/netfilter/nf_tables.h`, and 1 and 2 also name registers.
fn rule(listener: SocketAddrV4, spared: Ipv4Addr) -> Vec<Vec<u8>> {
    let step = |name: &[u8], fields: &[Vec<u8>]| nested(1, &[field(1, name), nested(2, fields)]);
    let data = |kind, value: &[u8]| nested(kind, &[field(1, value)]);
    let test = |how, value: &[u8]| step(b"cmp\0", &[number(1, 1), number(2, how), data(3, value)]);
    let set = |register, value: &[u8]| step(b"immediate\0", &[number(1, register), data(2, value)]);
    let destination = |bytes| {
        let base = number(2, libc::NFT_PAYLOAD_NETWORK_HEADER);
        step(b"payload\0", &[number(1, 1), base, number(3, DESTINATION_OFFSET), number(4, bytes)])
    };
    vec![
        step(b"meta\0", &[number(1, 1), number(2, libc::NFT_META_L4PROTO)]),
        test(libc::NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]),
        destination(1),
        test(libc::NFT_CMP_NEQ, &[127]),
        destination(4),
        test(libc::NFT_CMP_NEQ, &spared.octets()),
        set(1, &listener.ip().octets()),
        set(2, &listener.port().to_be_bytes()),
        step(b"tproxy\0", &[number(1, libc::NFPROTO_IPV4), number(2, 1), number(3, 2)]),
    ]
}

fn message(kind: i32, flags: i32, fields: &[Vec<u8>]) -> Vec<u8> {
    let subject = [libc::NFPROTO_IPV4 as u8, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
    let body = [&subject[..], &fields.concat()].concat();
    let length = ((HEADER + body.len()) as u32).to_ne_bytes();
    let [kind, flags] = [kind, flags | NLM_F_REQUEST].map(|value| (value as u16).to_ne_bytes());
    [&length[..], &kind, &flags, &[0; 8], &body].concat()
}

fn field(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (4 + value.len() as u16).to_ne_bytes();
    let mut field = [&length[..], &kind.to_ne_bytes(), value].concat();
    field.resize(field.len().next_multiple_of(4), 0);
    field
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    field(kind, &value.to_be_bytes())
}

fn nested(kind: u16, fields: &[Vec<u8>]) -> Vec<u8> {
    field(kind | libc::NLA_F_NESTED as u16, &fields.concat())
}
