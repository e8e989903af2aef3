//! The first process of a gVisor sandbox's namespaces on the host. It lives as long as the sentry.
//!
//! A checkpoint cannot hold a socket of the host's, so the agent listens on TCP. The supervisor
//! carries the gateway's connections there, which also ends them when the sandbox does.

use std::os::unix::net::UnixListener;
use std::time::Duration;
use std::{fs, io};

use anyhow::Result;
use simmer_protocol::OWN_ADDRESS;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpStream, UnixStream};
use tokio::signal::unix::{SignalKind, signal};

use super::{AGENT_PORT, SENTRY_PID};
use crate::host_cpu::Teller;

const BUFFER: usize = 64 << 10;

pub fn serve(listener: UnixListener, teller: Teller) -> Result<()> {
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = tokio::net::UnixListener::from_std(listener)?;
        let mut exits = signal(SignalKind::child())?;
        tokio::spawn(teller.serve());
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((gateway, _)) => drop(tokio::spawn(carry(gateway))),
                    // It is out of memory or descriptors, which passes when a call ends.
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                },
                _ = exits.recv() => if has_sentry_ended() {
                    return Ok(());
                },
            }
        }
    })
}

/// Also reaps every other child that has ended.
fn has_sentry_ended() -> bool {
    let sentry = fs::read_to_string(SENTRY_PID).ok().and_then(|pid| pid.trim().parse().ok());
    std::iter::from_fn(simmer_sys::process::reap).any(|child| Some(child.pid) == sentry)
}

async fn carry(mut gateway: UnixStream) -> io::Result<()> {
    let mut agent = TcpStream::connect((OWN_ADDRESS, AGENT_PORT)).await?;
    agent.set_nodelay(true)?;
    copy_bidirectional_with_sizes(&mut gateway, &mut agent, BUFFER, BUFFER).await.map(drop)
}
