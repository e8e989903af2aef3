//! Connecting to an agent.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use simmer_protocol::{FrameReader, FrameWriter, MAX_REPLY, VSOCK_PORT};
use simmer_sys::passing;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

/// Where an agent takes connections.
pub enum Endpoint {
    Unix(PathBuf),
    /// The Unix socket behind which Firecracker keeps a guest's vsock ports.
    Vsock(PathBuf),
    /// A socket over which it is handed each one. That needs no file, and leaves none.
    Passing(AsyncFd<File>),
}

pub type Reader = FrameReader<OwnedReadHalf>;
pub type Writer = FrameWriter<OwnedWriteHalf>;

pub struct Connection {
    pub reader: Reader,
    pub writer: Writer,
    pub generation: u64,
}

impl Connection {
    pub async fn open(endpoint: &Endpoint, generation: u64) -> io::Result<Self> {
        let mut stream = match endpoint {
            Endpoint::Unix(socket) | Endpoint::Vsock(socket) => connect_unix(socket).await?,
            Endpoint::Passing(socket) => {
                let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
                ours.set_nonblocking(true).and(theirs.set_nonblocking(true))?;
                let send = |socket: &File| passing::send(socket, b"!", &[theirs.as_fd()]);
                socket.async_io(Interest::WRITABLE, send).await?;
                UnixStream::from_std(ours)?
            }
        };
        if let Endpoint::Vsock(_) = endpoint {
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
        Ok(Self { reader: Reader::new(reader, MAX_REPLY), writer: Writer::new(writer), generation })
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
