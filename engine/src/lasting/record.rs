//! What is stored about a lasting sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use simmer_egress::secrets::{Binding, Variables};
use simmer_egress::{Egress, Policy, Rules};
use simmer_protocol::unix_ms;
use simmer_protocol::{Context, Env};
use simmer_runtime::Resources;
use simmer_snapshotter::{HOST, InUse, Template};
use simmer_store::{Document, Listing, Owned};

use super::activity::OomKills;
use super::ports::{MAX_PORTS, PortChange, Ports};
use crate::hosts::tag;
use crate::stored::Stored;
use crate::{Error, Result};

const MAX_SECRETS: usize = 32;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub team_id: String,
    pub created_us: u64,
    pub pin: Pin,
    pub name: String,
    pub tenant: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub env_vars: Variables,
    #[serde(default)]
    pub network: Rules,
    #[serde(default)]
    pub ports: Ports,
    pub timers: Timers,
    pub workspace: Option<String>,
    pub source_snapshot_id: Option<String>,
    /// The create's `Idempotency-Key`, and a digest of its request.
    pub idempotency: Option<(String, String)>,
    pub token_version: u32,
    /// After a crash this can lag the sandbox, which is then the one to believe.
    pub paused: Option<Paused>,
    pub warning: Option<String>,
    /// `None` until object storage has something that it could start from.
    #[serde(default)]
    pub stored: Option<Stored>,
    /// Whether that is all of it, and it has not run since.
    #[serde(default)]
    pub is_away: bool,
    /// The time of the upload that it last had to go back to.
    #[serde(default)]
    pub recovered_from_ms: Option<u64>,
    #[serde(default)]
    pub oom_kills: OomKills,
    #[serde(skip)]
    pub(crate) fence: i64,
}

/// The template as it was when the sandbox was made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pin {
    pub template: String,
    pub version: String,
    pub resources: Resources,
    pub context: Context,
    #[serde(default)]
    pub claim_cmd: Option<String>,
    #[serde(skip)]
    pub(crate) in_use: InUse,
}

impl From<&Template> for Pin {
    fn from(Template { version, image, settings, in_use, .. }: &Template) -> Self {
        Self {
            template: image.name.clone(),
            version: version.clone(),
            resources: image.resources,
            context: image.prestart.context.clone(),
            claim_cmd: settings.claim_cmd.clone(),
            in_use: in_use.clone(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Timers {
    pub idle_pause_seconds: Option<f64>,
    pub timeout_seconds: Option<u64>,
    pub auto_delete_seconds: Option<u64>,
    pub lease: Option<super::Lease>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Paused {
    pub since_ms: u64,
    pub reason: Reason,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Idle,
    /// By a call, or by `timeout_seconds`.
    Asked,
    /// A shutdown, a reboot or a crash.
    Host,
    /// A drain found it active, so its next host wakes it.
    Moved,
}

impl Paused {
    pub fn now(reason: Reason) -> Self {
        Self { since_ms: unix_ms(), reason }
    }
}

impl Record {
    /// What its programs get unless they say otherwise.
    pub(crate) fn context(&self, egress: &Egress) -> Result<Context> {
        let mut context = self.pin.context.clone();
        context.env.extend(egress.vault.open_variables(&self.env_vars)?);
        egress.equip(&mut context, &self.network);
        Ok(context)
    }

    /// The limits that depend on more than one change.
    pub(crate) fn check(&self, egress: &Egress) -> Result<()> {
        check_secrets(&self.network, &egress.vault.open_variables(&self.env_vars)?)?;
        match self.ports.published.len() {
            0..=MAX_PORTS => Ok(()),
            _ => Err(Error::Invalid(format!("a sandbox may publish {MAX_PORTS} ports"))),
        }
    }

    /// The host's own troubles never start the clock.
    pub fn auto_delete_at_ms(&self) -> Option<u64> {
        let paused = self.paused.filter(|it| matches!(it.reason, Reason::Idle | Reason::Asked))?;
        Some(paused.since_ms + self.timers.auto_delete_seconds? * 1000)
    }

    /// Whether its template is a view of this host's files.
    pub(crate) fn is_bound(&self) -> bool {
        self.pin.template == HOST
    }

    pub(crate) fn can_move(&self) -> bool {
        !self.is_bound() && self.stored.is_some()
    }

    pub(crate) fn was_moved(&self) -> bool {
        self.paused.is_some_and(|paused| paused.reason == Reason::Moved)
    }

    pub(crate) fn idle_limit(&self, default: Option<Duration>) -> Option<Duration> {
        match self.timers.idle_pause_seconds {
            Some(seconds) => {
                Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero())
            }
            // Its owner did not ask for idle pauses, and one would lead to its deletion.
            None if self.tenant.is_none() && self.timers.auto_delete_seconds.is_some() => None,
            None => default,
        }
    }
}

pub fn check_secrets(network: &Rules, env: &Env) -> Result<()> {
    if let Some(name) = network.secrets.keys().find(|name| env.contains_key(*name)) {
        return Err(Error::Invalid(format!("{name:?} is both a secret and a plain variable")));
    }
    match network.secrets.len() {
        0..=MAX_SECRETS => Ok(()),
        _ => Err(Error::Invalid(format!("a sandbox may have {MAX_SECRETS} secrets"))),
    }
}

impl Document for Record {
    const TABLE: &'static str = "sandboxes";

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        &self.team_id
    }

    fn unique_name(&self) -> Option<&str> {
        self.tenant.as_deref()
    }
}

pub(crate) fn metadata_tag(key: &str, value: &str) -> String {
    tag("metadata", &serde_json::json!([key, value]).to_string())
}

pub(crate) fn version_tag(template: &str, version: &str) -> String {
    tag("version", &format!("{template} {version}"))
}

impl Owned for Record {
    fn fence(&self) -> i64 {
        self.fence
    }

    fn set_fence(&mut self, fence: i64) {
        self.fence = fence;
    }

    fn listing(&self) -> Listing {
        let Pin { template, version, .. } = &self.pin;
        let mut tags = vec![tag("template", template), version_tag(template, version)];
        tags.extend(self.workspace.iter().map(|name| tag("workspace", name)));
        tags.extend(self.network.secrets.values().map(|bound| tag("secret", &bound.secret_id)));
        tags.extend(self.metadata.iter().map(|(key, value)| metadata_tag(key, value)));
        let lease = self.timers.lease.filter(|_| !self.is_held()).map(|lease| lease.until_ms);
        let due = [lease, self.auto_delete_at_ms(), self.was_moved().then_some(0)];
        Listing {
            created_us: self.created_us,
            once: self.idempotency.as_ref().map(|(key, _)| key.clone()),
            is_paused: self.paused.is_some(),
            due_ms: due.into_iter().flatten().min().filter(|_| self.can_move()),
            tags,
        }
    }
}

/// `None` keeps a value, and `Some(None)` clears it.
#[derive(Debug, Clone, Default)]
pub struct Changes {
    pub name: Option<String>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<Env>,
    pub idle_pause_seconds: Option<Option<f64>>,
    pub timeout_seconds: Option<Option<u64>>,
    pub auto_delete_seconds: Option<Option<u64>>,
    pub lease: Option<super::LeaseChange>,
    pub rotate_token: bool,
    pub policy: Option<Policy>,
    /// By variable.
    pub secrets: Option<BTreeMap<String, Binding>>,
    /// Binds one variable, or with `None` unbinds it.
    pub secret: Option<(String, Option<Binding>)>,
    pub private_by_default: Option<bool>,
    /// Opens every port that is not published.
    pub other_ports_private: Option<bool>,
    pub port: Option<(u16, PortChange)>,
}

impl Changes {
    /// A variable that keeps its secret keeps its stand-in, which running programs hold.
    fn apply_secrets(&self, bound: &mut BTreeMap<String, Binding>) {
        let before = bound.clone();
        self.secrets.iter().for_each(|all| bound.clone_from(all));
        match self.secret.clone() {
            Some((name, Some(binding))) => drop(bound.insert(name, binding)),
            Some((name, None)) => drop(bound.remove(&name)),
            None => {}
        }
        for (name, old) in before {
            if let Some(new) = bound.get_mut(&name).filter(|new| new.secret_id == old.secret_id) {
                *new = old;
            }
        }
    }

    pub(crate) fn apply(&self, record: &mut Record) {
        fn set<T: Clone>(field: &mut T, change: &Option<T>) {
            change.iter().for_each(|value| field.clone_from(value));
        }
        set(&mut record.name, &self.name);
        set(&mut record.metadata, &self.metadata);
        set(&mut record.env_vars, &self.env_vars.clone().map(Variables::Plain));
        set(&mut record.timers.idle_pause_seconds, &self.idle_pause_seconds);
        set(&mut record.timers.timeout_seconds, &self.timeout_seconds);
        set(&mut record.timers.auto_delete_seconds, &self.auto_delete_seconds);
        set(&mut record.network.policy, &self.policy);
        set(&mut record.ports.private_by_default, &self.private_by_default);
        set(&mut record.ports.is_public_asked, &self.private_by_default.map(|is| !is));
        let port =
            |is_private| super::Port { is_private, is_public_asked: false, token_version: 0 };
        let others = self.other_ports_private.map(port);
        record.ports.others = others.or(record.ports.others);
        self.apply_secrets(&mut record.network.secrets);
        self.port.iter().for_each(|(number, change)| record.ports.apply(*number, *change));
        self.lease.inspect(|change| change.apply(record));
        record.token_version += u32::from(self.rotate_token);
        // Set on a paused sandbox, it counts from now.
        if let (Some(Some(_)), Some(paused)) = (self.auto_delete_seconds, &mut record.paused) {
            *paused = Paused::now(if paused.reason == Reason::Asked {
                Reason::Asked
            } else {
                Reason::Idle
            });
        }
    }
}
