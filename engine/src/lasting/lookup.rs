//! Finding, listing and counting lasting sandboxes.

use std::ops::Bound;
use std::sync::Arc;

use simmer_store::{Key, Order, Search};

use super::record::metadata_tag;
use super::{Sandbox, Status, View};
use crate::admission::cores;
use crate::hosts::tag;
use crate::{Engine, Error, Found, Result};

/// The most that a cluster reads for a caller that wants to look at them all.
const MAX_SURVEYED: usize = 20_000;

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

    pub(crate) fn unindex(&self, sandbox: &Sandbox) {
        self.dismiss(&sandbox.id);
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
    pub async fn list(&self, team_id: &str, filter: &Filter) -> Result<Vec<View>> {
        if self.cluster.is_none() {
            return Ok(self.list_own(team_id, filter));
        }
        // The store does not see a transition until it is over.
        let wants = |status| filter.statuses.as_ref().is_none_or(|all| all.contains(&status));
        let is_paused = match (wants(Status::Active), wants(Status::Paused)) {
            (false, false) => return Ok(self.list_own(team_id, filter)),
            (active, paused) => (active != paused).then_some(paused),
        };
        let tags = filter.metadata.iter().map(|(key, value)| metadata_tag(key, value)).collect();
        let (team_id, offset, limit) = (Some(team_id), filter.offset, Some(filter.limit));
        let found = self
            .search(Search { team_id, tags, is_paused, offset, limit, ..Search::default() })
            .await?;
        Ok(found.iter().map(Found::view).collect())
    }

    fn list_own(&self, team_id: &str, filter: &Filter) -> Vec<View> {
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

    /// Newest first. A cluster gives only the newest 20,000, and the tenant `also`.
    pub async fn survey(&self, team_id: &str, also: &str) -> Result<Vec<Found>> {
        if self.cluster.is_none() {
            let all: Vec<_> = self.team(team_id).index.lock().sandboxes.values().cloned().collect();
            return Ok(all.iter().rev().filter(exists).cloned().map(Found::Here).collect());
        }
        let search =
            Search { team_id: Some(team_id), limit: Some(MAX_SURVEYED), ..Search::default() };
        let mut all = self.search(search).await?;
        if !all.iter().any(|found| found.judge(|record, _| record.tenant.as_deref() == Some(also)))
        {
            all.extend(self.store.locate(Key::Name(team_id, also)).await?.map(|it| self.found(it)));
        }
        Ok(all)
    }

    /// Each variable that holds a stand-in for the secret, with its sandbox.
    pub async fn bound_to(&self, team_id: &str, secret_id: &str) -> Result<Vec<(String, View)>> {
        let search = Search {
            team_id: Some(team_id),
            tags: vec![tag("secret", secret_id)],
            ..Search::default()
        };
        let candidates = match self.cluster {
            Some(_) => self.search(search).await?,
            None => self.survey(team_id, "").await?,
        };
        let mut found = Vec::new();
        for sandbox in candidates.iter().rev() {
            let secrets = sandbox.judge(|record, _| record.network.secrets.clone());
            let bound = secrets.into_iter().filter(|(_, bound)| bound.secret_id == secret_id);
            found.extend(bound.map(|(variable, _)| (variable, sandbox.view())));
        }
        Ok(found)
    }

    /// By key.
    pub async fn list_tenants(
        &self,
        team_id: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<View>> {
        if self.cluster.is_some() {
            let (order, limit) = (Order::NameAfter(after.unwrap_or_default()), Some(limit));
            let found = self
                .search(Search { team_id: Some(team_id), order, limit, ..Search::default() })
                .await?;
            return Ok(found.iter().map(Found::view).collect());
        }
        let team = self.team(team_id);
        let index = team.index.lock();
        let from = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let tenants = index.tenants.range::<str, _>(from).map(|(_, sandbox)| sandbox);
        Ok(tenants.filter(exists).take(limit).map(|sandbox| sandbox.view()).collect())
    }

    /// Brings every gauge up to date.
    pub fn report_gauges(&self) {
        let mut counts = [[0u32; 2]; Status::ALL.len()];
        let (mut lag, mut stuck) = (None, 0);
        for sandbox in &self.sandboxes {
            let state = sandbox.state.lock();
            lag = lag.max(state.unsent.age());
            stuck += state.phase.stuck_bytes().unwrap_or(0);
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
        metrics::gauge!("simmer_memory_bytes", "kind" => "paused").set(stuck as f64);
        if let Ok(disk) = rustix::fs::statvfs(&self.settings.data_dir) {
            for (kind, blocks) in [("size", disk.f_blocks), ("free", disk.f_bavail)] {
                metrics::gauge!("simmer_disk_bytes", "kind" => kind)
                    .set((blocks * disk.f_frsize) as f64);
            }
        }
        metrics::gauge!("simmer_host_cores").set(cores() as f64);
        if self.storage.is_some() {
            metrics::gauge!("simmer_upload_lag_seconds").set(lag.unwrap_or_default());
        }
        self.cluster().inspect(|cluster| cluster.report_gauges());
    }
}
