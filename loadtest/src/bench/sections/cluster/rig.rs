//! The servers and the template that the section's clusters share, and calls that it often makes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::Method;
use serde::Deserialize;

use crate::bench::Bench;
use crate::bench::bucket::Bucket;
use crate::bench::folder::DataFolder;
use crate::bench::gateway::Gateway;
use crate::bench::postgres::{self, MAINTENANCE, Postgres};
use crate::bench::registry::busybox_root;
use crate::bench::service::on_path;
use crate::bench::settings::{Membership, Settings};
use crate::client;

pub struct Rig<'a> {
    pub bench: &'a Bench,
    pub postgres: Postgres,
    pub bucket: Bucket,
    imported: DataFolder,
}

/// Two hosts. Tenants are made through the first.
pub struct Cluster {
    /// This also names its database, and its prefix in the bucket.
    pub name: &'static str,
    pub owner: Gateway,
    pub other: Gateway,
}

#[derive(Deserialize)]
pub struct Tenant {
    pub sandbox_id: String,
    pub paused_in: Option<String>,
    pub uploaded_at: Option<String>,
}

impl<'a> Rig<'a> {
    pub async fn start(bench: &'a Bench, scratch: &Path) -> anyhow::Result<Self> {
        let programs = postgres::find()
            .context("POSTGRESQL IS MISSING: it is neither in /usr/lib/postgresql nor on PATH")?;
        let weed = on_path("weed").context("SEAWEEDFS IS MISSING: `weed` is not on PATH")?;
        let (pace, log) = (&bench.pace, |name| bench.args.out.join("logs").join(name));
        let postgres =
            Postgres::start(programs, &scratch.join("database"), log("postgres.log"), pace).await?;
        let bucket = Bucket::start(&weed, &scratch.join("bucket"), log("weed.log"), pace).await?;
        let root = scratch.join("root");
        busybox_root(&root, &["sh", "cat", "head", "md5sum", "sync"])?;
        let imported = DataFolder::import(scratch.join("0"), bench.args.backend, &root).await?;
        Ok(Self { bench, postgres, bucket, imported })
    }

    pub async fn postgres_version(&self) -> anyhow::Result<String> {
        let query = "SELECT split_part(current_setting('server_version'), ' ', 1)";
        self.postgres.run(MAINTENANCE, query).await
    }

    pub async fn host(&self, settings: Settings) -> anyhow::Result<Gateway> {
        self.bench.gateway_like(&self.imported, settings).await
    }

    /// Hosts with pools of that size, and `uploads` as that part of their settings.
    pub async fn cluster(
        &self,
        name: &'static str,
        pool: u32,
        uploads: &'static str,
    ) -> anyhow::Result<Cluster> {
        self.postgres.run(MAINTENANCE, &format!("CREATE DATABASE {name}")).await?;
        let settings = |host| Settings {
            membership: Some(Membership { cluster: name, host, uploads }),
            ..Settings::pool(pool)
        };
        let owner = self.host(settings("owner")).await?;
        let other = self.host(settings("other")).await?;
        Ok(Cluster { name, owner, other })
    }

    /// What the last step wrote must not be charged to the next.
    pub async fn flush(&self) -> anyhow::Result<()> {
        rustix::fs::syncfs(std::fs::File::open(self.imported.path())?)?;
        self.bench.pace.quiet(Duration::from_secs(1)).await.map(drop)
    }

    /// Pauses the tenants, and waits until `evict_after` has taken them off the disk.
    pub async fn evict(&self, cluster: &Cluster, keys: &[&str]) -> anyhow::Result<()> {
        for key in keys {
            let id = cluster.tenant(key).await?.sandbox_id;
            client::call(cluster.owner.client.post(&["sandboxes", &id, "pause"])).await?;
        }
        let mut wait = self.bench.pace.wait_for("a tenant to leave the disk");
        for key in keys {
            while cluster.tenant(key).await?.paused_in.as_deref() != Some("storage") {
                wait.again().await?;
            }
        }
        Ok(())
    }
}

impl Cluster {
    pub async fn create(&self, key: &str) -> anyhow::Result<Tenant> {
        let put = self.owner.client.request(Method::PUT, &["tenants", key]);
        Ok(client::json(put.json(&serde_json::json!({}))).await?)
    }

    pub async fn tenant(&self, key: &str) -> anyhow::Result<Tenant> {
        Ok(client::json(self.owner.client.get(&["tenants", key])).await?)
    }

    pub async fn delete(&self, key: &str) -> anyhow::Result<()> {
        Ok(client::call(self.owner.client.request(Method::DELETE, &["tenants", key])).await?)
    }

    /// The sum over both hosts.
    pub async fn metric(&self, series: &str) -> anyhow::Result<f64> {
        Ok(self.owner.metric(series).await? + self.other.metric(series).await?)
    }

    /// Fails unless `other` has passed on that many calls to an owner, and `owner` none.
    pub async fn ensure_forwarded(&self, calls: u64) -> anyhow::Result<()> {
        let series = r#"simmer_forwarded_total{reason="owner"}"#;
        let found = (self.owner.metric(series).await?, self.other.metric(series).await?);
        ensure!(found == (0.0, calls as f64), "the hosts forwarded {found:?}, not (0, {calls})");
        Ok(())
    }
}
