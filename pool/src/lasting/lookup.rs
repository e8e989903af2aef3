//! Finding, listing and counting lasting sandboxes.

use std::ops::Bound;
use std::sync::Arc;

use super::{Record, Sandbox, Status, View};
use crate::{Engine, Error, Result};

pub struct Filter {
    /// All must match.
    pub metadata: Vec<(String, String)>,
    pub statuses: Option<Vec<Status>>,
    pub offset: usize,
    pub limit: usize,
}

fn exists(sandbox: &&Arc<Sandbox>) -> bool {
    sandbox.check_exists().is_ok()
}

impl Engine {
    pub(super) fn index(&self, sandbox: &Arc<Sandbox>) {
        let (record, team) = (sandbox.view().record, self.team(&sandbox.team_id));
        self.sandboxes.insert(record.id.clone(), sandbox.clone());
        let mut index = team.index.lock();
        index.sandboxes.insert((record.created_us, record.id), sandbox.clone());
        index.tenants.extend(record.tenant.map(|key| (key, sandbox.clone())));
        index.by_idempotency_key.extend(record.idempotency.map(|(key, _)| (key, sandbox.clone())));
    }

    pub(super) fn unindex(&self, sandbox: &Sandbox) {
        let (record, team) = (sandbox.view().record, self.team(&sandbox.team_id));
        self.sandboxes.remove(&record.id);
        let mut index = team.index.lock();
        index.sandboxes.remove(&(record.created_us, record.id));
        record.tenant.map(|key| index.tenants.remove(&key));
        record.idempotency.map(|(key, _)| index.by_idempotency_key.remove(&key));
    }

    /// Whichever team's it is. For checking an access token.
    pub fn any_sandbox(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.sandboxes.get(id).as_deref().filter(exists).cloned()
    }

    pub fn sandbox(&self, team_id: &str, id: &str) -> Result<Arc<Sandbox>> {
        let found = self.any_sandbox(id).filter(|sandbox| sandbox.team_id == team_id);
        found.ok_or_else(|| Error::no_such("sandbox", id))
    }

    pub fn tenant(&self, team_id: &str, key: &str) -> Result<Arc<Sandbox>> {
        let found = self.team(team_id).index.lock().tenants.get(key).filter(exists).cloned();
        found.ok_or_else(|| Error::no_such("tenant", key))
    }

    /// Newest first.
    pub fn list(&self, team_id: &str, filter: &Filter) -> Vec<View> {
        let matches = |sandbox: &&Arc<Sandbox>| {
            let state = sandbox.state.lock();
            !state.deleted
                && filter
                    .statuses
                    .as_ref()
                    .is_none_or(|statuses| statuses.contains(&state.status()))
                && filter
                    .metadata
                    .iter()
                    .all(|(key, value)| state.record.metadata.get(key) == Some(value))
        };
        let team = self.team(team_id);
        let index = team.index.lock();
        let page =
            index.sandboxes.values().rev().filter(matches).skip(filter.offset).take(filter.limit);
        page.map(|sandbox| sandbox.view()).collect()
    }

    /// Those that `judge` has something to say about, newest first. The team is not locked meanwhile.
    pub fn pick<T>(
        &self,
        team_id: &str,
        mut judge: impl FnMut(&Record, Status) -> Option<T>,
    ) -> Vec<(T, Arc<Sandbox>)> {
        let all: Vec<_> = self.team(team_id).index.lock().sandboxes.values().cloned().collect();
        let picked = all.iter().rev().filter(exists).filter_map(|sandbox| {
            let state = sandbox.state.lock();
            Some((judge(&state.record, state.status())?, sandbox.clone()))
        });
        picked.collect()
    }

    /// Each variable that holds a stand-in for the secret, with its sandbox.
    pub fn bound_to(&self, team_id: &str, secret_id: &str) -> Vec<(String, View)> {
        let sandboxes: Vec<_> =
            self.team(team_id).index.lock().sandboxes.values().cloned().collect();
        let mut found = Vec::new();
        for sandbox in sandboxes.iter().filter(exists) {
            let secrets = sandbox.state.lock().record.network.secrets.clone();
            let bound = secrets.into_iter().filter(|(_, bound)| bound.secret_id == secret_id);
            found.extend(bound.map(|(variable, _)| (variable, sandbox.view())));
        }
        found
    }

    /// By key.
    pub fn list_tenants(&self, team_id: &str, after: Option<&str>, limit: usize) -> Vec<View> {
        let team = self.team(team_id);
        let index = team.index.lock();
        let from = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let tenants = index.tenants.range::<str, _>(from).map(|(_, sandbox)| sandbox);
        tenants.filter(exists).take(limit).map(|sandbox| sandbox.view()).collect()
    }

    /// Brings every gauge up to date.
    pub fn report_gauges(&self) {
        let mut counts = [[0u32; 2]; Status::ALL.len()];
        for sandbox in &self.sandboxes {
            let state = sandbox.state.lock();
            let [sandboxes, tenants] = &mut counts[state.status() as usize];
            *sandboxes += 1;
            *tenants += u32::from(state.record.tenant.is_some());
        }
        for (status, [sandboxes, tenants]) in Status::ALL.into_iter().zip(counts) {
            metrics::gauge!("simmer_sandboxes", "state" => status.name()).set(sandboxes);
            metrics::gauge!("simmer_tenants", "state" => status.name()).set(tenants);
        }
        let (mut warm, mut starting) = (0, 0);
        for pool in self.pools() {
            let labels = [("template", pool.template.image.name.clone())];
            metrics::gauge!("simmer_pool_ready", &labels).set(pool.ready as f64);
            metrics::gauge!("simmer_pool_target", &labels).set(pool.target as f64);
            warm += pool.ready;
            starting += pool.starting;
        }
        let ephemeral = self.reaper.members().saturating_sub(warm + starting);
        metrics::gauge!("simmer_sandboxes", "state" => "warm").set(warm as f64);
        metrics::gauge!("simmer_sandboxes", "state" => "ephemeral").set(ephemeral as f64);
        self.admission.report();
    }
}
