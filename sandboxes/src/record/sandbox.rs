//! What is stored about a lasting sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use simmer_common::{Error, Result};
use simmer_egress::secrets::Variables;
use simmer_egress::{Egress, Rules};
use simmer_protocol::{Context, Env};
use simmer_runtime::Resources;
use simmer_snapshotter::{Blob, Catalog, HOST, InUse, Template, with_tag};
use simmer_store::{AuditEntry, Document, Event, Listing, Owned, SandboxNames};

use super::expiry::Expiry;
use super::ports::{MAX_PORTS, Port, Ports, VIEWER_PORT};
use super::{EventKind, Mounts, Schedule, Services, Size, Snapshot, tags};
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
    /// Whether its owner's pause ended its processes, so that traffic would find no server.
    #[serde(default)]
    pub(crate) was_shut_off: bool,
    /// When it last woke.
    #[serde(default)]
    pub(crate) woke_ms: Option<u64>,
    /// What is in effect is in `template.resources`. The rest waits for a start from files.
    #[serde(default)]
    pub size: Size,
    #[serde(default)]
    pub mounts: Mounts,
    /// These take the place of `mounts` at the next start from files.
    #[serde(default)]
    pub next_mounts: Option<Mounts>,
    #[serde(default)]
    pub services: Services,
    #[serde(default)]
    pub schedules: BTreeMap<String, Schedule>,
    /// Its files that hid changed ones of the template, as of its last upgrade.
    #[serde(default)]
    pub(crate) hiding: Vec<String>,
    #[serde(default)]
    pub upgrade_at_wake: Option<Upgrade>,
    /// While this names a snapshot, the sandbox's files are in doubt, and a crash brings it back to that.
    #[serde(default)]
    pub(crate) falls_back_to: Option<String>,
    /// It counts changes of template, size and mounts, none of which memory that was saved before fits.
    #[serde(default)]
    pub(crate) generation: u32,
    /// They are not stored yet.
    #[serde(skip)]
    pub(crate) events: Vec<Event>,
    #[serde(skip)]
    pub(crate) fence: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Upgrade {
    /// The tagged key of the template to whose newest version the sandbox moves.
    pub template: String,
    /// Under these paths, files of its own give way to the template's changed ones.
    pub drop: Vec<String>,
}

/// The template as it was when the sandbox was made, or last upgraded.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TemplateRef {
    #[serde(rename = "template")]
    pub key: String,
    pub version: String,
    /// An upgrade goes to the version that this tag has by then.
    #[serde(default)]
    pub tag: Option<String>,
    pub resources: Resources,
    pub context: Context,
    #[serde(default)]
    pub claim_cmd: Option<String>,
    #[serde(default)]
    pub start_cmd: Option<String>,
    #[serde(skip)]
    pub(crate) in_use: InUse,
}

impl TemplateRef {
    pub fn tagged_key(&self) -> String {
        with_tag(&self.key, self.tag.as_deref())
    }

    /// Keeps the version from being collected. A reference that was read from the store needs this.
    pub fn hold(&mut self, catalog: &Catalog) {
        self.in_use = catalog.in_use(&self.key, &self.version);
    }
}

impl From<&Template> for TemplateRef {
    fn from(Template { version, tag, image, settings, in_use, .. }: &Template) -> Self {
        Self {
            key: image.name.clone(),
            version: version.clone(),
            tag: tag.clone(),
            resources: image.resources,
            context: image.prestart.context.clone(),
            claim_cmd: settings.claim_cmd.clone(),
            start_cmd: settings.start_cmd.clone(),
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

impl Reason {
    /// This is what an event calls it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Asked => "requested",
            Self::Host => "shutdown",
            Self::Moved => "moved",
        }
    }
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
    /// The record's, when the files were copied.
    #[serde(default)]
    pub(crate) generation: u32,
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

    /// Returns whether that is more than before.
    fn note(&mut self, count: u64) -> bool {
        let before = self.counted;
        self.counted = before.max(count);
        count > before
    }

    pub(crate) fn start_again(&mut self) {
        *self = Self { earlier: self.total(), counted: 0 };
    }
}

impl Record {
    /// Whether the port may be a desktop's viewer, which has no password and gives the whole desktop away.
    pub fn is_viewer(&self, port: u16) -> bool {
        port == VIEWER_PORT && self.template.context.env.contains_key("DISPLAY")
    }

    pub(crate) fn port(&self, number: u16) -> Option<Port> {
        let guard = |it: Port| Port { is_private: it.is_private || self.is_viewer(number), ..it };
        self.ports.published.get(&number).copied().or(self.ports.others.map(guard))
    }

    pub fn names(&self) -> SandboxNames {
        let name = Some(self.name.clone()).filter(|name| !name.is_empty());
        SandboxNames { id: self.id.clone(), tenant: self.tenant.clone(), name }
    }

    /// Gives the audit log's entry for something that the gateway has done to it unasked.
    pub(crate) fn gateway_entry(&self, action: String, status: u16) -> AuditEntry {
        let entry = AuditEntry::new(&self.team_id, "gateway", action, status);
        AuditEntry { target: Some(self.id.clone()), sandbox: Some(self.names()), ..entry }
    }

    /// Gives what its programs get unless they say otherwise.
    pub(crate) fn context(&self, egress: &Egress) -> Result<Context> {
        let mut context = self.template.context.clone();
        context.env.extend(egress.vault.open_variables(&self.env_vars)?);
        egress.equip(&mut context, &self.network);
        Ok(context)
    }

    /// Gives the size that it has, or will have once it has started from its files.
    pub fn resources(&self) -> Resources {
        self.size.over_disk(self.template.resources, self.template.resources.disk_mib)
    }

    pub fn wanted_mounts(&self) -> &Mounts {
        self.next_mounts.as_ref().unwrap_or(&self.mounts)
    }

    /// Names the settings that wait for a restart.
    pub fn after_restart(&self) -> Vec<&'static str> {
        let (now, wanted) = (self.template.resources, self.resources());
        let all = [
            ("vcpu", now.vcpu != wanted.vcpu),
            ("memory_mib", now.memory_mib != wanted.memory_mib),
            ("disk_mib", now.disk_mib != wanted.disk_mib),
            ("mounts", self.next_mounts.is_some()),
        ];
        all.into_iter().filter_map(|(name, waits)| waits.then_some(name)).collect()
    }

    /// Makes it fit a snapshot's files and memory. The size and mounts that its owner wants wait for a restart.
    pub(crate) fn go_back_to(&mut self, snapshot: &Snapshot) {
        self.next_mounts = Some(self.wanted_mounts().clone()).filter(|it| *it != snapshot.mounts);
        (self.template, self.mounts) = (snapshot.template.clone(), snapshot.mounts.clone());
        self.falls_back_to = None;
        self.generation += 1;
    }

    /// Takes the agent's count. Returns whether that makes an event, which a burst of kills does once.
    pub(crate) fn note_oom_kills(&mut self, count: u64) -> bool {
        let kind = EventKind::OutOfMemory;
        let is_news =
            self.oom_kills.note(count) && !self.events.iter().any(|it| it.kind == kind.name());
        if is_news {
            let memory_mib = self.template.resources.memory_mib;
            self.add_event(
                kind,
                json!({"oom_kills": self.oom_kills.total(), "memory_mib": memory_mib}),
            );
        }
        is_news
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
        let expiry = self.timers.expiry.filter(|_| self.is_held())?;
        Some(Expiry { wakes_on_call: expiry.wakes_on_call && !self.was_shut_off, ..expiry })
    }

    /// Whether it was running a service that must not wait for a call.
    pub(crate) fn has_worker(&self) -> bool {
        self.paused.is_none() && self.services.all.values().any(|service| service.keep_awake)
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

    fn events(&self) -> &[Event] {
        &self.events
    }

    fn listing(&self) -> Listing {
        let TemplateRef { key, version, .. } = &self.template;
        let mut tags = vec![tags::template(key), tags::version(key, version)];
        tags.extend(self.workspace.as_deref().map(tags::workspace));
        tags.extend(self.network.secrets.values().map(|bound| tags::secret(&bound.secret_id)));
        tags.extend(self.metadata.iter().map(|(key, value)| tags::metadata(key, value)));
        let expiry = self.running_expiry().map(|expiry| expiry.until_ms);
        let schedule = self.schedules.values().filter_map(|it| it.next_ms).min();
        let due = [
            expiry,
            schedule,
            self.auto_delete_at_ms(),
            (self.was_moved() || self.has_worker()).then_some(0),
        ];
        Listing {
            created_us: self.created_us,
            once: self.idempotency.as_ref().map(|(key, _)| key.clone()),
            is_paused: self.paused.is_some(),
            due_ms: due.into_iter().flatten().min().filter(|_| self.can_move()),
            tags,
        }
    }
}
