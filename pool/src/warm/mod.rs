//! One pool of ready sandboxes per template.

mod claim;
mod member;
mod refill;
#[cfg(test)]
mod replay;
mod sizer;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use simmer_protocol::Language;
use simmer_runtime::{Phases, Start};
use simmer_snapshotter::{Settings, Template};
use tokio::sync::{Notify, OnceCell};
use tokio_util::sync::CancellationToken;

pub use self::member::{Member, Reaper};
use self::sizer::Sizer;
use crate::admission::{Ticket, cores};
use crate::{Engine, Result, new_id};

const DEFAULT_MIN: usize = 4;
const DEFAULT_MAX: usize = 32;
const BUILT_MAX: usize = 8;

pub struct Pool {
    epoch: Instant,
    state: Mutex<State>,
    /// Wakes the task that refills it.
    changed: Notify,
    closed: CancellationToken,
}

struct State {
    template: Arc<Template>,
    /// Set once the backend has prepared the template.
    prepared: Arc<OnceCell<()>>,
    ready: VecDeque<Member>,
    starting: usize,
    min: usize,
    max: usize,
    sizer: Sizer,
    last_claim: Option<Instant>,
    last_asked: BTreeMap<Language, Instant>,
    last_networked: Option<Instant>,
    last_with_secrets: Option<Instant>,
    last_lasting: Option<Instant>,
    has_filled: bool,
    trouble: Option<Trouble>,
}

/// What a claim is about to use.
#[derive(Debug, Clone, Copy)]
pub struct Wants {
    pub language: Option<Language>,
    pub network: bool,
    pub secrets: bool,
    pub lasting: bool,
}

struct Trouble {
    error: String,
    wait: Duration,
    retry_at: Instant,
}

pub struct PoolStatus {
    pub template: Arc<Template>,
    pub ready: usize,
    pub starting: usize,
    pub target: usize,
    pub min: usize,
    pub max: usize,
    pub error: Option<String>,
}

impl Pool {
    pub fn template(&self) -> Arc<Template> {
        self.state.lock().template.clone()
    }

    pub fn status(&self) -> PoolStatus {
        let state = &mut *self.state.lock();
        PoolStatus {
            template: state.template.clone(),
            ready: state.ready.len(),
            starting: state.starting,
            target: state.sizer.target(self.epoch.elapsed(), state.min, state.max),
            min: state.min,
            max: state.max,
            error: state.trouble.as_ref().map(|trouble| trouble.error.clone()),
        }
    }

    /// A bound that is left out moves only as far as it must to make room for the other.
    pub fn set_bounds(&self, min: Option<u32>, max: Option<u32>) -> Result<()> {
        Settings { min, max, ..Settings::default() }.check()?;
        let mut state = self.state.lock();
        let (min, max) = (min.map(|min| min as usize), max.map(|max| max as usize));
        state.max = max.unwrap_or(state.max.max(min.unwrap_or(0)));
        state.min = min.unwrap_or(state.min.min(state.max));
        self.changed.notify_one();
        Ok(())
    }

    fn note_demand(&self, Wants { language, network, secrets, lasting }: Wants) {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        state.sizer.claimed(now - self.epoch, state.max);
        state.last_claim = Some(now);
        state.last_with_secrets = secrets.then_some(now).or(state.last_with_secrets);
        state.last_lasting = lasting.then_some(now).or(state.last_lasting);
        state.last_networked = network.then_some(now).or(state.last_networked);
        state.last_asked.extend(language.map(|language| (language, now)));
    }

    /// Takes the longest-waiting member, preferring one that has `language` started.
    fn take(&self, language: Option<Language>) -> Option<Member> {
        let mut state = self.state.lock();
        self.changed.notify_one();
        loop {
            let suits =
                |member: &Member| language.is_some_and(|l| member.extras.languages.contains(&l));
            let index = state.ready.iter().position(suits).unwrap_or(0);
            let member = state.ready.remove(index)?;
            if !member.machine.process().has_ended() {
                return Some(member);
            }
        }
    }
}

impl Engine {
    /// Makes `template` the current version of its name, with a pool.
    pub(crate) fn serve_template(
        self: &Arc<Self>,
        template: impl Into<Arc<Template>>,
        is_default: bool,
    ) -> Result<Arc<Pool>> {
        let template = template.into();
        let name = template.image.name.clone();
        let vacancy = match self.pools.entry(name.clone()) {
            dashmap::Entry::Vacant(vacancy) => vacancy,
            dashmap::Entry::Occupied(pool) => {
                let mut state = pool.get().state.lock();
                (state.template, state.prepared, state.trouble) = (template, Arc::default(), None);
                state.ready.clear();
                pool.get().changed.notify_one();
                return Ok(pool.get().clone());
            }
        };
        let (min, max) = match (is_default, &template.built) {
            (true, _) => (DEFAULT_MIN, DEFAULT_MAX),
            (false, Some(_)) => (0, BUILT_MAX),
            (false, None) => (0, 0),
        };
        let state = State {
            template,
            prepared: Arc::default(),
            ready: VecDeque::new(),
            starting: 0,
            min,
            max,
            sizer: Sizer::new(cores()),
            last_claim: None,
            last_asked: BTreeMap::new(),
            last_networked: None,
            last_with_secrets: None,
            last_lasting: None,
            has_filled: false,
            trouble: None,
        };
        let pool = Arc::new(Pool {
            epoch: Instant::now(),
            state: state.into(),
            changed: Notify::new(),
            closed: self.closing.child_token(),
        });
        let Settings { min, max, .. } = self.catalog.overrides(&name);
        pool.set_bounds(min, max)?;
        metrics::counter!("simmer_pool_failures_total", "template" => name).increment(0);
        self.tasks.spawn(refill::keep_full(self.clone(), pool.clone()));
        Ok(vacancy.insert(pool).clone())
    }

    pub(crate) fn close_pool(&self, key: &str) {
        let Some((_, pool)) = self.pools.remove(key) else { return };
        pool.closed.cancel();
        // A series cannot be withdrawn, and its last value could keep an alert firing.
        for name in ["simmer_pool_ready", "simmer_pool_target"] {
            metrics::gauge!(name, "template" => key.to_owned()).set(0);
        }
    }

    pub(crate) fn replace_warm_members(&self) {
        self.pools.iter().for_each(|pool| pool.state.lock().ready.clear());
    }

    /// Whether the pools have first filled. Templates that come later do not take that back.
    pub fn is_ready(&self) -> bool {
        if self.pools.iter().all(|pool| pool.state.lock().has_filled) {
            self.was_ready.store(true, Relaxed);
        }
        self.was_ready.load(Relaxed)
    }

    /// By name.
    pub fn pools(&self) -> Vec<PoolStatus> {
        let mut pools: Vec<_> = self.pools.iter().map(|pool| pool.status()).collect();
        pools.sort_by(|a, b| a.template.image.name.cmp(&b.template.image.name));
        pools
    }

    pub(crate) async fn retire_a_warm_member(&self) -> bool {
        let fullest = self.pools.iter().max_by_key(|pool| pool.state.lock().ready.len());
        let retired = fullest.is_some_and(|pool| pool.state.lock().ready.pop_back().is_some());
        retired && self.reaper.wait_for_one().await
    }

    async fn prepared(&self, pool: &Pool) -> anyhow::Result<Arc<Template>> {
        let (template, prepared) = {
            let state = pool.state.lock();
            (state.template.clone(), state.prepared.clone())
        };
        prepared.get_or_try_init(|| self.backend.prepare(&template.image)).await?;
        Ok(template)
    }

    pub(crate) async fn start_member(
        &self,
        template: Arc<Template>,
        ticket: Ticket,
        how: Start,
    ) -> anyhow::Result<Member> {
        let (id, mut whole) = (new_id(), Phases::new(&template.image.name));
        match self.backend.start(&id, &template.image, how).await {
            Ok(started) => {
                whole.finish("total");
                Ok(Member::new(id, started.machine, template, ticket, self.reaper.clone()))
            }
            Err(error) => self.backend.host().destroy(&id).await.and(Err(error)),
        }
    }
}
