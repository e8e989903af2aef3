//! Opening a data folder with the backend that the settings ask for.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use simmer_runtime::firecracker::{Firecracker, Tools};
use simmer_runtime::namespace::Namespace;
use simmer_runtime::{Backend, Host};
use simmer_snapshotter::Catalog;
use simmer_store::{DataDir, Store};

use crate::config::{BackendChoice, Config};

pub fn require_root() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root: run it with sudo");
    Ok(())
}

/// Firecracker's tools, or `None` for the namespace backend. A named backend never falls back.
pub fn choose_backend(config: &Config) -> Result<Option<Tools>> {
    match config.backend {
        BackendChoice::Namespace => Ok(None),
        BackendChoice::Firecracker => {
            Tools::find(&config.firecracker).map(Some).context("cannot use the firecracker backend")
        }
        BackendChoice::Auto => {
            let explain =
                |error: &_| tracing::info!(reason = format!("{error:#}"), "not using firecracker");
            Ok(Tools::find(&config.firecracker).inspect_err(explain).ok())
        }
    }
}

pub struct Opened {
    pub store: Store,
    pub backend: Arc<dyn Backend>,
    pub catalog: Arc<Catalog>,
}

pub async fn open(dir: &DataDir, config: &Config, firecracker: Option<Tools>) -> Result<Opened> {
    let store = Store::open(dir.path()).await?;
    let host = Host::open(dir.path(), config.cgroup_parent.as_deref())?;
    let backend: Arc<dyn Backend> = match firecracker {
        Some(tools) => Arc::new(Firecracker::new(host, tools)),
        None => Arc::new(Namespace(host)),
    };
    let catalog = Arc::new(Catalog::open(dir.path(), backend.clone(), config.templates.clone())?);
    Ok(Opened { store, backend, catalog })
}

impl Opened {
    pub async fn close(self) {
        self.backend.host().close();
        self.store.close().await;
    }
}
