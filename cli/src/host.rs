//! Opening a data folder with the backend that the settings ask for.

use std::sync::Arc;

use anyhow::Result;
use simmer_runtime::{Backend, Choice};
use simmer_snapshotter::Catalog;
use simmer_store::DataDir;

use crate::config::Config;

pub struct Opened {
    pub backend: Arc<dyn Backend>,
    pub catalog: Arc<Catalog>,
}

static AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/simmer-agent"));

pub fn open_backend(dir: &DataDir, config: &Config, choice: Choice) -> Result<Arc<dyn Backend>> {
    simmer_runtime::open(dir.path(), config.cgroup_parent.as_deref(), AGENT, choice)
}

pub fn open(dir: &DataDir, config: &Config, choice: Choice) -> Result<Opened> {
    let backend = open_backend(dir, config, choice)?;
    let catalog = Arc::new(Catalog::open(dir.path(), backend.clone(), config.templates.clone())?);
    Ok(Opened { backend, catalog })
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.backend.close();
    }
}
