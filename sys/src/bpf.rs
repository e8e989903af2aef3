//! Steering a network namespace's TCP connections to one listener, and dropping its pings.
//!
//! Netfilter can do the same, but its tables and connection tracking take milliseconds to set up
//! and to tear down for each namespace.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::check;

const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const PROGRAM_LOAD: i32 = 5;
const PROGRAM_ATTACH: i32 = 8;
const LINK_CREATE: i32 = 28;
const SOCKET_MAP: u64 = 15;
const LOOKUP_PROGRAM: u64 = 30;
const LOOKUP_HOOK: u64 = 36;
const PACKET_PROGRAM: u64 = 8;
const EGRESS_HOOK: u64 = 1;

/// Two adjacent 32-bit fields.
fn pair(first: u64, second: u64) -> u64 {
    first | second << 32
}

/// # Safety
/// Every pointer among the command's `fields` must be valid for what the kernel reads there.
unsafe fn bpf(command: i32, fields: &[u64]) -> io::Result<i64> {
    // SAFETY: the commands used here only read `fields`, and the caller vouches for its pointers.
    check(unsafe { libc::syscall(libc::SYS_bpf, command, fields.as_ptr(), size_of_val(fields)) })
}

/// # Safety
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn create(command: i32, fields: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: see above.
    unsafe { bpf(command, fields).map(|fd| OwnedFd::from_raw_fd(fd as i32)) }
}

fn instruction(code: u8, target: u8, source: u8, offset: i16, value: i32) -> u64 {
    let head = u64::from(code) | u64::from(target | source << 4) << 8;
    pair(head | u64::from(offset as u16) << 16, u64::from(value as u32))
}

fn load(kind: u64, hook: u64, code: &[u64]) -> io::Result<OwnedFd> {
    let mut fields = [0; 9];
    fields[0] = pair(kind, code.len() as u64);
    fields[1] = code.as_ptr() as u64;
    fields[2] = c"Apache-2.0".as_ptr() as u64;
    fields[8] = pair(0, hook);
    // SAFETY: the code has the stated length, the licence is terminated, and there is no log.
    unsafe { create(PROGRAM_LOAD, &fields) }
}

/// Keeps the processes below `cgroup` from sending ICMP to any IPv4 address but loopback's.
///
/// The program lasts as long as the cgroup, and replaces one that an earlier call attached.
pub fn confine_ping(cgroup: BorrowedFd) -> io::Result<()> {
    // Offsets into `struct __sk_buff`, and into an IPv4 header.
    let (ethertype, start, end) = (16, 76, 80);
    let (protocol, destination) = (9, 16);
    let read_byte = |field| instruction(0x71, 4, 2, field, 0);
    // Each jump skips to the last instruction.
    let code = [
        instruction(0xb7, 0, 0, 0, 1),
        instruction(0x61, 2, 1, ethertype, 0),
        instruction(0x55, 2, 0, 10, (libc::ETH_P_IP as u16).to_be().into()),
        instruction(0x61, 2, 1, start, 0),
        instruction(0x61, 3, 1, end, 0),
        instruction(0xbf, 4, 2, 0, 0),
        instruction(0x07, 4, 0, 0, 20),
        instruction(0x2d, 4, 3, 5, 0), // The header is cut short.
        read_byte(protocol),
        instruction(0x55, 4, 0, 3, libc::IPPROTO_ICMP),
        read_byte(destination),
        instruction(0x15, 4, 0, 1, 127),
        instruction(0xb7, 0, 0, 0, 0),
        instruction(0x95, 0, 0, 0, 0),
    ];
    let loaded = load(PACKET_PROGRAM, EGRESS_HOOK, &code)?;
    let fields = [pair(cgroup.as_raw_fd() as u64, loaded.as_raw_fd() as u64), EGRESS_HOOK];
    // SAFETY: no pointers.
    unsafe { bpf(PROGRAM_ATTACH, &fields) }.map(drop)
}

fn program(map: i32, spared: Ipv4Addr) -> Vec<u64> {
    // Offsets into `struct bpf_sk_lookup`, and the numbers of the kernel's helpers.
    let (family, protocol, destination) = (8, 12, 40);
    let (map_lookup, release, assign) = (1, 86, 124);
    let copy = |target, source| instruction(0xbf, target, source, 0, 0);
    let set = |target, value| instruction(0xb7, target, 0, 0, value);
    let read = |field| instruction(0x61, 2, 6, field, 0);
    let call = |helper| instruction(0x85, 0, 0, 0, helper);
    // Each jump skips to the last two instructions.
    let pass_if = |value, skip| instruction(0x16, 2, 0, skip, value);
    let pass_unless = |value, skip| instruction(0x56, 2, 0, skip, value);
    vec![
        copy(6, 1),
        read(family),
        pass_unless(libc::AF_INET, 20),
        read(protocol),
        pass_unless(libc::IPPROTO_TCP, 18),
        read(destination),
        pass_if(i32::from_ne_bytes(spared.octets()), 16),
        instruction(0x57, 2, 0, 0, 0xff), // Keep the first octet.
        pass_if(127, 14),
        instruction(0x62, 10, 0, -4, 0), // The key, 0, on the stack.
        instruction(0x18, 1, 1, 0, map),
        0,
        copy(2, 10),
        instruction(0x07, 2, 0, 0, -4),
        call(map_lookup),
        instruction(0x15, 0, 0, 7, 0), // There is no listener.
        copy(7, 0),
        copy(1, 6),
        copy(2, 0),
        set(3, 0),
        call(assign),
        copy(1, 7),
        call(release),
        set(0, 1),
        instruction(0x95, 0, 0, 0, 0),
    ]
}

/// A program on a network namespace, for as long as this is held.
pub struct Steering {
    map: OwnedFd,
    _link: OwnedFd,
}

impl Steering {
    /// It does nothing until it has a listener, and never takes what is for loopback or `spared`.
    pub fn attach(namespace: BorrowedFd, spared: Ipv4Addr) -> io::Result<Self> {
        // SAFETY: no pointers: four-byte keys, eight-byte values, one entry.
        let map = unsafe { create(MAP_CREATE, &[pair(SOCKET_MAP, 4), pair(8, 1)]) }?;
        let loaded = load(LOOKUP_PROGRAM, LOOKUP_HOOK, &program(map.as_raw_fd(), spared))?;
        let link = [pair(loaded.as_raw_fd() as u64, namespace.as_raw_fd() as u64), LOOKUP_HOOK];
        // SAFETY: no pointers.
        Ok(Self { map, _link: unsafe { create(LINK_CREATE, &link) }? })
    }

    /// From here on, `listener` gets every IPv4 connection.
    pub fn steer_to(&self, listener: BorrowedFd) -> io::Result<()> {
        let (key, value) = (0u32, listener.as_raw_fd() as u64);
        let entry = [self.map.as_raw_fd() as u64, &raw const key as u64, &raw const value as u64];
        // SAFETY: the key and the value have the map's sizes, and outlive the call.
        unsafe { bpf(MAP_UPDATE, &entry) }.map(drop)
    }
}
