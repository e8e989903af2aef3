//! Teams, their keys, and sandboxes' access tokens. All are held in memory, so checking one
//! never waits for the store.

mod keys;
mod signer;
mod teams;

use std::collections::HashMap;

use axum::http::HeaderMap;
use parking_lot::RwLock;
use sha2::{Digest, Sha256};
use simmer_protocol::unix_ms;
use simmer_sandboxes::{Port, Sandbox};
use simmer_store::{Change, Document, Store};
use subtle::ConstantTimeEq;

pub use self::keys::{Key, generate_key};
pub use self::signer::Signer;
pub use self::teams::{DEFAULT_TEAM, Team};

pub struct Access {
    pub(crate) store: Store,
    teams: RwLock<HashMap<String, teams::Live>>,
    /// They are kept by the first half of their hash.
    keys: RwLock<HashMap<String, Key>>,
    /// Serialises changes, which read before they write.
    changing: tokio::sync::Mutex<()>,
    pub(crate) signer: Signer,
}

pub struct VolumeToken {
    pub key: Key,
    pub workspace_id: String,
}

impl Access {
    /// `first_key` replaces the key that the last start was given. With `host` it is that host's
    /// own, and replaces no other's.
    pub async fn open(store: Store, first_key: &str, host: Option<&str>) -> anyhow::Result<Self> {
        let secret = store
            .setting_or("token_secret", || Ok(hex::encode(rand::random::<[u8; 32]>())))
            .await?;
        let teams =
            store.all::<Team>().await?.into_iter().map(|team| (team.id.clone(), team.into()));
        let keys = store.all::<Key>().await?.into_iter().map(|key| (key.lookup(), key));
        let access = Self {
            signer: Signer::new(&secret),
            teams: RwLock::new(teams.collect()),
            keys: RwLock::new(keys.collect()),
            changing: Default::default(),
            store,
        };
        access.ensure_default_team().await?;
        access.set_first_key(first_key, host).await?;
        Ok(access)
    }

    /// Reads again a key or a team that some host has changed. A key is never deleted.
    pub(crate) async fn refresh(&self, Change { kind, id, .. }: &Change) -> anyhow::Result<()> {
        if kind == Key::TABLE {
            let _changing = self.changing.lock().await;
            if let Some(key) = self.store.get(id).await? {
                self.index_key(&key);
            }
        } else if kind == Team::TABLE {
            let _changing = self.changing.lock().await;
            match self.store.get::<Team>(id).await? {
                Some(team) => self.remember_team(team),
                None => drop(self.teams.write().remove(id)),
            }
        }
        Ok(())
    }

    /// Gives the key that signs a team's callbacks.
    pub fn callback_secret(&self, team_id: &str) -> Vec<u8> {
        Sha256::digest(self.signer.sign(&format!("callbacks:{team_id}"))).to_vec()
    }

    pub fn token(&self, sandbox: &Sandbox) -> String {
        self.signer.sign(&subject(sandbox))
    }

    pub fn token_opens(&self, token: &str, sandbox: &Sandbox) -> bool {
        self.signer.verifies(token, &subject(sandbox))
    }

    /// E2B's traffic token opens a sandbox's ports and its list of contexts, but runs no code.
    pub fn traffic_token(&self, sandbox: &Sandbox) -> String {
        hex::encode(Sha256::digest(format!("traffic:{}", self.token(sandbox))))
    }

    /// Removes the header, and says whether it held the sandbox's traffic token.
    pub fn take_traffic_token(&self, sandbox: &Sandbox, headers: &mut HeaderMap) -> bool {
        let given = headers.remove("e2b-traffic-access-token");
        given.is_some_and(|given| {
            given.as_bytes().ct_eq(self.traffic_token(sandbox).as_bytes()).into()
        })
    }

    /// It opens one workspace's files, for as long as the key does. It is `KEY.WORKSPACE.SIGNATURE`.
    pub fn volume_token(&self, key: &Key, workspace_id: &str) -> String {
        let names = format!("{}.{workspace_id}", key.lookup());
        format!("{names}.{}", self.signer.sign(&format!("volume:{names}")))
    }

    pub fn read_volume_token(&self, token: &str) -> Option<VolumeToken> {
        let (names, signature) = token.rsplit_once('.')?;
        let (lookup, id) = names
            .split_once('.')
            .filter(|_| self.signer.verifies(signature, &format!("volume:{names}")))?;
        let key = self.keys.read().get(lookup).filter(|key| !key.revoked)?.clone();
        Some(VolumeToken { key, workspace_id: id.into() })
    }

    pub fn preview_token(
        &self,
        sandbox: &Sandbox,
        number: u16,
        port: Port,
        expires_ms: Option<u64>,
    ) -> String {
        self.signer.sign_until(&preview_subject(sandbox, number, port), expires_ms)
    }

    pub fn preview_token_opens(
        &self,
        token: &str,
        sandbox: &Sandbox,
        number: u16,
        port: Port,
    ) -> bool {
        self.signer.verifies_at(token, &preview_subject(sandbox, number, port), unix_ms())
    }
}

fn subject(sandbox: &Sandbox) -> String {
    format!("{}:{}", sandbox.id, sandbox.read(|record| record.token_version))
}

fn preview_subject(sandbox: &Sandbox, number: u16, port: Port) -> String {
    format!("preview:{}:{number}:{}", sandbox.id, port.token_version)
}
