//! Teams, their keys, and sandboxes' access tokens. All are held in memory, so checking one
//! never waits for the store.

mod keys;
mod teams;

use std::collections::HashMap;

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::RwLock;
use sha2::Sha256;
use simmer_pool::{Port, Sandbox};
use simmer_protocol::unix_ms;
use simmer_store::Store;

pub use self::keys::{Key, generate_key};
pub use self::teams::{DEFAULT_TEAM, Team};

pub struct Access {
    store: Store,
    teams: RwLock<HashMap<String, teams::Live>>,
    /// By the first half of their hash.
    keys: RwLock<HashMap<String, Key>>,
    /// Serialises changes, which read before they write.
    changing: tokio::sync::Mutex<()>,
    token_signer: Hmac<Sha256>,
}

impl Access {
    /// `first_key` replaces the key that the last start was given.
    pub async fn open(store: Store, first_key: &str) -> anyhow::Result<Self> {
        let secret = match store.setting("token_secret").await? {
            Some(secret) => secret,
            None => {
                let secret = hex::encode(rand::random::<[u8; 32]>());
                store.set_setting("token_secret", &secret).await.map(|()| secret)?
            }
        };
        let teams =
            store.all::<Team>().await?.into_iter().map(|team| (team.id.clone(), team.into()));
        let keys = store.all::<Key>().await?.into_iter().map(|key| (key.lookup(), key));
        let access = Self {
            token_signer: Hmac::new_from_slice(secret.as_bytes())
                .context("unusable token secret")?,
            teams: RwLock::new(teams.collect()),
            keys: RwLock::new(keys.collect()),
            changing: Default::default(),
            store,
        };
        access.ensure_default_team().await?;
        access.set_first_key(first_key).await?;
        Ok(access)
    }

    fn sign(&self, sandbox: &Sandbox) -> Hmac<Sha256> {
        self.token_signer.clone().chain_update(format!(
            "{}:{}",
            sandbox.id,
            sandbox.token_version()
        ))
    }

    pub fn token(&self, sandbox: &Sandbox) -> String {
        URL_SAFE_NO_PAD.encode(self.sign(sandbox).finalize().into_bytes())
    }

    fn sign_preview(
        &self,
        sandbox: &Sandbox,
        number: u16,
        port: Port,
        expires: u64,
    ) -> Hmac<Sha256> {
        let subject = format!("preview:{}:{number}:{}:{expires}", sandbox.id, port.token_version);
        self.token_signer.clone().chain_update(subject)
    }

    pub fn preview_token(
        &self,
        sandbox: &Sandbox,
        number: u16,
        port: Port,
        expires_ms: Option<u64>,
    ) -> String {
        let expires = expires_ms.unwrap_or(0);
        let tag = self.sign_preview(sandbox, number, port, expires).finalize().into_bytes();
        format!("{expires}.{}", URL_SAFE_NO_PAD.encode(tag))
    }

    pub fn preview_token_opens(
        &self,
        token: &str,
        sandbox: &Sandbox,
        number: u16,
        port: Port,
    ) -> bool {
        let check = || {
            let (expires, tag) = token.split_once('.')?;
            let expires = expires.parse().ok().filter(|at| *at == 0 || *at > unix_ms())?;
            self.sign_preview(sandbox, number, port, expires)
                .verify_slice(&URL_SAFE_NO_PAD.decode(tag).ok()?)
                .ok()
        };
        check().is_some()
    }

    pub fn token_opens(&self, token: &str, sandbox: &Sandbox) -> bool {
        URL_SAFE_NO_PAD.decode(token).is_ok_and(|tag| self.sign(sandbox).verify_slice(&tag).is_ok())
    }
}
