//! Sandboxes for one call, which skip all that only a lasting one needs.
//!
//! ```text
//! Slots            one template's
//!   Group          16 slots, the user namespace that theirs are nested in, and their zygote
//!     Slot         a cgroup, a range of ids and a mounted root, with the launcher that empties them
//!       OneCall    new namespaces and an agent, for one call
//! ```
//!
//! Slots are made on demand, and go when they have been idle for a while. A group is replaced when
//! it grows old or its zygote dies: it takes no more calls, and goes with its last slot.

mod group;
mod machine;
mod node;
mod resident;
mod slot;
mod zygote;

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use self::group::{Group, Seat};
use self::machine::OneCall;
pub use self::resident::Residents;
use self::slot::Slot;
use self::zygote::Obstacle;
use crate::{Image, Lifetime, Machine, Phases, Spawn};

const SLOT_IDLE: Duration = Duration::from_secs(5);
/// A group is kept longer, because a zygote's imports may be slow.
const GROUP_IDLE: Duration = Duration::from_secs(10);
/// A launcher can die at any time, and that must not fail a call.
const MAX_TRIES: u32 = 3;
const TIDY_EVERY: Duration = Duration::from_secs(1);

pub struct Slots {
    residents: Residents,
    image: Arc<Image>,
    obstacle: Arc<Obstacle>,
    has_tried_zygote: AtomicBool,
    has_tried_node: AtomicBool,
    node_snapshot: OnceLock<File>,
    state: Mutex<State>,
}

/// Each entry has the time when it was last in use.
#[derive(Default)]
struct State {
    groups: Vec<(Arc<Group>, Instant)>,
    /// The most recently used is last, and is taken first, so that any surplus grows old.
    idle: Vec<(Slot, Instant)>,
}

impl Slots {
    pub fn new(residents: &Residents, image: Arc<Image>) -> Arc<Self> {
        let (residents, obstacle) = (residents.clone(), Obstacle::of(&image).into());
        let (has_tried_zygote, has_tried_node, node_snapshot, state) = Default::default();
        Arc::new(Self {
            residents,
            image,
            obstacle,
            has_tried_zygote,
            has_tried_node,
            node_snapshot,
            state,
        })
    }

    pub fn zygote_obstacle(&self) -> Option<String> {
        self.obstacle.reason()
    }

    /// Finds out, once and in the background, whether the template's preload can be forked.
    pub fn try_zygote(self: &Arc<Self>) {
        if !self.image.prestart.preload.is_empty() && !self.has_tried_zygote.swap(true, Relaxed) {
            self.seat().group.start_zygote();
        }
    }

    /// Makes it once, in the background.
    pub fn try_node_snapshot(self: &Arc<Self>) {
        if self.has_tried_node.swap(true, Relaxed) {
            return;
        }
        let (slots, how) = (self.clone(), Spawn::new(Lifetime::OneCall, false));
        let make = async move {
            let machine = slots.spawn(&uuid::Uuid::new_v4().to_string(), how).await?;
            let made = node::make_snapshot(&*machine, slots.image.prestart.context.clone());
            let made = slots.residents.until_closing(made).await.transpose();
            machine.destroy().await?;
            if let Some(file) = made?.flatten() {
                let _ = slots.node_snapshot.set(file);
            }
            anyhow::Ok(())
        };
        self.residents.spawn(async {
            if let Err(error) = make.await {
                tracing::debug!(error = format!("{error:#}"), "Node gets no snapshot");
            }
        });
    }

    pub async fn spawn(self: &Arc<Self>, id: &str, how: Spawn) -> Result<Arc<dyn Machine>> {
        let mut phases = Phases::new(&self.image.name);
        let mut tries = 1..MAX_TRIES;
        loop {
            let started = async {
                let slot = match self.take_idle() {
                    Some(slot) => slot,
                    None => Slot::create(self.seat(), how.background).await?,
                };
                phases.finish("disk");
                self.start_in(slot, id, how, &mut phases).await
            };
            match started.await {
                Err(error) if tries.next().is_some() => {
                    tracing::debug!(error = format!("{error:#}"), "a slot has failed");
                }
                started => return started,
            }
        }
    }

    async fn start_in(
        self: &Arc<Self>,
        mut slot: Slot,
        id: &str,
        how: Spawn,
        phases: &mut Phases<'_>,
    ) -> Result<Arc<dyn Machine>> {
        if how.python {
            slot.group().start_zygote();
            // A call that is waiting may need none of the imports, so it starts its own Python.
            if how.background {
                slot.group().await_zygote().await;
            }
        }
        let (process, agent) = slot.start(id, how.background, self.node_snapshot.get()).await?;
        phases.finish("launch");
        Ok(Arc::new(OneCall::new(process, agent, slot, self.clone())))
    }

    fn take_idle(&self) -> Option<Slot> {
        loop {
            let (slot, _) = self.state.lock().idle.pop()?;
            if slot.is_usable() {
                return Some(slot);
            }
        }
    }

    /// Takes back a slot that has been emptied.
    fn give_back(&self, slot: Slot) {
        let mut state = self.state.lock();
        // Once the tidying has ended, nothing would ever remove it.
        if !state.groups.is_empty() {
            state.idle.push((slot, Instant::now()));
        }
    }

    fn seat(self: &Arc<Self>) -> Seat {
        let mut state = self.state.lock();
        if let Some(seat) = state.groups.iter().find_map(|(group, _)| group.take_seat()) {
            return seat;
        }
        if state.groups.is_empty() {
            self.residents.spawn(keep_tidy(Arc::downgrade(self), self.residents.clone()));
        }
        let seat = Group::open(&self.residents, self.image.clone(), self.obstacle.clone());
        state.groups.push((seat.group.clone(), Instant::now()));
        seat
    }

    /// Returns whether anything is left.
    fn tidy(&self) -> bool {
        let State { groups, idle } = &mut *self.state.lock();
        idle.retain(|(slot, since)| since.elapsed() < SLOT_IDLE && slot.is_usable());
        groups.retain_mut(|(group, since)| {
            if !group.is_empty() {
                *since = Instant::now();
                return true;
            }
            since.elapsed() < GROUP_IDLE && !group.has_expired()
        });
        !groups.is_empty()
    }
}

async fn keep_tidy(slots: Weak<Slots>, residents: Residents) {
    while residents.until_closing(tokio::time::sleep(TIDY_EVERY)).await.is_some() {
        if !slots.upgrade().is_some_and(|slots| slots.tidy()) {
            return;
        }
    }
    if let Some(slots) = slots.upgrade() {
        *slots.state.lock() = State::default();
    }
}
