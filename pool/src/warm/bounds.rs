//! Pools' bounds as they were set through the API, kept for the next start.
//!
//! The last change wins: kept bounds hold until the settings give that pool other ones.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use simmer_runtime::disk;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    pub min: Option<u32>,
    pub max: Option<u32>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Kept {
    set: Bounds,
    /// What the settings said at the time.
    configured: Bounds,
}

pub struct KeptBounds {
    file: PathBuf,
    /// They are kept by the pool's key.
    pools: Mutex<BTreeMap<String, Kept>>,
}

impl KeptBounds {
    /// Forgets those whose pool the settings now give other bounds.
    pub fn open(data_dir: &Path, configured: impl Fn(&str) -> Bounds) -> Result<Self> {
        let file = data_dir.join("pools.json");
        let pools = match std::fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => BTreeMap::new(),
            text => {
                serde_json::from_slice(&text?).with_context(|| format!("{file:?} is damaged"))?
            }
        };
        let this = Self { file, pools: pools.into() };
        let keys: Vec<_> = this.pools.lock().keys().cloned().collect();
        for key in keys {
            if this.pools.lock()[&key].configured != configured(&key) {
                this.forget(&key)?;
            }
        }
        Ok(this)
    }

    pub fn of(&self, key: &str) -> Option<Bounds> {
        self.pools.lock().get(key).map(|kept| kept.set)
    }

    pub fn keep(&self, key: &str, set: Bounds, configured: Bounds) -> Result<()> {
        self.change(|pools| pools.insert(key.into(), Kept { set, configured }))
    }

    pub fn forget(&self, key: &str) -> Result<()> {
        self.of(key).map_or(Ok(()), |_| self.change(|pools| pools.remove(key)))
    }

    fn change(
        &self,
        change: impl FnOnce(&mut BTreeMap<String, Kept>) -> Option<Kept>,
    ) -> Result<()> {
        let mut pools = self.pools.lock();
        let mut changed = pools.clone();
        change(&mut changed);
        disk::write_atomically(&self.file, &serde_json::to_vec(&changed)?)?;
        *pools = changed;
        Ok(())
    }
}
