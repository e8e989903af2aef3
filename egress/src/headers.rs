//! Rules that set headers on a sandbox's HTTPS requests. A value may name secrets.

use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::Domain;
use crate::secrets::{Error, Secret, Variables, Vault, is_settable};

const MAX_HOSTS: usize = 64;
const MAX_BYTES: usize = 64 << 10;
/// Each may stand for 8 KiB, in every request.
const MAX_REFERENCES: usize = 16;
const REFERENCE: &str = "${e2b.secrets.";

pub type Headers = BTreeMap<String, String>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HeaderRules {
    team_id: String,
    hosts: Vec<Domain>,
    /// Each host's headers are under its name, as JSON. They are sealed, since a value may be a token.
    headers: Variables,
}

impl HeaderRules {
    pub async fn new(
        vault: &Vault,
        team_id: &str,
        by_host: Vec<(Domain, Headers)>,
    ) -> Result<Self, Error> {
        if let Some((name, _)) =
            by_host.iter().flat_map(|it| &it.1).find(|(name, value)| !is_settable(name, value))
        {
            return Err(Error::Invalid(format!("a rule cannot set the header {name:?} to that")));
        }
        let texts: BTreeMap<_, _> = by_host
            .iter()
            .map(|(host, it)| (host.as_str().into(), serde_json::json!(it).to_string()))
            .collect();
        if texts.len() > MAX_HOSTS || texts.values().map(String::len).sum::<usize>() > MAX_BYTES {
            return Err(Error::Invalid("rules may name 64 hosts, and hold 64 KiB".into()));
        }
        if texts.values().any(|text| text.matches(REFERENCE).count() > MAX_REFERENCES) {
            return Err(Error::Invalid(format!(
                "a host's rules may name secrets {MAX_REFERENCES} times"
            )));
        }
        let mut headers = Variables::Plain(texts);
        vault.seal_variables(team_id, &mut headers).await?;
        Ok(Self {
            team_id: team_id.into(),
            hosts: by_host.into_iter().map(|it| it.0).collect(),
            headers,
        })
    }

    /// An exact name wins, and then the longest wildcard.
    pub(crate) fn rule_for(&self, host: &str) -> Option<&str> {
        let matching = self.hosts.iter().filter(|it| it.matches(host)).map(Domain::as_str);
        matching.max_by_key(|rule| (*rule == host, rule.len()))
    }

    /// Returns the secrets that it put in.
    pub(crate) fn apply(
        &self,
        vault: &Vault,
        host: &str,
        request: &mut HeaderMap,
    ) -> Vec<Arc<Secret>> {
        let open = |rule| {
            serde_json::from_str::<Headers>(vault.open_variables(&self.headers).ok()?.get(rule)?)
                .ok()
        };
        let mut used = Vec::new();
        for (name, template) in self.rule_for(host).and_then(open).unwrap_or_default() {
            let Ok(name) = HeaderName::try_from(name) else { continue };
            let was_sent = request.remove(&name).is_some_and(|sent| sent == *template);
            if let Some((text, secrets)) = self.fill(vault, host, &template, was_sent)
                && let Ok(mut value) = HeaderValue::try_from(text)
            {
                value.set_sensitive(true);
                request.insert(name, value);
                used.extend(secrets);
            }
        }
        used
    }

    /// Gives `None` if a secret is missing or may not be used. An alias works only if the sandbox sent it.
    fn fill(
        &self,
        vault: &Vault,
        host: &str,
        template: &str,
        was_sent: bool,
    ) -> Option<(String, Vec<Arc<Secret>>)> {
        let mut parts = template.split(REFERENCE);
        let (mut text, mut secrets) = (parts.next()?.to_owned(), Vec::new());
        for part in parts {
            let (name, rest) = part.split_once('}')?;
            let by_name = vault
                .get(&self.team_id, name)
                .or_else(|_| vault.get(&self.team_id, &name.to_lowercase()));
            let by_alias = || {
                vault
                    .list(&self.team_id)
                    .into_iter()
                    .find(|it| was_sent && it.record.alias.as_deref() == Some(name))
            };
            let secret = by_name.ok().filter(|it| it.record.alias.is_none()).or_else(by_alias)?;
            // One that names hosts goes to no other, whatever a rule says.
            if !secret.record.hosts.is_empty() {
                secret.record.auth_for(host)?;
            }
            text.extend([&secret.value, rest]);
            secrets.push(secret);
        }
        Some((text, secrets))
    }
}
