//! The settings for PostgreSQL, object storage and a cluster, and opening what they name.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use simmer_cluster::{Membership, Report};
use simmer_sandboxes::UploadSettings;
use simmer_snapshotter::Storage;
use simmer_store::{DataDir, Store};
use tokio::net::TcpListener;

use crate::config::{Config, DatabaseArg, Location, Period};

pub const STORAGE_KEY: &str = "storage_key";
/// A host gives up a sandbox that it took only to describe it after this long at most.
const RELEASE_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub name: String,
    pub listen: Option<SocketAddr>,
    advertise: Option<String>,
    lease: Period,
    drain_wait: Period,
}

impl Default for Settings {
    fn default() -> Self {
        let name = rustix::system::uname().nodename().to_string_lossy().into();
        Self {
            name,
            listen: None,
            advertise: None,
            lease: Period::seconds(30),
            drain_wait: Period::seconds(60),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Uploads {
    every: Period,
    max_loss: Period,
    evict_after: Period,
    cache_mib: u64,
}

impl Default for Uploads {
    fn default() -> Self {
        let [every, max_loss, evict_after] = [60, 600, 86_400].map(Period::seconds);
        Self { every, max_loss, evict_after, cache_mib: 4096 }
    }
}

impl Config {
    pub fn upload_settings(&self) -> UploadSettings {
        let (Uploads { every, max_loss, evict_after, .. }, is_cluster) =
            (&self.uploads, self.is_cluster());
        UploadSettings {
            every: every.0.unwrap_or_default(),
            max_loss: max_loss.0.filter(|_| is_cluster),
            evict_after: evict_after.0,
            waits_for_upload: is_cluster,
            release_after: is_cluster
                .then(|| evict_after.0.unwrap_or(RELEASE_AFTER).min(RELEASE_AFTER)),
        }
    }

    pub fn is_cluster(&self) -> bool {
        self.database.is_some() && self.storage.is_some()
    }

    fn lease(&self) -> Duration {
        self.cluster.lease.0.unwrap_or_default()
    }

    pub fn check_cluster(&self) -> Result<()> {
        let (name, uploads) = (&self.cluster.name, self.upload_settings());
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        ensure!(
            self.database.is_none() || (is_plain && (1..=253).contains(&name.len())),
            "cluster.name must be 1 to 253 letters, digits, '.', '-' and '_'"
        );
        ensure!((2..=3600).contains(&self.lease().as_secs()), "cluster.lease must be 2s to 1h");
        ensure!(!uploads.every.is_zero(), "uploads.every must be a time, such as 60s");
        ensure!(
            self.uploads.max_loss.0.is_none_or(|bound| bound > uploads.every),
            "uploads.max_loss must be longer than uploads.every, or off"
        );
        Ok(())
    }
}

pub async fn open_store(dir: &Path, config: &Config) -> Result<Store> {
    match &config.database {
        Some(url) => Store::connect(dir, url, config.lease()).await,
        None => Store::open(dir).await,
    }
}

pub async fn open_storage(
    dir: &Path,
    config: &Config,
    store: &Store,
) -> Result<Option<Arc<Storage>>> {
    let Some(url) = &config.storage else {
        let was_cluster = config.database.is_some() && store.setting(STORAGE_KEY).await?.is_some();
        ensure!(
            !was_cluster,
            "this database's sandboxes are kept in object storage: give --storage"
        );
        return Ok(None);
    };
    let is_new = store.setting(STORAGE_KEY).await?.is_none();
    let (installation, cache) = (store.installation().await?, dir.join("cache"));
    let open = |key| {
        Storage::open(
            url,
            &installation,
            key,
            &cache,
            config.uploads.cache_mib.saturating_mul(1 << 20),
        )
    };
    if is_new {
        // It is probed before anything depends on it. Later, a single host starts whether or not it answers.
        open([0; 32])?.probe().await.with_context(|| format!("cannot use {url}"))?;
    }
    let key = store.setting_or(STORAGE_KEY, || Ok(hex::encode(rand::random::<[u8; 32]>()))).await?;
    open(hex::decode(key)?.try_into().ok().context("the key to the storage is damaged")?).map(Some)
}

/// Also gives the listener for the other hosts. `None` unless this is a cluster.
pub async fn join(
    dir: &Path,
    config: &Config,
    store: &Store,
    public: SocketAddr,
) -> Result<Option<(Arc<Membership>, TcpListener)>> {
    let Settings { name, listen, advertise, drain_wait, .. } = &config.cluster;
    if !config.is_cluster() {
        if config.database.is_some() {
            simmer_cluster::register(store, name, dir, None, &Report::default()).await?;
        }
        return Ok(None);
    }
    let settings = simmer_cluster::Settings {
        name: name.clone(),
        listen: *listen,
        advertise: advertise.clone(),
        lease: config.lease(),
        drain_wait: drain_wait.0.unwrap_or_default(),
    };
    Membership::join(settings, store.clone(), dir, public).await.map(Some)
}

#[derive(clap::Args)]
pub struct Migrate {
    #[command(flatten)]
    location: Location,
    #[command(flatten)]
    database: DatabaseArg,
}

pub async fn migrate(Migrate { location, database }: Migrate) -> Result<()> {
    let mut config = location.load()?;
    database.apply(&mut config);
    let url = config.database.context("name the database with --database")?;
    ensure!(config.data_dir.join("format").exists(), "{:?} is not a data folder", config.data_dir);
    let dir = DataDir::open(&config.data_dir)
        .context("stop the gateway first; its sandboxes will wait")?;
    let count = simmer_sandboxes::migrate(dir.path(), &url).await?;
    println!("Moved {count} rows. From now on, start this host with --database.");
    Ok(())
}
