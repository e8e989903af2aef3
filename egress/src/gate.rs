//! One sandbox's rules, and what they allow.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use simmer_protocol::unix_ms;
use simmer_store::NetworkEntry;
use tokio::sync::watch;

use crate::dialer::CLOSED;
use crate::policy::Target;
use crate::secrets::{Binding, Secret};
use crate::traffic::Traffic;
use crate::{Egress, HeaderRules, Policy, Refusal};

const MAX_LOOKED_UP: usize = 4096;
const LOG_BURST: f64 = 1000.0;
const LOG_PER_SECOND: f64 = 100.0;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub policy: Policy,
    /// Each is under the name of its variable.
    pub secrets: BTreeMap<String, Binding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<HeaderRules>,
}

impl Rules {
    /// Whether the gateway reads some of the sandbox's HTTPS.
    pub(crate) fn ends_tls(&self) -> bool {
        !self.secrets.is_empty() || self.headers.is_some()
    }
}

pub struct Gate {
    pub(crate) egress: Arc<Egress>,
    pub(crate) rules: watch::Sender<Arc<Rules>>,
    pub(crate) traffic: Arc<Traffic>,
    sandbox_id: String,
    /// Nobody can ask for the connections of a sandbox that has no record.
    logs_connections: bool,
    /// The name that the sandbox last looked up to get each address.
    looked_up: Mutex<HashMap<IpAddr, String>>,
    /// Token buckets for connections and for requests: what was left, and when.
    log_allowance: Mutex<[(f64, Instant); 2]>,
}

/// A way to a destination that every rule allows.
pub(crate) struct Route {
    pub target: Target,
    pub rule: Option<String>,
}

impl Gate {
    pub fn new(
        egress: &Arc<Egress>,
        sandbox_id: &str,
        rules: Rules,
        is_lasting: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            egress: egress.clone(),
            rules: watch::Sender::new(rules.into()),
            traffic: Arc::default(),
            sandbox_id: sandbox_id.into(),
            logs_connections: is_lasting,
            looked_up: Mutex::default(),
            log_allowance: Mutex::new([(LOG_BURST, Instant::now()); 2]),
        })
    }

    /// This also cuts the connections that they forbid.
    pub fn set_rules(&self, rules: &Rules) {
        if *self.rules() != *rules {
            self.rules.send_replace(rules.clone().into());
        }
    }

    /// The bytes that its connections have carried, both ways.
    pub fn traffic(&self) -> u64 {
        self.traffic.bytes()
    }

    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.rules.borrow().clone()
    }

    pub(crate) fn remember(&self, name: &str, address: IpAddr) {
        let mut looked_up = self.looked_up.lock();
        if looked_up.len() >= MAX_LOOKED_UP {
            looked_up.clear();
        }
        looked_up.insert(address, name.into());
    }

    /// The sandbox's secrets for a host, each with its stand-in.
    pub(crate) fn secrets_for(&self, host: &str) -> Vec<(String, Arc<Secret>)> {
        let find = |bound: &Binding| {
            let secret = self.egress.vault.by_id(&bound.secret_id)?;
            secret.record.auth_for(host)?;
            Some((bound.stand_in.clone(), secret))
        };
        self.rules().secrets.values().filter_map(find).collect()
    }

    pub(crate) fn changes_requests_to(&self, host: &str) -> bool {
        !self.secrets_for(host).is_empty()
            || self.rules().headers.as_ref().is_some_and(|it| it.rule_for(host).is_some())
    }

    /// The name that a connection gives, or else the one that led to its address.
    pub(crate) fn name_of(&self, dialled: SocketAddr, claimed: Option<&str>) -> Option<String> {
        claimed.map(Into::into).or_else(|| self.looked_up.lock().get(&dialled.ip()).cloned())
    }

    /// Where a connection to `dialled` may really go, best first. There is at least one.
    pub(crate) async fn routes(
        &self,
        dialled: SocketAddr,
        name: Option<&str>,
    ) -> Result<Vec<Route>, Refusal> {
        let (dialer, rules, address) = (&self.egress.dialer, self.rules(), dialled.ip());
        let mut is_vouched = name.is_some() && self.name_of(dialled, None).as_deref() == name;
        let is_stand_in = is_stand_in(address);
        // A sandbox does not get to choose which holder of a certificate is sent a secret.
        let is_privileged = |name: &str| {
            rules.policy.allows_by_name(name)
                || dialer.opens_by_name(name)
                || self.changes_requests_to(name)
        };
        let goes_by_name = |name: &&str| {
            (is_stand_in || (!is_vouched && is_privileged(name)))
                && rules.policy.judge_lookup(name).is_ok()
        };
        let mut addresses = vec![address];
        if let Some(name) = name.filter(goes_by_name) {
            addresses = dialer.resolve(name).await?;
            addresses.sort_by_key(|other| *other != address);
            is_vouched = true;
        }
        let (mut routes, mut refusal) = (Vec::new(), String::new());
        for address in addresses {
            let target = Target { name: name.map(Into::into), is_vouched, address };
            let is_open = dialer.admits(name.filter(|_| is_vouched), address, Some(dialled.port()));
            match if is_open { rules.policy.verdict(&target) } else { Err(CLOSED.into()) } {
                Ok(rule) => routes.push(Route { target, rule }),
                Err(rule) => refusal = rule,
            }
        }
        if routes.is_empty() { Err(Refusal::Blocked(refusal)) } else { Ok(routes) }
    }

    pub(crate) fn log(&self, entry: NetworkEntry) {
        if entry.request.is_none() {
            let verdict = entry.verdict.name();
            metrics::counter!("simmer_egress_connections_total", "verdict" => verdict).increment(1);
            if !self.logs_connections {
                return;
            }
        }
        let has_allowance = {
            let (left, since) =
                &mut self.log_allowance.lock()[usize::from(entry.request.is_some())];
            let earned = std::mem::replace(since, Instant::now()).elapsed().as_secs_f64();
            *left = (*left + earned * LOG_PER_SECOND).min(LOG_BURST);
            (*left >= 1.0).then(|| *left -= 1.0).is_some()
        };
        let entry = NetworkEntry { at_ms: unix_ms(), sandbox_id: self.sandbox_id.clone(), ..entry };
        if !(has_allowance && self.egress.log.offer(entry)) {
            metrics::counter!("simmer_network_log_dropped_total").increment(1);
        }
    }
}

pub fn is_stand_in(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if address.octets()[..2] == [198, 18])
}
