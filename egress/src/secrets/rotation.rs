//! Replacing the key that seals the secrets.

use std::path::PathBuf;

use super::{AUTHORITY, Keyring, Result, Vault};

impl Vault {
    /// Returns how many secrets it sealed again. The old key is kept until all of them are.
    /// `pass_on` gives other hosts the key file, each time that it changes.
    pub async fn rotate_key<F>(&self, pass_on: impl Fn(PathBuf) -> F) -> Result<usize>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let mut keyring = self.keyring.lock().await;
        keyring.add_key()?;
        if let Err(error) = pass_on(keyring.file.clone()).await {
            keyring.drop_new_key()?;
            return Err(error.into());
        }
        let secrets: Vec<_> = self.index.read().by_id.values().cloned().collect();
        for secret in &secrets {
            self.save(&keyring, secret.record.clone(), secret.value.clone()).await?;
        }
        if let Some(sealed) = self.store.setting(AUTHORITY).await? {
            let sealed = keyring.seal(AUTHORITY, &keyring.unseal(AUTHORITY, &sealed)?)?;
            self.store.set_setting(AUTHORITY, &sealed).await?;
        }
        keyring.drop_old_keys()?;
        pass_on(keyring.file.clone()).await?;
        Ok(secrets.len())
    }

    /// `fetch` writes the key file that another host has passed on.
    pub async fn replace_keys<F>(&self, fetch: impl FnOnce(PathBuf) -> F) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let mut keyring = self.keyring.lock().await;
        fetch(keyring.file.clone()).await?;
        *keyring = Keyring::read(keyring.file.clone())?;
        Ok(())
    }
}
