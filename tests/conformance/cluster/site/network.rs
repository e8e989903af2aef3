//! The test's own network namespace, with a bridge to one more for each host.
//!
//! ```text
//! the test, PostgreSQL, SeaweedFS     10.77.0.1
//!     bridge, where links are cut
//! a 10.77.0.11    b 10.77.0.12    c 10.77.0.13
//! ```

use std::process::Command;

use super::server::is_installed;
use super::{bucket, postgres};
use crate::harness::{Builder, Namespace, Visit, run};
use crate::network::world::ip;

const HUB: &str = "10.77.0.1";

/// What a host can be cut off from. The test itself always reaches it.
#[derive(Clone, Copy, Debug)]
pub enum Link {
    Peers,
    Database,
    Bucket,
}

/// While it lives, the test's thread and all that it starts are in its namespace.
pub struct Network {
    hosts: Vec<Namespace>,
    _visit: Option<Visit>,
}

fn address(index: usize) -> String {
    format!("10.77.0.{}", 11 + index)
}

fn nft(commands: &str) {
    run(Command::new("nft").arg(commands)).success();
}

impl Network {
    /// The loopback of a namespace that the test has made already.
    pub fn here() -> Self {
        Self { hosts: Vec::new(), _visit: None }
    }

    pub fn loopback() -> Self {
        let visit = Namespace::enter_new();
        ip("link set lo up");
        Self { hosts: Vec::new(), _visit: Some(visit) }
    }

    /// `None` is a skip.
    pub fn bridged(hosts: usize) -> Option<Self> {
        if !is_installed("nft") {
            return None;
        }
        let (mut network, hub) = (Self::loopback(), Namespace::current());
        // Without an address of its own, a bridge takes the lowest of its ports' as they join.
        ip("link add hub address 02:00:00:00:00:01 type bridge");
        ip(&format!("addr add {HUB}/24 dev hub; link set hub up"));
        for index in 0..hosts {
            let visit = Namespace::enter_new();
            ip(&format!("link add eth0 type veth peer name port{index} netns {}", hub.path()));
            ip(&format!("addr add {}/24 dev eth0", address(index)));
            ip("link set lo up; link set eth0 up");
            network.hosts.push(Namespace::current());
            drop(visit);
            ip(&format!("link set port{index} master hub up"));
        }
        nft("add table bridge site; add chain bridge site cuts");
        for hook in ["input", "forward", "output"] {
            nft(&format!("add chain bridge site {hook} {{ type filter hook {hook} priority 0; }}"));
            nft(&format!("add rule bridge site {hook} jump cuts"));
        }
        Some(network)
    }

    pub fn is_bridged(&self) -> bool {
        !self.hosts.is_empty()
    }

    /// Where every host reaches the test's own namespace.
    pub fn hub(&self) -> &'static str {
        if self.is_bridged() { HUB } else { "127.0.0.1" }
    }

    pub fn namespace(&self, index: usize) -> &Namespace {
        &self.hosts[index]
    }

    pub fn place(&self, index: usize, gateway: Builder) -> Builder {
        match self.hosts.get(index) {
            Some(namespace) => {
                gateway.inside(namespace.clone(), &format!("{}:8787", address(index)))
            }
            None => gateway,
        }
    }

    /// Drops packets both ways, so that neither side is told.
    pub fn cut(&self, index: usize, links: &[Link]) {
        for link in links {
            for (near, far) in [("s", "d"), ("d", "s")] {
                let far_end = match link {
                    Link::Peers => format!("ip {far}addr != {HUB}"),
                    Link::Database => format!("tcp {far}port {}", postgres::PORT),
                    Link::Bucket => format!("tcp {far}port {}", bucket::PORT),
                };
                let host = address(index);
                nft(&format!("add rule bridge site cuts ip {near}addr {host} {far_end} drop"));
            }
        }
    }

    pub fn heal(&self) {
        nft("flush chain bridge site cuts");
    }
}
