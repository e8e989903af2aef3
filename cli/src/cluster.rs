//! Opening PostgreSQL and object storage, and joining a cluster.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use simmer_cluster::{Membership, Report};
use simmer_snapshotter::Storage;
use simmer_store::{DataDir, Store};
use tokio::net::TcpListener;

use crate::config::{ClusterSettings, Config, DatabaseArg, Location};

pub const STORAGE_KEY: &str = "storage_key";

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
    let ClusterSettings { name, listen, advertise, drain_wait, .. } = &config.cluster;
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
