//! Deciding whether the host has room for one more sandbox.
//!
//! Two sums must stay within the budget. One is what sandboxes use, which is sampled and so
//! lags a burst. The other is what the awake ones were promised: each one's limit, divided by
//! the overcommit.

mod promises;
mod queue;
mod shares;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::Deserialize;
use simmer_common::{Error, Result};
use simmer_runtime::{Backend, Machine, Resources, blocking, cores};
use simmer_snapshotter::MemoryBudget;

use self::promises::Promises;
pub use self::promises::Ticket;
use self::queue::{StartPermit, StartQueue};
pub use self::shares::Claimant;
use self::shares::Holdings;

/// With less than this to spare, a sample that is a second old will not do.
const TIGHT: u64 = 4 << 30;
/// Each round frees one sandbox, and a large one may need the room of many.
const MAX_ROUNDS: usize = 64;
/// A claimant that is under its share waits for no more rounds than this.
const FEW_ROUNDS: usize = 8;
const FRESH: Duration = Duration::from_millis(20);
/// Adding up each team's memory reads every sandbox's cgroup.
const HOLDINGS_FRESH: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemorySettings {
    pub budget_mib: Option<u64>,
    pub overcommit: f64,
    /// Whether a paused sandbox whose memory cannot go to disk may lose its processes instead.
    pub end_paused: bool,
}

impl Default for MemorySettings {
    fn default() -> Self {
        Self { budget_mib: None, overcommit: 16.0, end_paused: false }
    }
}

/// Something that holds memory which nobody is using.
#[async_trait]
pub trait Reclaim: Send + Sync {
    /// Gives some of it back, and returns whether it did.
    async fn free_some(&self) -> bool;

    /// Gives the machines that it keeps for teams, each with its team's id.
    fn kept_for_teams(&self) -> Vec<(String, Arc<dyn Machine>)> {
        Vec::new()
    }
}

pub struct Admission {
    backend: Arc<dyn Backend>,
    /// They are asked in this order.
    reclaimers: Mutex<Vec<Weak<dyn Reclaim>>>,
    budget: u64,
    overcommit: f64,
    promised: Promises,
    used: AtomicU64,
    /// Whether the host as a whole is short of memory, whoever uses it.
    host_is_short: AtomicBool,
    sampled_at: Mutex<Instant>,
    /// The sandboxes that calls have claimed.
    calls: Mutex<Vec<Weak<dyn Machine>>>,
    holdings: tokio::sync::Mutex<Option<(Holdings, Instant)>>,
    starts: StartQueue,
}

/// The host's total and available bytes.
pub fn host_memory() -> (u64, u64) {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let field = |name: &str| -> Option<u64> {
        let line = info.lines().find_map(|line| line.strip_prefix(name))?;
        Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
    };
    (field("MemTotal:").unwrap_or(0), field("MemAvailable:").unwrap_or(0))
}

/// The most that all sandboxes together may hold, whatever the budget. Past it the kernel ends
/// one of their programs, and none of the host's.
pub fn hard_limit() -> Option<u64> {
    let (total, _) = host_memory();
    total.checked_sub((total / 20).max(256 << 20))
}

impl Admission {
    pub fn new(settings: &MemorySettings, backend: Arc<dyn Backend>) -> Self {
        let of_host = || host_memory().0 / 10 * 9;
        Self {
            budget: settings.budget_mib.map_or_else(of_host, |mib| mib.saturating_mul(1 << 20)),
            backend,
            reclaimers: Mutex::default(),
            overcommit: settings.overcommit,
            promised: Promises::default(),
            used: AtomicU64::new(0),
            host_is_short: AtomicBool::new(false),
            sampled_at: Instant::now().into(),
            calls: Mutex::default(),
            holdings: None.into(),
            starts: StartQueue::new(2 * cores()),
        }
    }

    pub fn reclaim_from(&self, holder: Weak<dyn Reclaim>) {
        self.reclaimers.lock().push(holder);
    }

    fn reclaimers(&self) -> Vec<Arc<dyn Reclaim>> {
        self.reclaimers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn sample(&self) {
        let (used, (total, available)) = (self.backend.memory_used(), host_memory());
        self.used.store(used, Relaxed);
        self.host_is_short.store(available < total / 25, Relaxed);
        *self.sampled_at.lock() = Instant::now();
    }

    fn sample_if_tight(&self) {
        let is_tight = self.used.load(Relaxed) + TIGHT > self.budget;
        if is_tight && self.sampled_at.lock().elapsed() > FRESH {
            self.sample();
        }
    }

    pub fn report(&self) {
        let (used, promised) = (self.used.load(Relaxed), self.promised.sum());
        for (kind, bytes) in [("budget", self.budget), ("used", used), ("promised", promised)] {
            metrics::gauge!("simmer_memory_bytes", "kind" => kind).set(bytes as f64);
        }
    }

    /// Gives the bytes in use, and the budget.
    pub fn memory(&self) -> (u64, u64) {
        (self.used.load(Relaxed), self.budget)
    }

    pub fn has_room(&self) -> bool {
        !self.is_under_pressure() && self.promised.sum() < self.budget / 10 * 9
    }

    /// Whether paused sandboxes should give their memory back early.
    pub fn is_under_pressure(&self) -> bool {
        self.host_is_short.load(Relaxed) || self.used.load(Relaxed) > self.budget / 10 * 9
    }

    fn share(&self, resources: &Resources) -> u64 {
        (f64::from(resources.memory_mib) * f64::from(1 << 20) / self.overcommit) as u64
    }

    pub fn try_admit(&self, resources: &Resources) -> Option<Ticket> {
        (self.used.load(Relaxed) < self.budget).then(|| self.try_promise(resources))?
    }

    /// Promises the share, whatever is in use.
    fn try_promise(&self, resources: &Resources) -> Option<Ticket> {
        if self.host_is_short.load(Relaxed) {
            return None;
        }
        self.promised.within(self.share(resources), self.budget)
    }

    /// Admits a sandbox that is running already.
    pub fn admit_anyway(&self, resources: &Resources, team_id: &str) -> Ticket {
        self.promised.anyway(self.share(resources)).held_by(Claimant::Team(team_id))
    }

    /// Waits for leave to start a sandbox that a request needs. More at once would only be slower.
    pub async fn permit_to_start(&self, team_id: &str) -> Result<StartPermit> {
        self.starts.permit(team_id).await.ok_or_else(|| {
            Error::Overloaded("too many requests are waiting for a sandbox to start")
                .refused("queue")
        })
    }

    /// Admits a sandbox that a request needs, at the expense of those that nobody is using.
    pub async fn admit(&self, resources: &Resources, claimant: Claimant<'_>) -> Result<Ticket> {
        self.sample_if_tight();
        for round in 1..=MAX_ROUNDS {
            if let Some(ticket) = self.try_admit(resources) {
                return Ok(ticket.held_by(claimant));
            }
            let has_freed = self.share(resources) <= self.budget && self.make_room().await;
            if has_freed {
                self.sample();
            }
            if (!has_freed || round % FEW_ROUNDS == 0)
                && let Some(ticket) = self.admit_by_share(resources, claimant).await?
            {
                return Ok(ticket);
            }
            if !has_freed {
                break;
            }
        }
        Err(Error::Overloaded("the host has no memory for another sandbox").refused("memory"))
    }

    /// A sum that is spent refuses only those who have had their share of it.
    async fn admit_by_share(
        &self,
        resources: &Resources,
        claimant: Claimant<'_>,
    ) -> Result<Option<Ticket>> {
        let has_room = !self.host_is_short.load(Relaxed)
            && (self.used.load(Relaxed) < self.budget || self.is_under_share(claimant).await?);
        let promise = || self.promised.within_share(self.share(resources), self.budget, claimant);
        Ok(has_room.then(promise).flatten())
    }

    /// This is like `admit`, for a frozen sandbox. What it holds already does not count against it.
    pub async fn admit_frozen(
        &self,
        machine: &dyn Machine,
        resources: &Resources,
        team_id: &str,
    ) -> Result<Ticket> {
        self.sample_if_tight();
        let (used, budget) = self.memory();
        let fits = used < budget || machine.memory().is_some_and(|(own, _)| used < budget + own);
        match fits.then(|| self.try_promise(resources)).flatten() {
            Some(ticket) => Ok(ticket.held_by(Claimant::Team(team_id))),
            None => self.admit(resources, Claimant::Team(team_id)).await,
        }
    }

    /// Gives the ticket that replaces a running sandbox's own.
    pub async fn admit_resized(
        &self,
        from: &Resources,
        to: &Resources,
        team_id: &str,
    ) -> Result<Ticket> {
        let _growth = match to.memory_mib.saturating_sub(from.memory_mib) {
            0 => None,
            memory_mib => {
                Some(self.admit(&Resources { memory_mib, ..*to }, Claimant::Team(team_id)).await?)
            }
        };
        Ok(self.admit_anyway(to, team_id))
    }

    /// Counts a sandbox's memory toward the share of calls, for as long as it exists.
    pub fn charge_to_calls(&self, machine: &Arc<dyn Machine>) {
        let mut calls = self.calls.lock();
        if calls.len() == calls.capacity() {
            calls.retain(|it| it.strong_count() > 0);
        }
        calls.push(Arc::downgrade(machine));
    }

    async fn is_under_share(&self, claimant: Claimant<'_>) -> Result<bool> {
        let mut known = self.holdings.lock().await;
        known.take_if(|(_, at)| at.elapsed() > HOLDINGS_FRESH);
        if known.is_none() {
            let calls: Vec<_> = self.calls.lock().iter().filter_map(Weak::upgrade).collect();
            let lasting = self.reclaimers().iter().flat_map(|it| it.kept_for_teams()).collect();
            let add_up = move || Ok(Holdings::read(&calls, lasting));
            *known = Some((blocking(add_up).await?, Instant::now()));
        }
        Ok(known.as_ref().is_some_and(|(all, _)| all.room_for(claimant, self.budget) > 0))
    }

    async fn make_room(&self) -> bool {
        for holder in self.reclaimers() {
            if holder.free_some().await {
                return true;
            }
        }
        false
    }
}

#[async_trait]
impl MemoryBudget for Admission {
    async fn admit(&self, resources: &Resources) -> Result<simmer_snapshotter::Ticket> {
        Ok(Box::new(Self::admit(self, resources, Claimant::Call).await?))
    }
}
