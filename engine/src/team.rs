//! Each team's objects, indexed so that a page of them costs the same however many there are.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::quotas::{Pending, Quotas};
use crate::workspaces::Workspace;
use crate::{Engine, Error, Result, Sandbox, Snapshot};

pub const DEFAULT_TEAM: &str = "default";

/// The team that a call is made for.
#[derive(Debug, Clone)]
pub struct Owner {
    pub team_id: String,
    pub quotas: Quotas,
    pub spill: crate::Spill,
}

#[derive(Default)]
pub struct Team {
    pub index: Mutex<Index>,
    pub pending: Pending,
    sandbox_count: Arc<AtomicU32>,
}

#[derive(Default)]
pub struct Index {
    /// By time of creation, then id.
    pub sandboxes: BTreeMap<(u64, String), Arc<Sandbox>>,
    pub tenants: BTreeMap<String, Arc<Sandbox>>,
    pub by_idempotency_key: HashMap<String, Arc<Sandbox>>,
    pub snapshots: HashMap<String, Snapshot>,
    pub workspaces: BTreeMap<String, Arc<Workspace>>,
}

/// One sandbox's place in its team's quota.
pub struct Slot(Arc<AtomicU32>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Team {
    pub fn take_slot(&self, quota: Option<u32>) -> Result<Slot> {
        let quota = quota.unwrap_or(u32::MAX);
        let add = |count: u32| (count < quota).then(|| count + 1);
        match self.sandbox_count.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Slot(self.sandbox_count.clone())),
            Err(_) => Err(Error::Quota(quota).refused("quota")),
        }
    }
}

impl Engine {
    pub(crate) fn team(&self, id: &str) -> Arc<Team> {
        match self.teams.get(id) {
            Some(team) => team.clone(),
            None => self.teams.entry(id.into()).or_default().clone(),
        }
    }
}

/// Serialises the creation of things by name. Names share a fixed set of locks, so that there
/// is nothing to clean up; a holder must therefore never take a second.
pub struct NameLocks {
    locks: Vec<tokio::sync::Mutex<()>>,
    hasher: RandomState,
}

impl Default for NameLocks {
    fn default() -> Self {
        Self { locks: (0..4096).map(|_| Default::default()).collect(), hasher: RandomState::new() }
    }
}

impl NameLocks {
    pub async fn lock(&self, team_id: &str, name: &str) -> tokio::sync::MutexGuard<'_, ()> {
        self.of(team_id, name).lock().await
    }

    pub fn is_free(&self, team_id: &str, name: &str) -> bool {
        self.of(team_id, name).try_lock().is_ok()
    }

    fn of(&self, team_id: &str, name: &str) -> &tokio::sync::Mutex<()> {
        &self.locks[self.hasher.hash_one((team_id, name)) as usize % self.locks.len()]
    }
}
