//! Which database a data folder belongs to, and as which host.
//!
//! A start sweeps away whatever its database does not list, so it must never meet the wrong one.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

const FILE: &str = "host.json";

#[derive(Serialize, Deserialize)]
pub struct Membership {
    pub host_id: String,
    pub installation: String,
}

impl Membership {
    /// `None` for a folder whose records are in SQLite.
    pub fn read(data_dir: &Path) -> Result<Option<Self>> {
        let path = data_dir.join(FILE);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => serde_json::from_slice(&text?).with_context(|| format!("{path:?} is damaged")),
        }
    }

    pub(crate) fn write(&self, data_dir: &Path) -> Result<()> {
        let path = data_dir.join("host.draft");
        let mut draft = File::create(&path)?;
        draft.write_all(&serde_json::to_vec(self)?).and_then(|()| draft.sync_all())?;
        fs::rename(path, data_dir.join(FILE))?;
        Ok(File::open(data_dir)?.sync_all()?)
    }
}
