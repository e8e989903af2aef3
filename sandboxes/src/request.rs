//! What a caller asks for when it makes a sandbox, and what it gets.

use std::sync::Arc;

use simmer_common::unix_us;
use simmer_egress::secrets::Variables;
use simmer_pool::{Activation, Owner};
use simmer_protocol::{Env, Language};

use crate::record::{Changes, NewMount, Record, Size, TemplateRef};
use crate::sandbox::Sandbox;

#[derive(Debug, Clone)]
pub enum Origin {
    /// `None` is the default template.
    Template(Option<String>),
    Snapshot(String),
}

#[derive(Debug, Clone)]
pub struct NewSandbox {
    pub origin: Origin,
    pub settings: Changes,
    pub tenant: Option<String>,
    pub size: Size,
    pub mounts: Vec<NewMount>,
    /// A key, and a digest of the request that used it.
    pub idempotency: Option<(String, String)>,
    /// What its first exec will run.
    pub language: Option<Language>,
}

impl NewSandbox {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            settings: Changes::default(),
            tenant: None,
            size: Size::default(),
            mounts: Vec::new(),
            idempotency: None,
            language: None,
        }
    }

    pub(crate) fn record(&self, id: String, owner: &Owner, template: TemplateRef) -> Record {
        let mut record = Record {
            id,
            team_id: owner.team_id.clone(),
            created_us: unix_us(),
            template,
            name: String::new(),
            tenant: self.tenant.clone(),
            metadata: Default::default(),
            env_vars: Variables::Plain(Env::new()),
            network: Default::default(),
            ports: Default::default(),
            timers: Default::default(),
            workspace: None,
            source_snapshot_id: None,
            idempotency: self.idempotency.clone(),
            token_version: 0,
            paused: None,
            warning: None,
            stored: None,
            is_archived: false,
            recovered_from_ms: None,
            oom_kills: Default::default(),
            was_bare: false,
            was_shut_off: false,
            woke_ms: None,
            size: self.size,
            mounts: Default::default(),
            next_mounts: None,
            services: Default::default(),
            schedules: Default::default(),
            hiding: Vec::new(),
            upgrade_at_wake: None,
            falls_back_to: None,
            generation: 0,
            events: Vec::new(),
            fence: 0,
        };
        self.settings.apply(&mut record);
        record
    }
}

pub struct Created {
    pub sandbox: Arc<Sandbox>,
    /// This is `None` if the tenant or the idempotency key had a sandbox already.
    pub activation: Option<Activation>,
}
