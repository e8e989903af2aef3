//! Teams' quotas of sandboxes, memory and disk.
//!
//! They count what a team has been promised, not what it uses, so that nothing which was let in
//! later fails for the team's sake.

use std::iter::Sum;
use std::ops::Add;
use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::Mutex;
use simmer_common::{Error, Result};
use simmer_runtime::Resources;

/// The team that a call is made for.
#[derive(Debug, Clone)]
pub struct Owner {
    pub team_id: String,
    pub quotas: Quotas,
}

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

    /// A call's disk does not count, since it is gone with the reply.
    pub fn of_call(resources: &Resources) -> Self {
        Self { disk_mib: 0, ..Self::of_sandbox(resources) }
    }

    pub fn of_growth(from: &Resources, to: &Resources) -> Self {
        Self {
            memory_mib: to.memory_mib.saturating_sub(from.memory_mib).into(),
            disk_mib: to.disk_mib.saturating_sub(from.disk_mib).into(),
        }
    }

    pub fn of_file(bytes: u64) -> Self {
        Self { memory_mib: 0, disk_mib: bytes.div_ceil(1 << 20) }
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

/// Counts what each team has on this host, and what it is about to have.
#[derive(Default)]
pub struct Ledger(DashMap<String, Arc<Account>>);

#[derive(Default)]
struct Account {
    counts: Mutex<Counts>,
    /// This is held from counting to reserving.
    deciding: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Counts {
    sandboxes: u32,
    lasting_memory_mib: u64,
    /// No record shows this yet.
    reserved: Amount,
}

/// One sandbox's place in its team's quota.
pub struct Slot {
    account: Arc<Account>,
    memory_mib: u64,
}

impl Slot {
    /// Counts the memory of a sandbox that has a record, in place of what was counted before.
    pub fn set_size(&mut self, resources: &Resources) {
        let before = std::mem::replace(&mut self.memory_mib, resources.memory_mib.into());
        let total = &mut self.account.counts.lock().lasting_memory_mib;
        *total = *total + self.memory_mib - before;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = self.account.counts.lock();
        counts.sandboxes -= 1;
        counts.lasting_memory_mib -= self.memory_mib;
    }
}

/// Keep this until what it is for has a record, or is gone.
pub struct Reservation(Arc<Account>, Amount);

impl Drop for Reservation {
    fn drop(&mut self) {
        let reserved = &mut self.0.counts.lock().reserved;
        reserved.memory_mib -= self.1.memory_mib;
        reserved.disk_mib -= self.1.disk_mib;
    }
}

impl Ledger {
    fn account(&self, team_id: &str) -> Arc<Account> {
        match self.0.get(team_id) {
            Some(account) => account.clone(),
            None => self.0.entry(team_id.into()).or_default().clone(),
        }
    }

    pub fn take_slot(&self, team_id: &str, quota: Option<u32>) -> Result<Slot> {
        let account = self.account(team_id);
        match (&mut account.counts.lock().sandboxes, quota) {
            (count, Some(quota)) if *count >= quota => {
                return Err(Error::Quota(quota).refused("quota"));
            }
            (count, _) => *count += 1,
        }
        Ok(Slot { account, memory_mib: 0 })
    }

    /// Only this host's sandboxes count here, so that a call never waits for the database.
    pub async fn reserve_for_call(
        &self,
        owner: &Owner,
        resources: &Resources,
    ) -> Result<Option<Reservation>> {
        let held = async {
            let memory_mib = self.account(&owner.team_id).counts.lock().lasting_memory_mib;
            Ok(Amount { memory_mib, disk_mib: 0 })
        };
        self.reserve(owner, Amount::of_call(resources), held).await
    }

    /// `held` adds up the team's records. It is not polled if the team has no such quota.
    pub async fn reserve(
        &self,
        owner: &Owner,
        wanted: Amount,
        held: impl Future<Output = Result<Amount>>,
    ) -> Result<Option<Reservation>> {
        let memory = owner.quotas.memory_mib.filter(|_| wanted.memory_mib > 0);
        let disk = owner.quotas.disk_mib.filter(|_| wanted.disk_mib > 0);
        if memory.is_none() && disk.is_none() {
            return Ok(None);
        }
        let account = self.account(&owner.team_id);
        let _deciding = account.deciding.lock().await;
        // This is read first, since what leaves it has a record by then.
        let reserved = account.counts.lock().reserved;
        let all = reserved + held.await? + wanted;
        for (what, quota, needed) in
            [("memory", memory, all.memory_mib), ("disk", disk, all.disk_mib)]
        {
            if let Some(quota) = quota.filter(|quota| needed > *quota) {
                return Err(Error::OverQuota { what, needed, quota }.refused("quota"));
            }
        }
        let reserved = &mut account.counts.lock().reserved;
        *reserved = *reserved + wanted;
        Ok(Some(Reservation(account.clone(), wanted)))
    }
}
