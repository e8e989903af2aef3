//! What is stored about a lasting sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use simmer_common::{Error, Result};
use simmer_egress::secrets::Variables;
use simmer_egress::{Egress, Rules};
use simmer_protocol::{Context, Env};
use simmer_runtime::Resources;
use simmer_snapshotter::{Blob, Catalog, HOST, InUse, Template};
use simmer_store::{Document, Listing, Owned};

use super::expiry::Expiry;
use super::ports::{MAX_PORTS, Ports};
use super::tags;
use crate::clock::unix_ms;

const MAX_SECRETS: usize = 32;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub team_id: String,
    pub created_us: u64,
    #[serde(rename = "pin")]
    pub template: TemplateRef,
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
    /// This is `None` until object storage has something that it could start from.
    #[serde(default)]
    pub stored: Option<Stored>,
    /// Whether object storage has all of the sandbox, and it has not run since.
    #[serde(default, rename = "is_away")]
    pub is_archived: bool,
    /// The time of the upload that it last had to go back to.
    #[serde(default)]
    pub recovered_from_ms: Option<u64>,
    #[serde(default)]
    pub oom_kills: OomKills,
    /// Whether it was stopped when it had no processes, so that the stop lost nothing.
    #[serde(default)]
    pub(crate) was_bare: bool,
    #[serde(skip)]
    pub(crate) fence: i64,
}

/// The template as it was when the sandbox was made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TemplateRef {
    #[serde(rename = "template")]
    pub key: String,
    pub version: String,
    pub resources: Resources,
    pub context: Context,
    #[serde(default)]
    pub claim_cmd: Option<String>,
    #[serde(skip)]
    pub(crate) in_use: InUse,
}

impl TemplateRef {
    /// Keeps the version from being collected. A reference that was read from the store needs this.
    pub fn hold(&mut self, catalog: &Catalog) {
        self.in_use = catalog.in_use(&self.key, &self.version);
    }
}

impl From<&Template> for TemplateRef {
    fn from(Template { version, image, settings, in_use, .. }: &Template) -> Self {
        Self {
            key: image.name.clone(),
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
    #[serde(rename = "lease")]
    pub expiry: Option<Expiry>,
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
    /// A call paused it, or a timeout that its owner set.
    Asked,
    /// The gateway shut down or crashed, or the host rebooted.
    Host,
    /// A drain found it active, so its next host wakes it.
    Moved,
}

impl Paused {
    pub fn now(reason: Reason) -> Self {
        Self { since_ms: unix_ms(), reason }
    }
}

/// What a sandbox starts from on a host that has none of its files.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stored {
    /// This is `None` for one that was still as its template is.
    pub files: Option<Blob>,
    /// It has all that was written before this.
    pub(crate) at_ms: u64,
    /// This is set if the upload has saved memory.
    pub fingerprint: Option<String>,
    /// The upload of its workspace that this memory fits.
    pub(crate) workspace: Option<Blob>,
    pub host: String,
}

impl Stored {
    pub(crate) fn from_template(at_ms: u64) -> Self {
        Self { at_ms, ..Self::default() }
    }

    /// When it was last uploaded.
    pub fn uploaded_ms(&self) -> Option<u64> {
        self.files.as_ref().map(|_| self.at_ms)
    }
}

/// A sandbox's processes that were killed for memory.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct OomKills {
    /// These were killed before it last started from its files, which sets its own count back.
    earlier: u64,
    counted: u64,
}

impl OomKills {
    pub fn total(self) -> u64 {
        self.earlier.saturating_add(self.counted)
    }

    pub(crate) fn note(&mut self, count: u64) {
        self.counted = self.counted.max(count);
    }

    pub(crate) fn start_again(&mut self) {
        *self = Self { earlier: self.total(), counted: 0 };
    }
}

impl Record {
    /// Gives what its programs get unless they say otherwise.
    pub(crate) fn context(&self, egress: &Egress) -> Result<Context> {
        let mut context = self.template.context.clone();
        context.env.extend(egress.vault.open_variables(&self.env_vars)?);
        egress.equip(&mut context, &self.network);
        Ok(context)
    }

    /// Checks the limits that depend on more than one change.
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
    pub fn is_bound(&self) -> bool {
        self.template.key == HOST
    }

    pub fn can_move(&self) -> bool {
        !self.is_bound() && self.stored.is_some()
    }

    /// Whether it is paused because its owner wanted that, and not by the gateway's choice.
    pub fn is_held(&self) -> bool {
        self.paused.is_some_and(|paused| paused.reason == Reason::Asked)
    }

    pub(crate) fn running_expiry(&self) -> Option<Expiry> {
        self.timers.expiry.filter(|_| !self.is_held())
    }

    pub(crate) fn held_expiry(&self) -> Option<Expiry> {
        self.timers.expiry.filter(|_| self.is_held())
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

impl Owned for Record {
    fn fence(&self) -> i64 {
        self.fence
    }

    fn set_fence(&mut self, fence: i64) {
        self.fence = fence;
    }

    fn listing(&self) -> Listing {
        let TemplateRef { key, version, .. } = &self.template;
        let mut tags = vec![tags::template(key), tags::version(key, version)];
        tags.extend(self.workspace.as_deref().map(tags::workspace));
        tags.extend(self.network.secrets.values().map(|bound| tags::secret(&bound.secret_id)));
        tags.extend(self.metadata.iter().map(|(key, value)| tags::metadata(key, value)));
        let expiry = self.running_expiry().map(|expiry| expiry.until_ms);
        let due = [expiry, self.auto_delete_at_ms(), self.was_moved().then_some(0)];
        Listing {
            created_us: self.created_us,
            once: self.idempotency.as_ref().map(|(key, _)| key.clone()),
            is_paused: self.paused.is_some(),
            due_ms: due.into_iter().flatten().min().filter(|_| self.can_move()),
            tags,
        }
    }
}
