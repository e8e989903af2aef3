//! What goes wrong. A fault lasts until it has had its effect, and is then undone.

use std::time::SystemTime;

use rustix::process::Signal;
use tokio::time::sleep;

use super::{LEASE, MAX_LOSS};
use crate::cluster::site::{Cluster, Link, NAMES, Places, State};
use crate::harness::{eventually, host};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    GatewayRestarts,
    GatewayDies,
    GatewayStalls,
    /// It still reaches the bucket, where a stale owner could do harm.
    HostLosesTheDatabase,
    HostLosesItsPeers,
    /// It goes on acknowledging writes that it cannot upload.
    HostLosesEverything,
    DatabaseRestarts,
    DatabaseIsDown,
    BucketIsDown,
    BucketStallsAndGatewayDies,
}

pub const FAULTS: [Fault; 10] = [
    Fault::GatewayRestarts,
    Fault::GatewayDies,
    Fault::GatewayStalls,
    Fault::HostLosesTheDatabase,
    Fault::HostLosesItsPeers,
    Fault::HostLosesEverything,
    Fault::DatabaseRestarts,
    Fault::DatabaseIsDown,
    Fault::BucketIsDown,
    Fault::BucketStallsAndGatewayDies,
];

/// Aims a fault at the host that runs one sandbox.
pub struct Havoc<'a> {
    cluster: &'a mut Cluster,
    places: &'a Places,
    id: &'a str,
    victim: usize,
}

impl<'a> Havoc<'a> {
    pub async fn around(cluster: &'a mut Cluster, places: &'a Places, id: &'a str) -> Self {
        let victim = eventually(&format!("{id} to run"), async || {
            places.hosts_where(id, State::Running).pop().ok_or("it runs nowhere".into())
        })
        .await;
        Self { cluster, places, id, victim }
    }

    async fn is_taken_over(&self) {
        eventually(&format!("{} to run on another host", self.id), async || {
            let hosts = self.places.hosts_where(self.id, State::Running);
            let has_moved = hosts.iter().any(|host| *host != self.victim);
            if has_moved { Ok(()) } else { Err(format!("it runs on {hosts:?}")) }
        })
        .await
    }

    async fn is_frozen(&self) {
        self.places.becomes(self.victim, self.id, State::Frozen).await;
    }

    pub async fn wreak(self, fault: Fault) {
        let (victim, now) = (self.victim, humantime::format_rfc3339_millis(SystemTime::now()));
        note!("{now} {fault:?}, with {} on {}", self.id, NAMES[victim]);
        match fault {
            Fault::GatewayRestarts => {
                self.cluster.hosts[victim].kill();
                self.cluster.hosts[victim].listen().await;
            }
            Fault::GatewayDies => {
                self.cluster.hosts[victim].kill();
                self.is_taken_over().await;
                self.cluster.hosts[victim].listen().await;
            }
            Fault::GatewayStalls => {
                host::signal(self.cluster.hosts[victim].pid(), Signal::STOP);
                self.is_taken_over().await;
                host::signal(self.cluster.hosts[victim].pid(), Signal::CONT);
            }
            Fault::HostLosesTheDatabase => {
                self.cluster.network.cut(victim, &[Link::Database]);
                self.is_taken_over().await;
                self.cluster.network.heal();
            }
            Fault::HostLosesItsPeers => {
                self.cluster.network.cut(victim, &[Link::Peers]);
                sleep(LEASE * 5 / 4).await;
                self.cluster.network.heal();
            }
            Fault::HostLosesEverything => {
                self.cluster.network.cut(victim, &[Link::Bucket]);
                sleep(LEASE / 2).await;
                self.cluster.network.cut(victim, &[Link::Database, Link::Peers]);
                self.is_taken_over().await;
                self.cluster.network.heal();
            }
            Fault::DatabaseRestarts => {
                self.cluster.database.stop();
                self.cluster.database.start().await;
            }
            Fault::DatabaseIsDown => {
                self.cluster.database.stop();
                self.is_frozen().await;
                sleep(LEASE / 4).await;
                self.cluster.database.start().await;
            }
            Fault::BucketIsDown => {
                self.cluster.bucket.stop();
                sleep(MAX_LOSS / 2).await;
                self.cluster.bucket.start().await;
            }
            Fault::BucketStallsAndGatewayDies => {
                self.cluster.bucket.set_stalled(true);
                sleep(MAX_LOSS * 3 / 2).await;
                self.cluster.hosts[victim].kill();
                self.cluster.bucket.set_stalled(false);
                self.is_taken_over().await;
                self.cluster.hosts[victim].listen().await;
            }
        }
    }
}
