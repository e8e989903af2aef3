//! A cluster that one test has to itself, in a network namespace with no way out.

mod bucket;
mod network;
mod places;
mod postgres;
mod server;

use futures_util::future::join_all;

pub use self::bucket::Bucket;
pub use self::network::{Link, Network};
pub use self::places::{Places, State};
pub use self::postgres::Postgres;
use crate::harness::{Api, Builder, Gateway, Seed, emulated, eventually, skip};

pub const NAMES: [&str; 3] = ["a", "b", "c"];

/// The fields drop in this order: the gateways first, and the namespace last.
pub struct Cluster {
    /// Named as in [`NAMES`]. They keep no pool, so a sandbox is made where it is asked for.
    pub hosts: Vec<Gateway>,
    pub database: Postgres,
    pub bucket: Bucket,
    pub network: Network,
}

/// A gateway that has no pool and no template, and uploads every second.
pub fn plain_host() -> Builder {
    Gateway::builder().seed(Seed::Nothing).no_pool().config("uploads.every = '1s'")
}

/// Whether to leave out a test that needs more than the rig has. Announces the skip.
pub fn too_much_for_the_rig() -> bool {
    if emulated() {
        skip("it needs SeaweedFS, nftables or timers that an emulated host cannot keep");
    }
    emulated()
}

impl Cluster {
    /// Three hosts in namespaces of their own, with these further settings. `None` is a skip.
    pub async fn start(settings: &str) -> Option<Self> {
        Some(Self::without_hosts().await?.with_hosts(3, |host| host.config(settings)).await)
    }

    /// The same, but under emulation two hosts on loopback, with a folder for a bucket.
    pub async fn start_anywhere() -> Option<Self> {
        if !emulated() {
            return Self::start("").await;
        }
        let settings = "cluster.lease = '20m'\nuploads = { every = '1h', max_loss = 'off' }";
        let cluster = Self::on(Network::loopback()).await?;
        Some(cluster.with_hosts(2, |host| host.config(settings)).await)
    }

    /// The database and the bucket, and three empty namespaces around them.
    pub async fn without_hosts() -> Option<Self> {
        if too_much_for_the_rig() {
            return None;
        }
        Self::on(Network::bridged(NAMES.len())?).await
    }

    /// The database and a bucket: SeaweedFS, but a folder if the hosts are on one machine.
    pub async fn on(network: Network) -> Option<Self> {
        let bucket = async {
            if network.is_bridged() {
                Bucket::s3(network.hub()).await
            } else {
                Some(Bucket::folder())
            }
        };
        let (bucket, database) = tokio::join!(bucket, Postgres::new(network.hub()));
        Some(Self { hosts: Vec::new(), database: database?, bucket: bucket?, network })
    }

    /// How to start the host of this index.
    pub fn host(&self, index: usize) -> Builder {
        let host = plain_host().env("SIMMER_HOST_NAME", NAMES[index]);
        let host = host.flags(&["--database", &self.database.url()]);
        self.network.place(index, self.bucket.offer(host))
    }

    /// The first host starts alone, so that it leads. The others get its template from the bucket.
    pub async fn with_hosts(mut self, count: usize, adjust: impl Fn(Builder) -> Builder) -> Self {
        self.hosts.push(adjust(self.host(0)).seed(Seed::BusyBox).start().await);
        let others = join_all((1..count).map(|index| adjust(self.host(index)).start())).await;
        self.hosts.extend(others);
        self.all_are_up().await;
        for host in &self.hosts {
            eventually("every host to have the template", async || {
                let pools = host.get("/pools").await.text();
                if pools.contains(r#""template":"test""#) { Ok(()) } else { Err(pools) }
            })
            .await;
        }
        self
    }

    pub async fn all_are_up(&self) {
        for host in &self.hosts {
            eventually("every host to be up", async || {
                let reply = host.get("/hosts").await;
                let listed = reply.json().as_array().cloned().unwrap_or_default();
                let up = listed.iter().filter(|host| host["status"] == "up").count();
                if up == self.hosts.len() { Ok(()) } else { Err(reply.to_string()) }
            })
            .await;
        }
    }

    /// A client of each of the first hosts.
    pub fn clients<const N: usize>(&self) -> [Api; N] {
        std::array::from_fn(|index| Api::clone(&self.hosts[index]))
    }
}
