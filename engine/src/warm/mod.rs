//! One pool of ready sandboxes per template.

mod bounds;
mod claim;
mod member;
mod mix;
mod refill;
#[cfg(test)]
mod replay;
mod sizer;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use simmer_protocol::Language;
use simmer_runtime::{Lifetime, Phases, Prepared, Spawn, blocking};
use simmer_snapshotter::{Catalog, Settings, Template};
use tokio::sync::{Notify, OnceCell};
use tokio_util::sync::CancellationToken;

pub use self::bounds::{Bounds, KeptBounds};
pub use self::member::{Member, Reaper};
use self::mix::{Demand, Mix};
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
    prepared: Arc<OnceCell<Arc<dyn Prepared>>>,
    ready: VecDeque<Member>,
    lasting: Supply,
    one_call: Supply,
    min: usize,
    max: usize,
    last_claim: Option<Instant>,
    last_asked: BTreeMap<Language, Instant>,
    last_networked: Option<Instant>,
    last_with_secrets: Option<Instant>,
    last_durable: Option<Instant>,
    /// When a request last had to queue for a cold start.
    last_queued: Option<Instant>,
    has_filled: bool,
    trouble: Option<Trouble>,
}

/// The members of one lifetime.
struct Supply {
    starting: usize,
    sizer: Sizer,
}

impl Supply {
    fn new() -> Self {
        Self { starting: 0, sizer: Sizer::new(cores()) }
    }
}

impl State {
    fn supply(&mut self, lifetime: Lifetime) -> &mut Supply {
        match lifetime {
            Lifetime::Lasting => &mut self.lasting,
            Lifetime::OneCall => &mut self.one_call,
        }
    }

    fn starting(&self) -> usize {
        self.lasting.starting + self.one_call.starting
    }

    fn count_ready(&self, lifetime: Lifetime) -> usize {
        self.ready.iter().filter(|member| member.lifetime == lifetime).count()
    }

    /// What the pool should hold. `now` is the time since its epoch.
    fn target(&mut self, now: Duration) -> Mix {
        let (lasting, one_call) = (self.lasting.sizer.needed(now), self.one_call.sizer.needed(now));
        let total = (lasting + one_call).min(self.max).max(self.min);
        Mix::of(total, Demand { lasting, one_call }, self.is_quiet())
    }
}

/// What a claim is about to use.
#[derive(Debug, Clone, Copy)]
pub struct Wants {
    pub language: Option<Language>,
    pub network: bool,
    pub secrets: bool,
    pub lifetime: Lifetime,
    /// Whether it will be kept beyond the call.
    pub durable: bool,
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
    pub zygote_obstacle: Option<String>,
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
            starting: state.starting(),
            target: state.target(self.epoch.elapsed()).total(),
            min: state.min,
            max: state.max,
            error: state.trouble.as_ref().map(|trouble| trouble.error.clone()),
            zygote_obstacle: state.prepared.get().and_then(|it| it.zygote_obstacle()),
        }
    }

    /// Both bounds after a change. One that is left out moves only as far as it must to make room
    /// for the other.
    fn changed_bounds(&self, Bounds { min, max }: Bounds) -> Result<(u32, u32)> {
        Settings { min, max, ..Settings::default() }.check()?;
        let state = self.state.lock();
        let max = max.unwrap_or((state.max as u32).max(min.unwrap_or(0)));
        Ok((min.unwrap_or((state.min as u32).min(max)), max))
    }

    fn set_bounds(&self, (min, max): (u32, u32)) {
        let mut state = self.state.lock();
        (state.min, state.max) = (min as usize, max as usize);
        self.changed.notify_one();
    }

    fn note_demand(&self, Wants { language, network, secrets, lifetime, durable }: Wants) {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        let max = state.max;
        state.supply(lifetime).sizer.claimed(now - self.epoch, max);
        state.last_claim = Some(now);
        state.last_with_secrets = secrets.then_some(now).or(state.last_with_secrets);
        state.last_durable = durable.then_some(now).or(state.last_durable);
        state.last_networked = network.then_some(now).or(state.last_networked);
        state.last_asked.insert(language.unwrap_or(Language::Bash), now);
    }

    /// Takes the longest-waiting member that will do, preferring one that has the language started.
    fn take(&self, Wants { language, lifetime, .. }: Wants) -> Option<Member> {
        let mut state = self.state.lock();
        self.changed.notify_one();
        let target = state.target(self.epoch.elapsed());
        loop {
            let takes_any = lifetime == Lifetime::OneCall
                && target.spares_a_lasting(state.count_ready(Lifetime::Lasting));
            let fits = |member: &Member| takes_any || member.lifetime == lifetime;
            let suits = |member: &Member| {
                fits(member) && language.is_some_and(|it| member.extras.languages.contains(&it))
            };
            let first = || state.ready.iter().position(fits);
            let index = state.ready.iter().position(suits).or_else(first)?;
            let member = state.ready.remove(index)?;
            if !member.machine.has_ended() {
                return Some(member);
            }
        }
    }
}

/// What the settings file and the flags say.
pub fn configured(catalog: &Catalog, key: &str) -> Bounds {
    let Settings { min, max, .. } = catalog.overrides(key);
    Bounds { min, max }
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
            lasting: Supply::new(),
            one_call: Supply::new(),
            min,
            max,
            last_claim: None,
            last_asked: BTreeMap::new(),
            last_networked: None,
            last_with_secrets: None,
            last_durable: None,
            last_queued: None,
            has_filled: false,
            trouble: None,
        };
        let pool = Arc::new(Pool {
            epoch: Instant::now(),
            state: state.into(),
            changed: Notify::new(),
            closed: self.closing.child_token(),
        });
        let bounds = self.kept_bounds.of(&name).unwrap_or_else(|| configured(&self.catalog, &name));
        pool.set_bounds(pool.changed_bounds(bounds)?);
        metrics::counter!("simmer_pool_failures_total", "template" => name).increment(0);
        self.tasks.spawn(refill::keep_full(self.clone(), pool.clone()));
        Ok(vacancy.insert(pool).clone())
    }

    /// The new bounds outlast the gateway.
    pub async fn resize_pool(self: &Arc<Self>, pool: Arc<Pool>, change: Bounds) -> Result<()> {
        self.finish(|engine| async move {
            let key = pool.template().image.name.clone();
            let _resizing = engine.names.lock("", &key).await;
            let (min, max) = pool.changed_bounds(change)?;
            let (set, keeper) = (Bounds { min: Some(min), max: Some(max) }, engine.clone());
            blocking(move || keeper.kept_bounds.keep(&key, set, configured(&keeper.catalog, &key)))
                .await?;
            pool.set_bounds((min, max));
            Ok(())
        })
        .await
    }

    pub(crate) fn close_pool(&self, key: &str) {
        if let Err(error) = self.kept_bounds.forget(key) {
            tracing::warn!(template = key, error = format!("{error:#}"), "its bounds stay on disk");
        }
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

    async fn prepared(&self, pool: &Pool) -> anyhow::Result<(Arc<Template>, Arc<dyn Prepared>)> {
        let (template, prepared) = {
            let state = pool.state.lock();
            (state.template.clone(), state.prepared.clone())
        };
        let prepare = || self.backend.clone().prepare(&template.image);
        let prepared = prepared.get_or_try_init(prepare).await?.clone();
        Ok((template, prepared))
    }

    pub(crate) async fn start_member(
        &self,
        template: Arc<Template>,
        prepared: &dyn Prepared,
        ticket: Ticket,
        how: Spawn,
    ) -> anyhow::Result<Member> {
        let mut whole = Phases::new(&template.image.name);
        let machine = prepared.spawn(&new_id(), how).await?;
        whole.finish("total");
        Ok(Member::new(machine, how.lifetime, template, ticket, self.reaper.clone()))
    }
}
