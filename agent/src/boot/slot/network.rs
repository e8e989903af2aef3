//! A slot's network namespace, which serves again for as long as nobody has used it.
//!
//! It costs more to make and destroy than all the other namespaces together, and under host-wide
//! locks. A sandbox cannot configure it, so all that one can leave there comes of a socket or a packet,
//! and shows in these counters.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use simmer_sys::process::unshare;

/// Packets, attempts to send one, and what outlives an IPv6 socket.
const COUNTERS: [&str; 4] = ["dev", "snmp", "snmp6", "ip6_flowlabel"];
/// How `sockstat` starts. The rest of it is about the whole host.
const NO_SOCKETS: &[u8] = b"sockets: used 0\n";

pub struct Network {
    namespace: File,
    sockets: File,
    /// Each file is kept with what it said when the namespace was new.
    counters: Vec<(File, Vec<u8>)>,
}

fn read<'a>(file: &File, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    file.read_at(buffer, 0).map(|length| &buffer[..length])
}

impl Network {
    /// Moves the caller into a new one.
    pub fn create() -> Result<Self> {
        unshare(UnshareFlags::NEWNET).context("cannot create a network namespace")?;
        simmer_sys::net::loopback_up()?;
        crate::boot::confine::allow_ping()?;
        let open = |name: &str| File::open(format!("/proc/self/net/{name}"));
        let mut counters = Vec::new();
        for name in COUNTERS {
            match open(name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {} // IPv6 is off.
                file => {
                    let file = file?;
                    let text = read(&file, &mut [0; 8192])?.to_vec();
                    counters.push((file, text));
                }
            }
        }
        Ok(Self {
            namespace: File::open("/proc/self/ns/net")?,
            sockets: open("sockstat")?,
            counters,
        })
    }

    pub fn is_unused(&self) -> bool {
        let mut buffer = [0; 8192];
        let mut is_as_new =
            |(file, new): &(File, Vec<u8>)| read(file, &mut buffer).is_ok_and(|now| now == new);
        // The sockets first, since one that is closed meanwhile may send a last packet.
        read(&self.sockets, &mut [0; NO_SOCKETS.len()]).is_ok_and(|text| text == NO_SOCKETS)
            && self.counters.iter().all(&mut is_as_new)
    }

    pub fn enter(&self) -> Result<()> {
        move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .context("cannot join the slot's network namespace")
    }
}
