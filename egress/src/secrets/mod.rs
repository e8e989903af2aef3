//! Teams' secrets: sealed in the store, and open in memory so that a request never waits for one.

mod auth;
mod keyring;
mod providers;
mod rotation;
mod variables;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use simmer_protocol::unix_ms;
use simmer_store::Store;

pub(crate) use self::auth::is_settable;
pub use self::auth::{Auth, Kind};
use self::keyring::Keyring;
pub use self::keyring::create_key_file;
use self::providers::provider;
pub use self::providers::{Provider, providers};
pub use self::variables::Variables;
use crate::Domain;

const MAX_VALUE: usize = 8192;
const MAX_HOSTS: usize = 64;
const MAX_SECRETS: usize = 1000;
/// Starts the names of what the gateway keeps for a team, which no route shows.
const HIDDEN: char = '.';
const AUTHORITY: &str = "egress_authority";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no secret {0:?}")]
    NotFound(String),
    #[error("the secret {0:?} exists")]
    Exists(String),
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub team_id: String,
    pub name: String,
    pub provider: Option<String>,
    pub hosts: Vec<Domain>,
    pub auth: Auth,
    pub created_ms: u64,
    pub updated_ms: u64,
    /// How often its value has been replaced.
    #[serde(default)]
    pub rotations: u32,
    #[serde(default)]
    pub metadata: BTreeMap<String, String>,
    /// If it has this, a header rule must give it in place of the name.
    #[serde(default)]
    pub alias: Option<String>,
    sealed: String,
}

impl Record {
    fn new(team_id: &str, name: String) -> Self {
        let (id, now) = (uuid::Uuid::new_v4().to_string(), unix_ms());
        let (provider, hosts, auth, sealed, rotations, metadata, alias) = Default::default();
        Self {
            id,
            team_id: team_id.into(),
            name,
            provider,
            hosts,
            auth,
            created_ms: now,
            updated_ms: now,
            sealed,
            rotations,
            metadata,
            alias,
        }
    }

    pub(crate) fn auth_for(&self, host: &str) -> Option<&Auth> {
        self.auth.for_host(host).filter(|_| self.hosts.iter().any(|domain| domain.matches(host)))
    }
}

simmer_store::named_document!(Record, "secrets");

/// Has no `Debug`, and no way to read the value from outside this crate.
pub struct Secret {
    pub record: Record,
    pub(crate) value: String,
}

pub struct NewSecret {
    pub name: String,
    pub value: String,
    pub provider: Option<String>,
    pub hosts: Option<Vec<Domain>>,
    pub auth: Option<Auth>,
}

/// A secret as one sandbox knows it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub secret_id: String,
    pub secret_name: String,
    pub(crate) stand_in: String,
}

#[derive(Default)]
struct Index {
    by_id: HashMap<String, Arc<Secret>>,
    by_team: HashMap<String, BTreeMap<String, Arc<Secret>>>,
}

pub struct Vault {
    store: Store,
    index: RwLock<Index>,
    /// This is held for every change.
    keyring: tokio::sync::Mutex<Keyring>,
}

fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(message.into())) }
}

/// A key pasted with its line's end is the same key.
fn checked_value(value: &str) -> Result<String> {
    let value = value.trim();
    require((1..=MAX_VALUE).contains(&value.len()), "value must be 1 to 8192 bytes")?;
    require(
        !value.contains(char::is_control),
        "value has a control character, which no header can hold",
    )?;
    Ok(value.into())
}

impl Vault {
    pub(crate) async fn open(store: Store, key_file: PathBuf) -> anyhow::Result<Self> {
        let (mut keyring, records) = (Keyring::read(key_file)?, store.all::<Record>().await?);
        if keyring.is_empty() && records.is_empty() {
            keyring.add_key()?;
        }
        let open = |record: Record| {
            Ok(Secret { value: keyring.unseal(&record.id, &record.sealed)?, record })
        };
        let secrets = records.into_iter().map(open).collect::<anyhow::Result<Vec<_>>>()?;
        let vault = Self { store, index: RwLock::default(), keyring: keyring.into() };
        secrets.into_iter().for_each(|secret| drop(vault.index(secret)));
        Ok(vault)
    }

    /// The stored authority, or else a new one. If its key is lost, so were all the secrets.
    pub(crate) async fn authority(
        &self,
        create: impl Fn() -> anyhow::Result<String>,
    ) -> anyhow::Result<String> {
        let keyring = self.keyring.lock().await;
        let stored =
            self.store.setting_or(AUTHORITY, || keyring.seal(AUTHORITY, &create()?)).await?;
        if let Ok(authority) = keyring.unseal(AUTHORITY, &stored) {
            return Ok(authority);
        }
        let authority = create()?;
        self.store.set_setting(AUTHORITY, &keyring.seal(AUTHORITY, &authority)?).await?;
        Ok(authority)
    }

    fn index(&self, secret: Secret) -> Arc<Secret> {
        let (secret, mut index) = (Arc::new(secret), self.index.write());
        let Record { id, team_id, name, .. } = secret.record.clone();
        index.by_id.insert(id, secret.clone());
        index.by_team.entry(team_id).or_default().insert(name, secret.clone());
        secret
    }

    async fn save(&self, keyring: &Keyring, record: Record, value: String) -> Result<Arc<Secret>> {
        let record = Record { sealed: keyring.seal(&record.id, &value)?, ..record };
        self.store.put(&record).await?;
        Ok(self.index(Secret { record, value }))
    }

    pub fn by_id(&self, id: &str) -> Option<Arc<Secret>> {
        self.index.read().by_id.get(id).cloned()
    }

    pub fn get(&self, team_id: &str, name: &str) -> Result<Arc<Secret>> {
        let found = self.index.read().by_team.get(team_id).and_then(|team| team.get(name).cloned());
        let found = found.filter(|_| !name.starts_with(HIDDEN));
        found.ok_or_else(|| Error::NotFound(name[..name.floor_char_boundary(256)].into()))
    }

    /// They are sorted by name.
    pub fn list(&self, team_id: &str) -> Vec<Arc<Secret>> {
        self.index
            .read()
            .by_team
            .get(team_id)
            .into_iter()
            .flat_map(BTreeMap::values)
            .filter(|secret| !secret.record.name.starts_with(HIDDEN))
            .cloned()
            .collect()
    }

    pub async fn create(&self, team_id: &str, new: NewSecret) -> Result<Arc<Secret>> {
        let NewSecret { name, value, provider: preset, hosts, auth } = new;
        let (hosts, auth) = match (&preset, hosts, auth) {
            (Some(name), None, None) => {
                let unknown = || Error::Invalid(format!("there is no provider {name:?}"));
                provider(name)
                    .map(|found| (found.hosts.clone(), found.auth.clone()))
                    .ok_or_else(unknown)?
            }
            (None, hosts, Some(auth)) => (hosts.unwrap_or_else(|| auth.hosts()), auth),
            _ => return Err(Error::Invalid("give either provider, or hosts with auth".into())),
        };
        auth.check().map_err(Error::Invalid)?;
        require((1..=MAX_HOSTS).contains(&hosts.len()), "hosts must name 1 to 64 domains")?;
        self.add(Record { provider: preset, hosts, auth, ..Record::new(team_id, name) }, &value)
            .await
    }

    /// Creates one that names no hosts, and so is used only by header rules.
    pub async fn create_for_rules(
        &self,
        team_id: &str,
        name: String,
        value: &str,
        metadata: BTreeMap<String, String>,
        has_alias: bool,
    ) -> Result<Arc<Secret>> {
        let alias = has_alias.then(|| format!("v2.{}", hex::encode(rand::random::<[u8; 16]>())));
        self.add(Record { metadata, alias, ..Record::new(team_id, name) }, value).await
    }

    async fn add(&self, record: Record, value: &str) -> Result<Arc<Secret>> {
        let Record { team_id, name, .. } = &record;
        let is_name = (1..=128).contains(&name.len())
            && !name.starts_with(HIDDEN)
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        require(
            is_name,
            "name must be 1 to 128 letters, digits, '.', '_' and '-', and not start with '.'",
        )?;
        let (value, keyring) = (checked_value(value)?, self.keyring.lock().await);
        if self.get(team_id, name).is_ok() {
            return Err(Error::Exists(record.name));
        }
        require(self.list(team_id).len() < MAX_SECRETS, "a team may have 1000 secrets")?;
        self.save(&keyring, record, value).await
    }

    fn hidden(&self, team_id: &str, label: &str) -> Option<Arc<Secret>> {
        self.index.read().by_team.get(team_id)?.get(&format!("{HIDDEN}{label}")).cloned()
    }

    /// Stores a value that is for the gateway's own use.
    pub async fn keep(&self, team_id: &str, label: &str, value: String) -> Result<()> {
        let (keyring, old) = (self.keyring.lock().await, self.hidden(team_id, label));
        let record = old.map_or_else(
            || Record::new(team_id, format!("{HIDDEN}{label}")),
            |old| old.record.clone(),
        );
        self.save(&keyring, record, value).await.map(drop)
    }

    pub fn kept(&self, team_id: &str, label: &str) -> Option<String> {
        self.hidden(team_id, label).map(|secret| secret.value.clone())
    }

    pub async fn discard(&self, team_id: &str, label: &str) -> Result<()> {
        let Some(secret) = self.hidden(team_id, label) else { return Ok(()) };
        self.remove(&secret.record).await
    }

    pub async fn set_value(
        &self,
        team_id: &str,
        name: &str,
        value: &str,
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<Arc<Secret>> {
        let keyring = self.keyring.lock().await;
        let old = self.get(team_id, name)?.record.clone();
        let (rotations, metadata) = (old.rotations + 1, metadata.unwrap_or(old.metadata));
        let record = Record { updated_ms: unix_ms(), rotations, metadata, ..old };
        self.save(&keyring, record, checked_value(value)?).await
    }

    pub async fn delete(&self, team_id: &str, name: &str) -> Result<()> {
        self.remove(&self.get(team_id, name)?.record).await
    }

    async fn remove(&self, Record { id, .. }: &Record) -> Result<()> {
        let _changing = self.keyring.lock().await;
        Ok(self.store.delete::<Record>(id).await.map(|()| self.unindex(id))?)
    }

    fn unindex(&self, id: &str) {
        let index = &mut *self.index.write();
        let team =
            index.by_id.remove(id).and_then(|gone| index.by_team.get_mut(&gone.record.team_id));
        // It is found by id, since another host may have given its name to a new one.
        if let Some(team) = team {
            team.retain(|_, secret| secret.record.id != id);
        }
    }

    /// Reads again a secret that some host has changed.
    pub async fn refresh(&self, id: &str) -> anyhow::Result<()> {
        let keyring = self.keyring.lock().await;
        match self.store.get::<Record>(id).await? {
            Some(record) => {
                drop(self.index(Secret { value: keyring.unseal(id, &record.sealed)?, record }))
            }
            None => self.unindex(id),
        }
        Ok(())
    }

    /// Gives a binding with a new placeholder.
    pub fn bind(&self, team_id: &str, name: &str) -> Result<Binding> {
        let secret = self.get(team_id, name)?;
        let preset = secret.record.provider.as_deref().and_then(provider);
        let prefix = preset.map_or("", |preset| preset.prefix);
        let stand_in = format!("{prefix}simmer{}", hex::encode(rand::random::<[u8; 20]>()));
        Ok(Binding { secret_id: secret.record.id.clone(), secret_name: name.into(), stand_in })
    }
}
