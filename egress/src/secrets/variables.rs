//! A sandbox's `env_vars`, as they are stored.
//!
//! They are sealed with a key of the team's, which is itself kept as a secret. So replacing the key
//! to the secrets touches no sandbox's record, whichever host owns that.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use simmer_protocol::Env;

use super::keyring::{self, Key};
use super::{HIDDEN, Secret, Vault};

/// Starts the label of a team's key. Hosts that each make one at the same moment do not clash.
const LABEL: &str = "variables ";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Variables {
    Plain(Env),
    /// The id of the key, and the sealed JSON.
    Sealed(String, String),
}

impl std::fmt::Debug for Variables {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Variables")
    }
}

impl Variables {
    pub fn needs_sealing(&self) -> bool {
        matches!(self, Self::Plain(env) if !env.is_empty())
    }
}

fn key_in(secret: &Secret) -> Option<Key> {
    hex::decode(&secret.value).ok()?.try_into().ok()
}

impl Vault {
    fn variables_key(&self, team_id: &str) -> Option<(String, Key)> {
        let (index, start) = (self.index.read(), format!("{HIDDEN}{LABEL}"));
        let (name, secret) = index.by_team.get(team_id)?.range(start.clone()..).next()?;
        Some((secret.record.id.clone(), key_in(secret).filter(|_| name.starts_with(&start))?))
    }

    pub async fn seal_variables(&self, team_id: &str, variables: &mut Variables) -> Result<()> {
        if !variables.needs_sealing() {
            return Ok(());
        }
        if self.variables_key(team_id).is_none() {
            let label = format!("{LABEL}{}", uuid::Uuid::new_v4());
            let kept = self.keep(team_id, &label, hex::encode(rand::random::<Key>())).await;
            kept.map_err(|error| match error {
                super::Error::Failed(cause) => cause,
                other => other.into(),
            })?;
        }
        let (id, key) = self.variables_key(team_id).context("the team's key has gone")?;
        let sealed = keyring::seal(&key, LABEL, &serde_json::to_string(variables)?)?;
        *variables = Variables::Sealed(id, sealed);
        Ok(())
    }

    pub fn open_variables(&self, variables: &Variables) -> Result<Env> {
        match variables {
            Variables::Plain(env) => Ok(env.clone()),
            Variables::Sealed(id, sealed) => {
                let key = self.by_id(id).and_then(|secret| key_in(&secret));
                let text = key.and_then(|key| keyring::unseal(&key, LABEL, sealed));
                Ok(serde_json::from_str(&text.context("cannot decrypt the sandbox's env_vars")?)?)
            }
        }
    }
}
