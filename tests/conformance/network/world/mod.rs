//! Two new network namespaces joined by a veth pair: the gateway's host, and a mock internet.
//!
//! The mocks answer on every address, private ones too, so whatever gets out is seen. Each says
//! which address it was reached at.

mod dns;
mod tcp;
mod tls;
mod web;

use std::collections::HashMap;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::thread::{UnshareFlags, gettid, move_into_link_name_space};
use tokio::net::TcpStream;
use tokio::sync::{Notify, oneshot};

pub use self::web::Seen;
use crate::harness::{Builder, Gateway, Scratch, eventually, run};

/// The addresses of `a.test`, `b.test` and `c.test`, and of every name below them.
pub const A: &str = "93.184.216.1";
pub const B: &str = "93.184.216.2";
pub const C: &str = "93.184.217.3";
/// The only address of `six.test`.
pub const SIX: &str = "2600::6";
/// The host's own addresses, which are public ones.
pub const HOST: &str = "93.184.215.1";
pub const HOST_SIX: &str = "2600:1::1";
/// The far end of the host's link, and its DNS server.
pub const ROUTER: &str = "93.184.215.2";
const ROUTER_SIX: &str = "2600:1::2";

#[derive(Default)]
struct Mocks {
    zone: Mutex<HashMap<String, Vec<IpAddr>>>,
    asked: Mutex<Vec<String>>,
    dialled: Mutex<Vec<SocketAddr>>,
    open: Mutex<Vec<SocketAddr>>,
    requests: Mutex<Vec<Seen>>,
    tunnels: Mutex<Vec<String>>,
    datagrams: Mutex<usize>,
    gate: Notify,
    files: PathBuf,
}

/// While it lives, the test's thread and all that it starts are on the mock host.
pub struct World {
    mocks: Arc<Mocks>,
    /// Served below `/files`.
    pub files: Scratch,
    outside: File,
    _running: oneshot::Sender<()>,
}

impl World {
    pub async fn new() -> Self {
        let files = Scratch::new();
        let mocks = Arc::new(Mocks { files: files.to_path_buf(), ..Mocks::default() });
        let outside = File::open("/proc/thread-self/ns/net").unwrap();
        enter_new_namespace();
        let (host, shared) = (gettid().as_raw_nonzero(), mocks.clone());
        let ((ready, is_ready), (_running, ended)) = (oneshot::channel(), oneshot::channel());
        thread::spawn(move || {
            enter_new_namespace();
            ip(&format!("link add type veth; link set veth1 netns {host}; link set veth0 up"));
            ip(&format!("addr add {ROUTER}/30 dev veth0; addr add {ROUTER_SIX}/64 dev veth0"));
            ip("route add local 0.0.0.0/0 dev lo table 254");
            ip("-6 route add local ::/0 dev lo table 254");
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                dns::start(&shared).await;
                tcp::start(&shared).await;
                web::start(&shared).await;
                ready.send(()).unwrap();
                let _: Result<(), _> = ended.await;
            });
        });
        is_ready.await.expect("the mocks start");
        ip(&format!("link set veth1 up; addr add {HOST}/30 dev veth1"));
        ip(&format!("addr add {HOST_SIX}/64 dev veth1; route add default via {ROUTER}"));
        ip(&format!("-6 route add default via {ROUTER_SIX}"));

        let world = Self { mocks, files, outside, _running };
        for (name, address) in [("a.test", A), ("b.test", B), ("c.test", C), ("six.test", SIX)] {
            world.name(name, &[address]);
        }
        world.confirm(&[A, SIX]).await;
        world
    }

    /// A gateway with no pool, that asks the mock DNS server and trusts the mock authority.
    pub fn gateway(&self) -> Builder {
        Gateway::builder().no_pool().config(&self.egress())
    }

    /// The settings for that.
    pub fn egress(&self) -> String {
        let authority = self.files.join(tls::AUTHORITY);
        format!("[egress]\nresolvers = ['{ROUTER}']\nca_certificates = [{authority:?}]")
    }

    /// Shows that the host itself reaches these addresses, so that a refusal is the gateway's.
    pub async fn confirm(&self, addresses: &[&str]) {
        for address in addresses {
            let mut stream = eventually(&format!("the mock at {address}"), async || {
                let address: IpAddr = address.parse().unwrap();
                TcpStream::connect((address, tcp::GREETING)).await.map_err(|e| e.to_string())
            })
            .await;
            tokio::io::AsyncReadExt::read_u8(&mut stream).await.expect("a greeting");
        }
        self.dialled();
    }

    /// Points a name, and those below it, at these addresses.
    pub fn name(&self, name: &str, addresses: &[&str]) {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        self.mocks.zone.lock().unwrap().insert(name.into(), addresses);
    }

    /// The names that the DNS server was asked since the last call, sorted, once each.
    pub fn asked(&self) -> Vec<String> {
        distinct(take(&self.mocks.asked))
    }

    /// The addresses that were connected to since the last call, sorted, once each.
    pub fn dialled(&self) -> Vec<String> {
        distinct(take(&self.mocks.dialled).iter().map(|at| at.ip().to_string()).collect())
    }

    /// The HTTP requests since the last call.
    pub fn requests(&self) -> Vec<Seen> {
        take(&self.mocks.requests)
    }

    /// The heads of the proxy's `CONNECT` requests since the last call.
    pub fn tunnels(&self) -> Vec<String> {
        take(&self.mocks.tunnels)
    }

    /// How many datagrams have reached UDP port 7.
    pub fn datagrams(&self) -> usize {
        *self.mocks.datagrams.lock().unwrap()
    }

    /// Waits until the mocks hold exactly `count` connections at an address.
    pub async fn holds(&self, address: &str, count: usize) {
        eventually(&format!("{count} connections to {address}"), async || {
            let open = self.mocks.open.lock().unwrap();
            let found = open.iter().filter(|at| at.ip().to_string() == address).count();
            if found == count { Ok(()) } else { Err(format!("{open:?}")) }
        })
        .await
    }

    /// Lets a response that has stopped halfway go on.
    pub fn release(&self) {
        self.mocks.gate.notify_one();
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // With one test thread, the next test runs on this one.
        move_into_link_name_space(self.outside.as_fd(), None).unwrap();
    }
}

fn enter_new_namespace() {
    simmer_sys::process::unshare(UnshareFlags::NEWNET).expect("a network namespace");
    // An IPv6 address would otherwise be unusable for a second or two.
    fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").expect("a kernel with IPv6");
    ip("link set lo up");
}

/// Runs commands that both iproute2 and BusyBox understand.
pub fn ip(commands: &str) {
    for command in commands.split("; ") {
        run(Command::new("ip").args(command.split(' '))).success();
    }
}

fn take<T>(list: &Mutex<Vec<T>>) -> Vec<T> {
    std::mem::take(&mut list.lock().unwrap())
}

fn distinct(mut list: Vec<String>) -> Vec<String> {
    list.sort();
    list.dedup();
    list
}
