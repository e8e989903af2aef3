//! How the hosts of a cluster come by the key to the secrets.
//!
//! It is in the bucket, and the key to the bucket's objects is in the database, so neither a dump
//! of the one nor a copy of the other opens anything.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use simmer_egress::secrets::{Vault, create_key_file};
use simmer_runtime::{Backend, blocking, disk};
use simmer_snapshotter::Storage;
use simmer_snapshotter::storage::Upload;
use simmer_store::Store;

/// This setting names the key file's upload.
pub const KEYRING: &str = "keyring";

pub struct SharedKeyring {
    pub store: Store,
    pub storage: Arc<Storage>,
    pub backend: Arc<dyn Backend>,
}

impl SharedKeyring {
    async fn upload(&self, file: &Path) -> Result<Upload> {
        self.storage.upload("keys/secrets", vec![(KEYRING, file.into())], None).await
    }

    async fn fetch(&self, file: PathBuf) -> Result<()> {
        let (blob, draft) = (
            self.store.setting(KEYRING).await?.context("it was never stored")?,
            self.backend.scratch(),
        );
        self.storage.download(&serde_json::from_str(&blob)?, &draft).await?;
        blocking(move || disk::commit(&draft.join(KEYRING), &file)).await
    }

    /// Makes `file` the cluster's. The first host's own becomes that.
    pub async fn share(&self, file: PathBuf) -> Result<()> {
        if self.store.setting(KEYRING).await?.is_none() {
            create_key_file(&file)?;
            let own = self.upload(&file).await?.blob;
            self.store.setting_or(KEYRING, || Ok(serde_json::to_string(&own)?)).await?;
        }
        self.fetch(file).await.context(
            "cannot fetch the key to the secrets: is this the bucket that the other hosts use?",
        )
    }

    pub(crate) async fn refresh(&self, vault: &Vault) -> Result<()> {
        vault.replace_keys(|file| self.fetch(file)).await
    }

    /// Returns how many secrets it sealed again.
    pub async fn rotate(&self, vault: &Vault) -> simmer_common::Result<usize> {
        let pass_on = |file: PathBuf| async move {
            let upload = self.upload(&file).await?;
            self.store.set_setting(KEYRING, &serde_json::to_string(&upload.blob)?).await?;
            self.storage.drop_superseded(upload).await
        };
        Ok(vault.rotate_key(pass_on).await?)
    }
}
