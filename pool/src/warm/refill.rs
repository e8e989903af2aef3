//! The task that keeps a pool at its target.

use std::sync::Arc;
use std::time::{Duration, Instant};

use simmer_protocol::Prestart;
use simmer_runtime::{Phases, Start};

use super::member::Extras;
use super::{Member, Pool, State, Trouble};
use crate::Engine;
use crate::admission::{Ticket, cores};

/// After this long with no claim, there is CPU to spare for every interpreter.
const QUIET: Duration = Duration::from_secs(2);
/// Under traffic, only the extras that were asked for this recently are made ready.
const IN_DEMAND: Duration = Duration::from_secs(10);
/// Trust and a durable disk cost writes, so not even a quiet pool adds them unless asked this recently.
const IN_USE: Duration = Duration::from_secs(600);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);

pub async fn keep_full(engine: Arc<Engine>, pool: Arc<Pool>) {
    loop {
        for (ticket, extras) in plan(&engine, &pool) {
            engine.tasks.spawn(refill(engine.clone(), pool.clone(), ticket, extras));
        }
        tokio::select! {
            () = pool.changed.notified() => {}
            () = tokio::time::sleep(FIRST_RETRY) => {}
            () = pool.closed.cancelled() => return pool.state.lock().ready.clear(),
        }
    }
}

impl State {
    fn is_quiet(&self) -> bool {
        self.last_claim.is_none_or(|claim| claim.elapsed() > QUIET)
    }

    fn extras(&self) -> Extras {
        let is_wanted = |asked: Option<&Instant>| {
            self.is_quiet() || asked.is_some_and(|at| at.elapsed() < IN_DEMAND)
        };
        let all = self.template.image.prestart.languages.iter().copied();
        Extras {
            languages: all.filter(|language| is_wanted(self.last_asked.get(language))).collect(),
            secrets: self.last_with_secrets.is_some_and(|at| at.elapsed() < IN_USE),
            durable: self
                .last_lasting
                .is_some_and(|at| is_wanted(Some(&at)) && at.elapsed() < IN_USE),
            network: is_wanted(self.last_networked.as_ref()),
        }
    }
}

/// Drops the members that should go, and returns what to start now.
fn plan(engine: &Engine, pool: &Pool) -> Vec<(Ticket, Extras)> {
    let state = &mut *pool.state.lock();
    let target = state.sizer.target(pool.epoch.elapsed(), state.min, state.max);
    let extras = state.extras();
    state.ready.truncate(target);
    if state.is_quiet() {
        state.ready.retain(|member| !member.machine.process().has_ended());
        // One at a time, members made in a hurry give way to complete ones.
        let lacking = state.ready.iter().position(|member| member.extras != extras);
        if let Some(index) =
            lacking.filter(|_| state.ready.len() == target && state.trouble.is_none())
        {
            state.ready.remove(index);
        }
    }
    let lanes = match &state.trouble {
        None => cores(),
        Some(trouble) => usize::from(trouble.retry_at <= Instant::now()),
    };
    let mut starts = Vec::new();
    while state.starting < lanes && state.ready.len() + state.starting < target {
        let Some(ticket) = engine.admission.try_admit(&state.template.image.resources) else {
            break;
        };
        state.starting += 1;
        starts.push((ticket, extras.clone()));
    }
    state.has_filled |= state.starting == 0 && state.trouble.is_none();
    starts
}

async fn refill(engine: Arc<Engine>, pool: Arc<Pool>, ticket: Ticket, extras: Extras) {
    let made = make_member(&engine, &pool, ticket, extras).await;
    let state = &mut *pool.state.lock();
    state.starting -= 1;
    match made {
        Ok((member, took)) => {
            state.sizer.refilled_in(took);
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
    ticket: Ticket,
    extras: Extras,
) -> anyhow::Result<(Member, Duration)> {
    let template = engine.prepared(pool).await?;
    let began = Instant::now();
    // The request that made this gap is running now, and most are done in a moment.
    tokio::time::sleep(Duration::from_millis(2)).await;
    let mut member = engine.start_member(template.clone(), ticket, Start::Refill).await?;
    let mut phases = Phases::new(&template.image.name);
    let prestart =
        Prestart { languages: extras.languages.clone(), ..template.image.prestart.clone() };
    if extras.network {
        // A claim that needs it tries again, and reports the failure.
        let _ = member.machine.process().wire().await;
    }
    let trust = engine.egress.trust(extras.secrets).filter(|_| extras.network);
    member.machine.agent().warm(&prestart, trust).await?;
    if extras.durable {
        member.machine.make_durable().await?;
    }
    member.machine.process().set_background(false)?;
    member.extras = extras;
    phases.finish("warm");
    Ok((member, began.elapsed()))
}
