//! This host's lease, what it knows of the other hosts, and the link to them.

mod heartbeat;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use simmer_runtime::watchdog::{self, Watchdog};
use simmer_store::Store;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};

pub use self::heartbeat::register;
use crate::link::{self, Link};
use crate::message::Ask;
use crate::roster::{Peer, Report, Roster, State};
use crate::settings::Settings;

/// A host that takes longer learns of a change with its next heartbeat.
const ANNOUNCE_WITHIN: Duration = Duration::from_secs(2);

pub struct Membership {
    pub settings: Settings,
    pub link: Link,
    pub watchdog: Watchdog,
    store: Store,
    roster: RwLock<Arc<Roster>>,
    /// What the next heartbeat says.
    report: Mutex<Report>,
    lease_state: watch::Sender<LeaseState>,
    /// This brings the next heartbeat forward.
    hurry: Notify,
}

#[derive(Debug, Clone, Copy, Default)]
struct LeaseState {
    /// Sandboxes may run until this time, by the watchdog's clock.
    deadline: Duration,
    /// This grows whenever something may have been taken from this host.
    alarms: u64,
    /// The last alarm after which it let go of what it had lost. The lease waits for that.
    answered: u64,
    /// The heartbeats that were begun, and the number of the last that came through.
    begun: u64,
    done: u64,
    /// The tick of the latest change to a shared record, and of the latest that this host has read.
    tick: i64,
    seen: i64,
}

impl Membership {
    /// Also gives the listener for the link. `public` is the gateway's own address.
    pub async fn join(
        settings: Settings,
        store: Store,
        data_dir: &Path,
        public: SocketAddr,
    ) -> Result<(Arc<Self>, TcpListener)> {
        let database = store.address().context("a cluster needs PostgreSQL")?;
        let (listener, address) = link::listen(&settings, database, public).await?;
        let version = env!("CARGO_PKG_VERSION").into();
        let report = Report { address, version, ..Report::default() };
        let seen = store.tick().await?;
        let host =
            register(&store, &settings.name, data_dir, Some(settings.lease), &report).await?;
        let membership = Arc::new(Self {
            link: Link::open(&store, settings.lease).await?,
            watchdog: Watchdog::new(data_dir)?,
            roster: RwLock::new(Roster::new(store.host_id()).into()),
            report: report.into(),
            lease_state: watch::Sender::new(LeaseState { seen, ..LeaseState::default() }),
            hurry: Notify::new(),
            settings,
            store,
        });
        membership.watchdog.allow_until(Duration::ZERO)?;
        tokio::spawn(heartbeat::keep_beating(membership.clone(), host));
        membership.until(|state| state.done > 0).await;
        let weak = Arc::downgrade(&membership);
        membership.store.announce_with(Box::new(move || {
            let membership = weak.upgrade();
            Box::pin(async move {
                if let Some(membership) = membership {
                    membership.ask_all(&Ask::CatchUp).await;
                }
            })
        }));
        Ok((membership, listener))
    }

    async fn until(&self, test: impl FnMut(&LeaseState) -> bool) -> LeaseState {
        *self.lease_state.subscribe().wait_for(test).await.expect("the sender is our own")
    }

    pub fn id(&self) -> &str {
        self.store.host_id()
    }

    /// Gives the hosts as of the last heartbeat that came through.
    pub fn roster(&self) -> Arc<Roster> {
        self.roster.read().clone()
    }

    pub fn period(&self) -> Duration {
        heartbeat::period(self.settings.lease)
    }

    pub fn state(&self) -> State {
        self.report.lock().state
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.state(), State::Draining | State::Drained)
    }

    pub fn is_lead(&self) -> bool {
        self.roster().lead() == self.id()
    }

    pub fn report(&self, change: impl FnOnce(&mut Report)) {
        change(&mut self.report.lock());
    }

    /// Sends a heartbeat now, which also reads the roster. Gives up if the database is away.
    pub async fn beat_now(&self) {
        let begun = self.lease_state.borrow().begun;
        self.hurry.notify_one();
        let _ = tokio::time::timeout(ANNOUNCE_WITHIN, self.until(|now| now.done > begun)).await;
    }

    /// Returns once the other hosts know, if they can be reached.
    pub async fn announce(&self, state: State) {
        self.report(|report| report.state = state);
        self.beat_now().await;
        self.ask_all(&Ask::Look).await;
    }

    /// How much longer lasting sandboxes may run here.
    fn lease_left(&self) -> Duration {
        self.lease_state.borrow().deadline.saturating_sub(watchdog::now())
    }

    pub fn holds_lease(&self) -> bool {
        !self.lease_left().is_zero()
    }

    /// Waits a few heartbeats for the lease, in case the database has just come back.
    pub async fn regains_lease(&self) -> bool {
        let held = self.until(|state| state.deadline > watchdog::now());
        self.holds_lease() || tokio::time::timeout(3 * self.period(), held).await.is_ok()
    }

    /// Resolves when this host must compare what it runs with what it owns, and then `acknowledge`.
    pub async fn alarm(&self) -> u64 {
        self.until(|state| state.alarms > state.answered).await.alarms
    }

    pub fn acknowledge(&self, alarm: u64) {
        self.lease_state.send_modify(|state| state.answered = alarm);
        self.hurry.notify_one();
    }

    /// The tick up to which this host has read the changes to shared records.
    pub fn seen(&self) -> i64 {
        self.lease_state.borrow().seen
    }

    pub fn has_seen(&self, tick: i64) {
        self.lease_state.send_modify(|state| state.seen = state.seen.max(tick));
    }

    /// Gives the latest tick, once that is ahead.
    pub async fn falls_behind(&self) -> i64 {
        self.until(|state| state.tick > state.seen).await.tick
    }

    /// Gives the ids of those that said yes in time.
    pub async fn ask_all(&self, ask: &Ask) -> Vec<String> {
        let roster = self.roster();
        let asks = roster.others().filter(|peer| peer.is_reachable()).map(|peer| async move {
            let answer = tokio::time::timeout(ANNOUNCE_WITHIN, self.link.ask(peer, ask)).await;
            matches!(answer, Ok(Ok(Ok(true)))).then(|| peer.id.clone())
        });
        join_all(asks).await.into_iter().flatten().collect()
    }

    /// Resolves once a host has let its lease run out.
    pub async fn loses(&self, id: &str) {
        self.until(|_| self.roster().get(id).is_none_or(Peer::is_lost)).await;
    }

    pub fn report_gauges(&self) {
        let roster = self.roster();
        for status in Peer::STATUSES {
            let count = roster.all().filter(|peer| peer.status() == status).count();
            metrics::gauge!("simmer_hosts", "status" => status).set(count as f64);
        }
        metrics::gauge!("simmer_lease_seconds").set(self.lease_left());
    }
}
