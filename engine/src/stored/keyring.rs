//! How the hosts of a cluster come by the key to the secrets.
//!
//! It is in the bucket, and the key to the bucket's objects is in the database, so neither a dump
//! of the one nor a copy of the other opens anything.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use simmer_egress::secrets::create_key_file;
use simmer_runtime::{Sandboxes, disk};
use simmer_snapshotter::Storage;
use simmer_snapshotter::storage::Upload;
use simmer_store::Store;

use crate::{Engine, Error};

/// The setting that names its upload.
pub const KEYRING: &str = "keyring";

async fn upload(storage: &Arc<Storage>, file: &Path) -> Result<Upload> {
    storage.upload("keys/secrets", vec![(KEYRING, file.into())], None).await
}

async fn fetch(
    store: &Store,
    storage: &Arc<Storage>,
    host: &dyn Sandboxes,
    file: &Path,
) -> Result<()> {
    let (blob, draft) =
        (store.setting(KEYRING).await?.context("it was never stored")?, host.scratch());
    storage.download(&serde_json::from_str(&blob)?, &draft).await?;
    disk::commit(&draft.join(KEYRING), file)
}

/// Makes `file` the cluster's. The first host's own becomes that.
pub async fn share_key_file(
    store: &Store,
    storage: &Arc<Storage>,
    host: &dyn Sandboxes,
    file: &Path,
) -> Result<()> {
    if store.setting(KEYRING).await?.is_none() {
        create_key_file(file)?;
        let own = upload(storage, file).await?.blob;
        store.setting_or(KEYRING, || Ok(serde_json::to_string(&own)?)).await?;
    }
    let fetched = fetch(store, storage, host, file).await;
    fetched.context(
        "cannot fetch the key to the secrets: is this the bucket that the other hosts use?",
    )
}

impl Engine {
    pub(crate) async fn refresh_keyring(&self) -> Result<()> {
        let storage = self.storage()?;
        if !self.settings.shares_key_file {
            return Ok(());
        }
        let fetch = |file: std::path::PathBuf| async move {
            fetch(&self.store, storage, &*self.backend, &file).await
        };
        self.egress.vault.replace_keys(fetch).await
    }

    /// Returns how many secrets it sealed again.
    pub async fn rotate_secrets_key(&self) -> crate::Result<usize> {
        if self.cluster.is_some() && !self.settings.shares_key_file {
            return Err(Error::Conflict(
                "with egress.key_file set, a cluster cannot pass a new key on".into(),
            ));
        }
        let pass_on = |file: std::path::PathBuf| async move {
            let Some(storage) = self.storage.as_ref().filter(|_| self.cluster.is_some()) else {
                return Ok(());
            };
            let upload = upload(storage, &file).await?;
            self.store.set_setting(KEYRING, &serde_json::to_string(&upload.blob)?).await?;
            storage.drop_superseded(upload).await
        };
        Ok(self.egress.vault.rotate_key(pass_on).await?)
    }
}
