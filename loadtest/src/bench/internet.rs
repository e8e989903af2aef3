//! A network namespace to run in, and a second beside it that stands in for the internet.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::thread;

use anyhow::{Context, anyhow};
use rustix::thread::{UnshareFlags, gettid};

use super::folder::succeed;

const HOST: &str = "93.184.216.100";
pub const RESOLVER: &str = "93.184.216.53";
const CHUNK: usize = 1 << 20;

/// A server that answers whatever it is first sent with an HTTP reply.
#[derive(Clone, Copy)]
pub struct Site {
    pub name: &'static str,
    pub address: Ipv4Addr,
    pub body_bytes: usize,
}

pub const SMALL: Site =
    Site { name: "small.test", address: Ipv4Addr::new(93, 184, 216, 1), body_bytes: 0 };
pub const LARGE: Site =
    Site { name: "large.test", address: Ipv4Addr::new(93, 184, 216, 2), body_bytes: 512 << 20 };

/// Runs `work`, and all that it starts, where only those two sites can be reached.
pub fn beside<T: Send>(work: impl AsyncFnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    in_new_namespace(|| {
        let host = gettid().as_raw_nonzero();
        in_new_namespace(|| {
            ip(&format!("link add far type veth peer name near netns {host}"))?;
            ip(&format!("addr add {RESOLVER}/24 dev far"))?;
            ip("link set far up")?;
            serve(&[SMALL, LARGE])
        })?;
        ip(&format!("addr add {HOST}/24 dev near"))?;
        ip("link set near up")?;
        // The outer runtime's threads would open their sockets outside.
        tokio::runtime::Runtime::new()?.block_on(work())
    })
}

/// Runs `work`, and all that it starts, where there is only loopback.
pub fn without<T: Send>(work: impl AsyncFnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    in_new_namespace(|| tokio::runtime::Runtime::new()?.block_on(work()))
}

fn in_new_namespace<T: Send>(work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    let inside = || {
        simmer_sys::process::unshare(UnshareFlags::NEWNET).context("no network namespace")?;
        ip("link set lo up")?;
        work()
    };
    thread::scope(|scope| scope.spawn(inside).join()).map_err(|_| anyhow!("a thread panicked"))?
}

fn ip(command: &str) -> anyhow::Result<()> {
    succeed(Command::new("ip").args(command.split(' ')))
}

/// The servers wait, at no cost, until the process ends.
fn serve(sites: &[Site]) -> anyhow::Result<()> {
    for &site in sites {
        ip(&format!("addr add {}/24 dev far", site.address))?;
        for port in [80, 443] {
            let listener = TcpListener::bind((site.address, port))?;
            thread::spawn(move || {
                let chunk = vec![b'x'; CHUNK];
                for client in listener.incoming().flatten() {
                    // The client reports a reply that falls short.
                    let _ = reply(client, site.body_bytes, &chunk);
                }
            });
        }
    }
    let (socket, sites) = (UdpSocket::bind((RESOLVER, 53))?, sites.to_vec());
    thread::spawn(move || {
        let mut query = [0; 1500];
        while let Ok((size, peer)) = socket.recv_from(&mut query) {
            if let Some(answer) = answer(&sites, &query[..size]) {
                let _ = socket.send_to(&answer, peer);
            }
        }
    });
    Ok(())
}

fn reply(mut client: TcpStream, length: usize, chunk: &[u8]) -> io::Result<()> {
    client.set_nodelay(true)?;
    if client.read(&mut [0; 4096])? == 0 {
        return Ok(());
    }
    write!(io::BufWriter::new(&client), "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n")?;
    for start in (0..length).step_by(CHUNK) {
        client.write_all(&chunk[..CHUNK.min(length - start)])?;
    }
    Ok(())
}

/// A site's address, or for other kinds of record that there is none. Both may be kept an hour.
fn answer(sites: &[Site], query: &[u8]) -> Option<Vec<u8>> {
    let rest = query.get(12..)?;
    let question = rest.get(..rest.iter().position(|&byte| byte == 0)? + 5)?;
    let label = question.get(1..=usize::from(question[0]))?;
    let first_label = |site: &Site| site.name.split('.').next().unwrap_or_default().as_bytes();
    let site = sites.iter().find(|site| first_label(site).eq_ignore_ascii_case(label))?;
    let (counts, kind, data) = if question.ends_with(&[0, 1, 0, 1]) {
        ([0, 1, 0, 0], 1, site.address.octets().to_vec())
    } else {
        // An SOA record with empty names, whose every field is an hour.
        ([0, 0, 0, 1], 6, [vec![0, 0], 3600_u32.to_be_bytes().repeat(5)].concat())
    };
    let record = [0xc0, 12, 0, kind, 0, 1, 0, 0, 0x0e, 0x10, 0, data.len() as u8];
    Some([&query[..2], &[0x85, 0x80, 0, 1], &counts, &[0, 0], question, &record, &data].concat())
}
