//! Connecting to an agent.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use simmer_protocol::{FrameReader, FrameWriter, MAX_REPLY, VSOCK_PORT};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Transport {
    Unix,
    /// Through the Unix socket behind which Firecracker keeps a guest's vsock ports.
    Vsock,
}

pub type Reader = FrameReader<OwnedReadHalf>;
pub type Writer = FrameWriter<OwnedWriteHalf>;

pub struct Connection {
    pub reader: Reader,
    pub writer: Writer,
    pub era: u64,
}

impl Connection {
    pub async fn open(socket: &Path, transport: Transport, era: u64) -> io::Result<Self> {
        let mut stream = connect_unix(socket).await?;
        if transport == Transport::Vsock {
            stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
            // "OK <port>\n", after which nothing comes until we ask.
            let mut answer = [0; 32];
            let mut filled = 0;
            while !answer[..filled].ends_with(b"\n") {
                filled += match stream.read(&mut answer[filled..]).await? {
                    0 => return Err(io::ErrorKind::ConnectionRefused.into()),
                    length => length,
                };
            }
        }
        let (reader, writer) = stream.into_split();
        Ok(Self { reader: Reader::new(reader, MAX_REPLY), writer: Writer::new(writer), era })
    }
}

/// Connects through a descriptor, which follows no link that a VMM might plant and is not
/// subject to the 108-byte limit on socket paths.
pub async fn connect_unix(socket: &Path) -> io::Result<UnixStream> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = rustix::fs::open(socket, flags, Mode::empty())?;
    for _ in 0..1000 {
        match UnixStream::connect(format!("/proc/self/fd/{}", handle.as_raw_fd())).await {
            // The listener's backlog is full.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
            other => return other,
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
