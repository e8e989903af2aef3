//! Teams' quotas of memory and disk.
//!
//! They count what a team has been promised, not what it uses, so that nothing which was let in
//! later fails for the team's sake.

use std::iter::Sum;
use std::ops::Add;
use std::sync::Arc;

use parking_lot::Mutex;
use simmer_runtime::Resources;
use simmer_store::{Order, Search};

use crate::{Engine, Error, Owner, Record, Result, workspaces};

#[derive(Debug, Clone, Copy, Default)]
pub struct Quotas {
    pub sandboxes: Option<u32>,
    pub memory_mib: Option<u64>,
    pub disk_mib: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Amount {
    memory_mib: u64,
    disk_mib: u64,
}

impl Amount {
    pub fn of_sandbox(resources: &Resources) -> Self {
        Self { memory_mib: resources.memory_mib.into(), disk_mib: resources.disk_mib.into() }
    }

    /// Its disk is gone with its reply.
    pub fn of_call(resources: &Resources) -> Self {
        Self { disk_mib: 0, ..Self::of_sandbox(resources) }
    }

    pub fn of_file(bytes: u64) -> Self {
        Self { memory_mib: 0, disk_mib: bytes.div_ceil(1 << 20) }
    }

    fn of_workspace(record: &workspaces::Record) -> Self {
        let versions = record.versions.iter().map(|version| Self::of_file(version.size_bytes));
        Self::of_file(u64::from(record.size_mib) << 20) + versions.sum()
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            memory_mib: self.memory_mib + other.memory_mib,
            disk_mib: self.disk_mib + other.disk_mib,
        }
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

/// What a team is about to have, which no record shows yet.
#[derive(Default)]
pub struct Pending {
    amount: Arc<Mutex<Amount>>,
    /// Held from counting to reserving.
    deciding: tokio::sync::Mutex<()>,
}

/// Keep it until the thing has a record, or is gone.
pub struct Reservation(Arc<Mutex<Amount>>, Amount);

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut pending = self.0.lock();
        pending.memory_mib -= self.1.memory_mib;
        pending.disk_mib -= self.1.disk_mib;
    }
}

impl Engine {
    /// `None` if the team has no such quota.
    pub(crate) async fn reserve(
        &self,
        owner: &Owner,
        wanted: Amount,
    ) -> Result<Option<Reservation>> {
        let memory = owner.quotas.memory_mib.filter(|_| wanted.memory_mib > 0);
        let disk = owner.quotas.disk_mib.filter(|_| wanted.disk_mib > 0);
        if memory.is_none() && disk.is_none() {
            return Ok(None);
        }
        let team = self.team(&owner.team_id);
        let _deciding = team.pending.deciding.lock().await;
        // Read first, since what leaves it has a record by then.
        let pending = *team.pending.amount.lock();
        let held = match self.cluster {
            // `/run` never waits for the database.
            Some(_) if wanted.disk_mib > 0 => self.held_on_all_hosts(&owner.team_id).await?,
            _ => self.held_here(&owner.team_id),
        };
        let snapshots = self.snapshots(&owner.team_id, None);
        let all = pending
            + held
            + wanted
            + snapshots.iter().map(|it| Amount::of_file(it.size_bytes)).sum();
        for (what, quota, needed) in
            [("memory", memory, all.memory_mib), ("disk", disk, all.disk_mib)]
        {
            if let Some(quota) = quota.filter(|quota| needed > *quota) {
                return Err(Error::OverQuota { what, needed, quota }.refused("quota"));
            }
        }
        let mut pending = team.pending.amount.lock();
        *pending = *pending + wanted;
        Ok(Some(Reservation(team.pending.amount.clone(), wanted)))
    }

    fn held_here(&self, team_id: &str) -> Amount {
        let team = self.team(team_id);
        let index = team.index.lock();
        let sandboxes = index.sandboxes.values();
        let sandboxes =
            sandboxes.map(|it| Amount::of_sandbox(&it.state.lock().record.pin.resources));
        sandboxes
            .chain(index.workspaces.values().map(|it| Amount::of_workspace(&it.record())))
            .sum()
    }

    async fn held_on_all_hosts(&self, team_id: &str) -> Result<Amount> {
        let all = || Search { team_id: Some(team_id), order: Order::Any, ..Search::default() };
        let sandboxes = self.store.search::<Record>(all()).await?;
        let sandboxes = sandboxes.iter().map(|it| Amount::of_sandbox(&it.document.pin.resources));
        let sandboxes: Amount = sandboxes.sum();
        let workspaces = self.store.search(all()).await?;
        Ok(sandboxes + workspaces.iter().map(|it| Amount::of_workspace(&it.document)).sum())
    }
}
