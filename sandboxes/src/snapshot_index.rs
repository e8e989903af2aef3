//! Every team's snapshots. In a cluster each host has a copy of this.

use std::collections::HashMap;

use dashmap::DashMap;
use simmer_common::{Error, Result};

use crate::record::{Record, Snapshot};

/// They are kept by team, and then by id.
#[derive(Default)]
pub struct SnapshotIndex(DashMap<String, HashMap<String, Snapshot>>);

impl SnapshotIndex {
    pub fn get(&self, team_id: &str, id: &str) -> Result<Snapshot> {
        let found = self.0.get(team_id).and_then(|own| own.get(id).cloned());
        found.ok_or_else(|| Error::no_such("snapshot", id))
    }

    /// The newest is first.
    pub fn list(&self, team_id: &str, of_sandbox: Option<&str>) -> Vec<Snapshot> {
        let Some(own) = self.0.get(team_id) else { return Vec::new() };
        let wanted = |snapshot: &&Snapshot| of_sandbox.is_none_or(|id| snapshot.sandbox_id == id);
        let mut all: Vec<_> = own.values().filter(wanted).cloned().collect();
        all.sort_by(|a, b| (b.created_ms, &b.id).cmp(&(a.created_ms, &a.id)));
        all
    }

    /// Gives the snapshots of any team that pass the test.
    pub fn filter(&self, test: impl Fn(&Snapshot) -> bool) -> Vec<Snapshot> {
        self.0
            .iter()
            .flat_map(|own| own.values().filter(|it| test(it)).cloned().collect::<Vec<_>>())
            .collect()
    }

    /// Gives the id of the newest snapshot of what a lost host turned out to have of this sandbox.
    pub fn rescued(&self, record: &Record) -> Option<String> {
        record.recovered_from_ms?;
        let snapshots = self.list(&record.team_id, Some(&record.id));
        snapshots.into_iter().find(|snapshot| snapshot.is_rescued).map(|snapshot| snapshot.id)
    }

    pub(crate) fn insert(&self, snapshot: Snapshot) {
        self.0.entry(snapshot.team_id.clone()).or_default().insert(snapshot.id.clone(), snapshot);
    }

    pub(crate) fn remove(&self, id: &str) {
        for mut own in self.0.iter_mut() {
            own.remove(id);
        }
    }
}
