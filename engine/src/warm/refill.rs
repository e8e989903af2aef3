//! The task that keeps a pool at its target.

use std::sync::Arc;
use std::time::{Duration, Instant};

use simmer_protocol::{Language, Prestart};
use simmer_runtime::{Lifetime, Phases, Spawn};

use super::member::Extras;
use super::mix::Mix;
use super::{Member, Pool, State, Trouble};
use crate::Engine;
use crate::admission::{Ticket, cores};

/// After this long with no claim, there is CPU to spare for every interpreter.
const QUIET: Duration = Duration::from_secs(2);
/// Under traffic, only the extras that were asked for this recently are made ready.
const IN_DEMAND: Duration = Duration::from_secs(10);
/// Trust and a durable disk cost writes, so not even a quiet pool adds them unless asked this recently.
const IN_USE: Duration = Duration::from_secs(600);
/// While requests queue for cold starts, a member for one of them would cost more and save no wait.
const SWAMPED: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);

/// A member to make.
struct Order {
    ticket: Ticket,
    lifetime: Lifetime,
    extras: Extras,
}

pub async fn keep_full(engine: Arc<Engine>, pool: Arc<Pool>) {
    loop {
        for order in plan(&engine, &pool) {
            engine.tasks.spawn(refill(engine.clone(), pool.clone(), order));
        }
        let is_swamped = pool.state.lock().is_swamped();
        tokio::select! {
            () = pool.changed.notified(), if !is_swamped => {}
            () = tokio::time::sleep(if is_swamped { SWAMPED } else { FIRST_RETRY }) => {}
            () = pool.closed.cancelled() => return pool.state.lock().ready.clear(),
        }
    }
}

impl State {
    pub(super) fn is_quiet(&self) -> bool {
        self.last_claim.is_none_or(|claim| claim.elapsed() > QUIET)
    }

    fn is_swamped(&self) -> bool {
        self.last_queued.is_some_and(|then| then.elapsed() < SWAMPED)
    }

    fn extras(&self, lifetime: Lifetime, target: Mix) -> Extras {
        let is_wanted = |asked: Option<&Instant>| {
            self.is_quiet() || asked.is_some_and(|at| at.elapsed() < IN_DEMAND)
        };
        let is_lasting = lifetime == Lifetime::Lasting;
        // Cells need a sandbox that lasts.
        let is_of_use = |language: &Language| is_lasting || *language != Language::Ipython;
        let all = self.template.image.prestart.languages.iter().copied().filter(is_of_use);
        Extras {
            languages: all.filter(|language| is_wanted(self.last_asked.get(language))).collect(),
            shell: is_wanted(self.last_asked.get(&Language::Bash)),
            // A pool that is falling behind gains more from the next member.
            rehearsed: self.is_quiet() || 2 * (self.ready.len() + 1) > target.total(),
            secrets: self.last_with_secrets.is_some_and(|at| at.elapsed() < IN_USE),
            durable: is_lasting
                && self
                    .last_durable
                    .is_some_and(|at| is_wanted(Some(&at)) && at.elapsed() < IN_USE),
            network: is_wanted(self.last_networked.as_ref()),
        }
    }

    fn lacks_lasting(&self, target: Mix) -> bool {
        self.count_ready(Lifetime::Lasting) + self.lasting.starting < target.lasting
    }

    /// A member of a full pool that should make room for a better one.
    fn unwanted(&self, target: Mix) -> Option<usize> {
        let first = |lifetime| self.ready.iter().position(|member| member.lifetime == lifetime);
        if self.lacks_lasting(target) {
            return first(Lifetime::OneCall);
        }
        if !self.is_quiet() || self.starting() > 0 {
            return None;
        }
        if self.count_ready(Lifetime::Lasting) > target.lasting {
            return first(Lifetime::Lasting);
        }
        self.ready.iter().position(|member| member.extras != self.extras(member.lifetime, target))
    }
}

/// Drops the members that should go, and returns what to start now.
fn plan(engine: &Engine, pool: &Pool) -> Vec<Order> {
    let state = &mut *pool.state.lock();
    let target = state.target(pool.epoch.elapsed());
    state.ready.truncate(target.total());
    if state.is_quiet() {
        state.ready.retain(|member| !member.machine.has_ended());
    }
    let is_full = |state: &State| state.ready.len() + state.starting() >= target.total();
    if is_full(state)
        && state.trouble.is_none()
        && let Some(index) = state.unwanted(target)
    {
        state.ready.remove(index);
    }
    let lanes = match &state.trouble {
        None => cores(),
        Some(trouble) => usize::from(trouble.retry_at <= Instant::now()),
    };
    let mut orders = Vec::new();
    while state.starting() < lanes && !is_full(state) {
        if state.is_swamped() && !state.lacks_lasting(target) {
            break;
        }
        let Some(ticket) = engine.admission.try_admit(&state.template.image.resources) else {
            break;
        };
        let lifetime =
            if state.lacks_lasting(target) { Lifetime::Lasting } else { Lifetime::OneCall };
        state.supply(lifetime).starting += 1;
        orders.push(Order { ticket, lifetime, extras: state.extras(lifetime, target) });
    }
    state.has_filled |= state.starting() == 0 && state.trouble.is_none();
    orders
}

async fn refill(engine: Arc<Engine>, pool: Arc<Pool>, order: Order) {
    let lifetime = order.lifetime;
    let made = make_member(&engine, &pool, order).await;
    let state = &mut *pool.state.lock();
    state.supply(lifetime).starting -= 1;
    match made {
        Ok((member, took)) => {
            state.supply(lifetime).sizer.refilled_in(took);
            state.trouble = None;
            if Arc::ptr_eq(&member.template, &state.template) && !pool.closed.is_cancelled() {
                state.ready.push_back(member);
            }
        }
        Err(error) => {
            let (template, error) = (state.template.image.name.clone(), format!("{error:#}"));
            let wait =
                state.trouble.as_ref().map_or(FIRST_RETRY, |last| (last.wait * 2).min(LAST_RETRY));
            tracing::error!(template, error, retry_in = ?wait, "cannot refill the pool");
            metrics::counter!("simmer_pool_failures_total", "template" => template).increment(1);
            state.trouble = Some(Trouble { error, wait, retry_at: Instant::now() + wait });
        }
    }
    pool.changed.notify_one();
}

async fn make_member(
    engine: &Engine,
    pool: &Pool,
    Order { ticket, lifetime, extras }: Order,
) -> anyhow::Result<(Member, Duration)> {
    let (template, prepared) = engine.prepared(pool).await?;
    let began = Instant::now();
    // The request that made this gap is running now, and most are done in a moment.
    tokio::time::sleep(Duration::from_millis(2)).await;
    let [python, javascript] =
        [Language::Python, Language::Javascript].map(|it| extras.languages.contains(&it));
    let how = Spawn { lifetime, background: true, python, javascript };
    let mut member = engine.start_member(template.clone(), &*prepared, ticket, how).await?;
    let mut phases = Phases::new(&template.image.name);
    let prestart = Prestart {
        languages: extras.languages.clone(),
        rehearse: extras.rehearsed,
        only_languages: !extras.shell,
        ..template.image.prestart.clone()
    };
    if extras.network {
        // A claim that needs it tries again, and reports the failure.
        let _ = member.machine.prepare_network().await;
    }
    let trust = engine.egress.trust(extras.secrets).filter(|_| extras.network);
    member.machine.agent().warm(&prestart, trust).await?;
    if extras.durable {
        member.machine.make_durable().await?;
    }
    member.machine.set_background(false)?;
    member.extras = extras;
    phases.finish("warm");
    Ok((member, began.elapsed()))
}
