//! Opening a data folder with the backend that the settings ask for.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use simmer_runtime::firecracker::Tools;
use simmer_runtime::{Backend, rootless};
use simmer_snapshotter::Catalog;
use simmer_store::DataDir;

use crate::config::{BackendChoice, Config};

/// Firecracker's tools, or `None` for the namespace backend. A named backend never falls back.
pub fn choose_backend(config: &Config) -> Result<Option<Tools>> {
    let find = || Tools::find(&config.firecracker, &config.data_dir);
    match config.backend {
        BackendChoice::Namespace => Ok(None),
        BackendChoice::Auto if rootless::is_entered() => Ok(None),
        BackendChoice::Firecracker if rootless::is_entered() => {
            bail!("the firecracker backend needs root: run it with sudo")
        }
        BackendChoice::Firecracker => {
            find().map(Some).context("cannot use the firecracker backend")
        }
        BackendChoice::Auto => {
            let explain =
                |error: &_| tracing::info!(reason = format!("{error:#}"), "not using firecracker");
            Ok(find().inspect_err(explain).ok())
        }
    }
}

pub struct Opened {
    pub backend: Arc<dyn Backend>,
    pub catalog: Arc<Catalog>,
}

static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/simmer-agent"));

pub fn open_backend(
    dir: &DataDir,
    config: &Config,
    firecracker: Option<Tools>,
) -> Result<Arc<dyn Backend>> {
    simmer_runtime::open(dir.path(), config.cgroup_parent.as_deref(), AGENT, firecracker)
}

pub fn open(dir: &DataDir, config: &Config, firecracker: Option<Tools>) -> Result<Opened> {
    let backend = open_backend(dir, config, firecracker)?;
    let catalog = Arc::new(Catalog::open(dir.path(), backend.clone(), config.templates.clone())?);
    Ok(Opened { backend, catalog })
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.backend.close();
    }
}
