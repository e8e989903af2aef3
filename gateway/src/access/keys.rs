//! API keys. Only their hashes are kept; being random, they need no slow hash.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use simmer_common::Error;
use simmer_protocol::unix_ms;
use simmer_store::Document;
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;

use super::Access;
use super::teams::DEFAULT_TEAM;

/// The id of the key that `serve` is given.
const FIRST_KEY: &str = "first";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Key {
    pub id: String,
    pub team_id: String,
    pub name: String,
    pub admin: bool,
    pub revoked: bool,
    pub created_ms: u64,
    hash: String,
    /// Only the copy that `Access` holds is ever cancelled.
    #[serde(skip)]
    revocation: CancellationToken,
}

impl Document for Key {
    const TABLE: &'static str = "api_keys";

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        &self.team_id
    }
}

fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

pub fn generate_key() -> String {
    format!("simmer_{}", hex::encode(rand::random::<[u8; 24]>()))
}

impl Key {
    fn new(id: String, team_id: String, name: String, admin: bool, secret: &str) -> Self {
        let (hash, revocation) = (hash(secret), CancellationToken::new());
        Self { id, team_id, name, admin, revoked: false, created_ms: unix_ms(), hash, revocation }
    }

    pub(super) fn lookup(&self) -> String {
        self.hash.chars().take(32).collect()
    }
}

impl Access {
    pub fn find_key(&self, secret: &str) -> Option<Key> {
        let hash = hash(secret);
        let matches =
            |key: &&Key| bool::from(key.hash.as_bytes().ct_eq(hash.as_bytes())) && !key.revoked;
        self.keys.read().get(&hash[..32]).filter(matches).cloned()
    }

    /// Whether a key that was found earlier would still be.
    pub fn is_live(&self, key: &Key) -> bool {
        self.keys.read().get(&key.lookup()).is_some_and(|key| !key.revoked)
    }

    /// Gives a token that is cancelled once the key is revoked.
    pub fn revocation(&self, key: &Key) -> CancellationToken {
        self.keys.read().get(&key.lookup()).unwrap_or(key).revocation.clone()
    }

    /// Some versions of E2B's SDKs insist on a key that is `e2b_` and hexadecimal digits.
    pub fn decode_e2b_key(&self, text: &str) -> Option<String> {
        let secret = String::from_utf8(hex::decode(text.strip_prefix("e2b_")?).ok()?).ok()?;
        self.find_key(&secret).map(|_| secret)
    }

    /// The oldest is first.
    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.keys.read().values().cloned().collect();
        keys.sort_by(|a, b| (a.created_ms, &a.id).cmp(&(b.created_ms, &b.id)));
        keys
    }

    async fn save_key(&self, key: &Key) -> anyhow::Result<()> {
        self.store.put(key).await.map(|()| self.index_key(key))
    }

    pub(super) fn index_key(&self, key: &Key) {
        let (mut keys, mut key) = (self.keys.write(), key.clone());
        let id = key.id.clone();
        for (_, old) in keys.extract_if(|_, other| other.id == id) {
            match old.hash == key.hash {
                true => key.revocation = old.revocation,
                false => old.revocation.cancel(),
            }
        }
        if key.revoked {
            key.revocation.cancel();
        }
        keys.insert(key.lookup(), key);
    }

    /// A key that is known already stays as it is, revoked or not.
    pub(super) async fn set_first_key(
        &self,
        secret: &str,
        host: Option<&str>,
    ) -> anyhow::Result<()> {
        let (id, name) = match host {
            Some(name) => {
                (format!("host-{}", self.store.host_id()), format!("admin key of {name}"))
            }
            None => (FIRST_KEY.into(), "first admin key".into()),
        };
        let key = Key::new(id, DEFAULT_TEAM.into(), name, true, secret);
        if self.keys.read().contains_key(&key.lookup()) {
            return Ok(());
        }
        self.save_key(&key).await
    }

    /// Returns the key's secret too.
    pub async fn add_key(
        &self,
        team_id: String,
        name: String,
        admin: bool,
    ) -> Result<(Key, String), Error> {
        let _changing = self.changing.lock().await;
        self.team(&team_id)?;
        let secret = generate_key();
        let key = Key::new(uuid::Uuid::new_v4().to_string(), team_id, name, admin, &secret);
        self.save_key(&key).await?;
        Ok((key, secret))
    }

    pub(super) async fn revoke_keys_of(&self, team_id: &str) -> anyhow::Result<()> {
        for mut key in self.keys().into_iter().filter(|key| key.team_id == team_id && !key.revoked)
        {
            key.revoked = true;
            self.save_key(&key).await?;
        }
        Ok(())
    }

    pub async fn revoke_key(&self, id: &str) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        let keys = self.keys();
        let key = keys.iter().find(|key| key.id == id).ok_or_else(|| Error::no_such("key", id))?;
        if !keys.iter().any(|other| other.admin && !other.revoked && other.id != id) {
            return Err(Error::Conflict("this is the last admin key".into()));
        }
        Ok(self.save_key(&Key { revoked: true, ..key.clone() }).await?)
    }
}
