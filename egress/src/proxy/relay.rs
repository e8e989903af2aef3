//! Moving bytes between two sockets.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use crate::traffic::{Count, Traffic};

const PIPE: usize = 1 << 20;

pub struct Counts {
    pub sent: Count,
    pub received: Count,
}

impl Counts {
    pub fn new(traffic: &Arc<Traffic>) -> Self {
        Self { sent: Count::new(traffic), received: Count::new(traffic) }
    }
}

/// Until both sides have finished, or one has failed.
pub async fn both_ways(
    guest: &mut TcpStream,
    server: &mut TcpStream,
    counts: &Counts,
) -> io::Result<()> {
    let ((from_guest, to_guest), (from_server, to_server)) = (guest.split(), server.split());
    let up = pump(from_guest, to_server, &counts.sent);
    let down = pump(from_server, to_guest, &counts.received);
    tokio::try_join!(up, down).map(drop)
}

async fn pump(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, count: &Count) -> io::Result<()> {
    // Most connections never move enough to repay a pipe.
    let mut buffer = vec![0; 16 << 10];
    loop {
        let length = tokio::select! {
            biased;
            length = from.read(&mut buffer) => length?,
            _ = to.as_ref().ready(Interest::ERROR) => return Err(io::ErrorKind::ConnectionReset.into()),
        };
        to.write_all(&buffer[..length]).await?;
        count.add(length).await;
        if length == buffer.len() {
            drop(buffer);
            break in_kernel(from.as_ref(), to.as_ref(), count).await?;
        } else if length == 0 {
            break;
        }
    }
    // If that side has gone for good, only a probe will tell.
    let _ = sockopt::set_tcp_keepidle(from.as_ref(), Duration::from_secs(60));
    let _ = sockopt::set_socket_keepalive(from.as_ref(), true);
    to.shutdown().await
}

async fn in_kernel(from: &TcpStream, to: &TcpStream, count: &Count) -> io::Result<()> {
    let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    let _ = fcntl_setpipe_size(&inlet, PIPE);
    let flags = SpliceFlags::NONBLOCK;
    loop {
        let fill = from
            .async_io(Interest::READABLE, || Ok(splice(from, None, &inlet, None, PIPE, flags)?));
        let mut left = tokio::select! {
            biased;
            length = fill => length?,
            _ = to.ready(Interest::ERROR) => return Err(io::ErrorKind::ConnectionReset.into()),
        };
        if left == 0 {
            return Ok(());
        }
        count.add(left).await;
        while left > 0 {
            let drain = || Ok(splice(&outlet, None, to, None, left, flags)?);
            left -= to.async_io(Interest::WRITABLE, drain).await?;
        }
        simmer_runtime::bulk_throttle::give_way().await;
    }
}
