//! The host's count of a sandbox's CPU time, which the supervisor tells the agent.
//!
//! gVisor charges a tick to whatever could run, whether or not the host gave it a core. Only the
//! host knows how much of that time was real.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use simmer_protocol::RESOLVER;

use crate::small_files::counter;

/// No standard gives this port a use.
const PORT: u16 = 4;
/// The supervisor shares the sandbox's CPU quota, so it may have to wait for the next period.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Reading {
    /// A restored sandbox has a new cgroup, whose count starts again.
    cgroup: u64,
    cpu_us: u64,
}

impl Reading {
    pub fn take() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect((RESOLVER, PORT))?;
        socket.send(b"?")?;
        let mut words = [[0; 8]; 2];
        socket.recv(words.as_flattened_mut())?;
        let [cgroup, cpu_us] = words.map(u64::from_le_bytes);
        Ok(Self { cgroup, cpu_us })
    }

    pub fn since(self, earlier: Self) -> Option<u64> {
        self.cpu_us.checked_sub(earlier.cpu_us).filter(|_| self.cgroup == earlier.cgroup)
    }
}

pub struct Teller {
    socket: UdpSocket,
    cpu_stat: File,
}

impl Teller {
    pub fn bind(cpu_stat: File) -> io::Result<Self> {
        Ok(Self { socket: UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT))?, cpu_stat })
    }

    pub async fn serve(self) -> io::Result<()> {
        self.socket.set_nonblocking(true)?;
        let socket = tokio::net::UdpSocket::from_std(self.socket)?;
        let cgroup = rustix::fs::fstat(&self.cpu_stat)?.st_ino;
        loop {
            let (_, asker) = socket.recv_from(&mut [0]).await?;
            let words = [cgroup, counter(&self.cpu_stat, "usage_usec ")?].map(u64::to_le_bytes);
            // The asker may have been saved meanwhile.
            let _ = socket.send_to(words.as_flattened(), asker).await;
        }
    }
}
