//! What an owner can change about a sandbox.

use std::collections::BTreeMap;

use simmer_egress::secrets::{Binding, Variables};
use simmer_egress::{HeaderRules, Policy};
use simmer_protocol::Env;

use super::expiry::ExpiryChange;
use super::ports::{Port, PortChange};
use super::sandbox::{Paused, Reason, Record};

/// `None` keeps a value, and `Some(None)` clears it.
#[derive(Debug, Clone, Default)]
pub struct Changes {
    pub name: Option<String>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<Env>,
    pub idle_pause_seconds: Option<Option<f64>>,
    pub timeout_seconds: Option<Option<u64>>,
    pub auto_delete_seconds: Option<Option<u64>>,
    pub expiry: Option<ExpiryChange>,
    pub rotate_token: bool,
    pub policy: Option<Policy>,
    pub headers: Option<Option<HeaderRules>>,
    pub host_mask: Option<String>,
    /// Each is under the name of its variable.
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
        if let Some(all) = &self.secrets {
            bound.clone_from(all);
        }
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
            if let Some(value) = change {
                field.clone_from(value);
            }
        }
        set(&mut record.name, &self.name);
        set(&mut record.metadata, &self.metadata);
        set(&mut record.env_vars, &self.env_vars.clone().map(Variables::Plain));
        set(&mut record.timers.idle_pause_seconds, &self.idle_pause_seconds);
        set(&mut record.timers.timeout_seconds, &self.timeout_seconds);
        set(&mut record.timers.auto_delete_seconds, &self.auto_delete_seconds);
        set(&mut record.network.policy, &self.policy);
        set(&mut record.network.headers, &self.headers);
        set(&mut record.ports.host_mask, &self.host_mask.clone().map(Some));
        set(&mut record.ports.private_by_default, &self.private_by_default);
        set(&mut record.ports.is_public_asked, &self.private_by_default.map(|is| !is));
        let port = |is_private| Port { is_private, is_public_asked: false, token_version: 0 };
        let others = self.other_ports_private.map(port);
        record.ports.others = others.or(record.ports.others);
        self.apply_secrets(&mut record.network.secrets);
        if let Some((number, change)) = self.port {
            record.ports.apply(number, change);
        }
        if let Some(change) = self.expiry {
            let is_held = record.is_held();
            change.apply(&mut record.timers.expiry, is_held);
        }
        record.token_version += u32::from(self.rotate_token);
        // A deletion timer that is set on a paused sandbox counts from now.
        if let (Some(Some(_)), Some(paused)) = (self.auto_delete_seconds, &mut record.paused) {
            *paused = Paused::now(if paused.reason == Reason::Asked {
                Reason::Asked
            } else {
                Reason::Idle
            });
        }
    }
}
