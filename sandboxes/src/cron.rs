//! Setting a sandbox's schedules, and running them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use simmer_common::{Error, Result};
use simmer_pool::Session;
use simmer_protocol::Program;
use simmer_runtime::agent::{Command, Event};
use simmer_snapshotter::check_name;

use crate::clock::unix_ms;
use crate::record::{Record, Schedule};
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;
use crate::state::State;

const MAX_SCHEDULES: usize = 16;
const LATE: &str = "a schedule is late, since the sandbox cannot be woken";
const KEPT_RUNS: usize = 10;
/// The end of each stream is kept, up to this.
const KEPT_BYTES: usize = 4096;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ScheduledRun {
    pub due_ms: u64,
    pub started_ms: u64,
    pub finished_ms: u64,
    /// This is `None` if it did not run to its end, and `error` says why.
    pub exit_code: Option<i32>,
    pub timed_out: bool,
    pub stdout: String,
    pub stderr: String,
    pub error: Option<String>,
}

fn note_name(schedule: &str) -> String {
    format!("schedule {schedule}")
}

/// With the same line and zone as before, a time that is due stays so.
pub async fn put(
    sandbox: &Arc<Sandbox>,
    name: String,
    mut schedule: Schedule,
    only_new: bool,
) -> Result<()> {
    check_name(&name)?;
    schedule.next_ms = Some(schedule.next_after(unix_ms())?);
    sandbox.records.seal(&sandbox.team_id, &mut schedule.invocation.env).await?;
    sandbox
        .transition(move |this, lifecycle| async move {
            let _lifecycle = lifecycle;
            let (exists, count) =
                this.read(|it| (it.schedules.contains_key(&name), it.schedules.len()));
            if exists && only_new {
                return Err(Error::Exists(format!("the schedule {name:?} exists")));
            }
            if !exists && count >= MAX_SCHEDULES {
                return Err(Error::Invalid(format!(
                    "a sandbox may have {MAX_SCHEDULES} schedules"
                )));
            }
            let put = |record: &mut Record| {
                let is_alike = |old: &&Schedule| {
                    (&old.cron, &old.timezone) == (&schedule.cron, &schedule.timezone)
                };
                let next_ms =
                    record.schedules.get(&name).filter(is_alike).unwrap_or(&schedule).next_ms;
                record.schedules.insert(name.clone(), Schedule { next_ms, ..schedule.clone() });
            };
            this.save(put).await
        })
        .await
}

pub async fn delete(sandbox: &Arc<Sandbox>, name: String) -> Result<()> {
    get(sandbox, &name)?;
    sandbox
        .transition(|this, _| async move {
            this.save(|record| drop(record.schedules.remove(&name))).await?;
            Ok(this.records.store.delete_note(&this.id, &note_name(&name)).await?)
        })
        .await
}

pub fn get(sandbox: &Sandbox, name: &str) -> Result<Schedule> {
    sandbox
        .read(|it| it.schedules.get(name).cloned())
        .ok_or_else(|| Error::no_such("schedule", name))
}

/// The newest is first.
pub async fn runs(sandbox: &Sandbox, name: &str) -> Result<Vec<ScheduledRun>> {
    Ok(sandbox.records.store.note(&sandbox.id, &note_name(name)).await?)
}

/// Gives the schedule whose time is next. One that is still running waits for that.
pub(crate) fn next(state: &State) -> Option<(u64, &String)> {
    let free =
        state.record.schedules.iter().filter(|(name, _)| !state.running_schedules.contains(name));
    free.filter_map(|(name, schedule)| Some((schedule.next_ms?, name))).min()
}

/// Starts the run that is due. If the sandbox cannot be woken, it stays due.
pub(crate) async fn fire(sandboxes: &Sandboxes, sandbox: &Arc<Sandbox>) -> Result<()> {
    let due = |state: &State| Some(next(state).filter(|(at, _)| *at <= unix_ms())?.1.clone());
    let Some(name) = due(&sandbox.state()) else { return Ok(()) };
    let entered = sandboxes.enter(sandbox, Instant::now()).await;
    let has_other_warning = {
        let warning = &mut sandbox.state().record.warning;
        warning.take_if(|it| it.starts_with(LATE));
        warning.is_some()
    };
    if let Err(error) = &entered
        && !has_other_warning
        && !error.is_gone()
        && !matches!(error, Error::ShuttingDown)
    {
        sandbox.warn(format!("{LATE}: {error}"));
    }
    let session = entered?;
    let (schedule, now) = (get(sandbox, &name)?, unix_ms());
    let Some(due_ms) = schedule.next_ms.filter(|at| *at <= now) else { return Ok(()) };
    // Only the sandbox's owner can write this, so no other host runs the same time.
    let move_on = |record: &mut Record| {
        record.schedules.entry(name.clone()).and_modify(|it| it.next_ms = it.next_after(now).ok());
    };
    sandbox.save(move_on).await?;
    sandbox.state().running_schedules.push(name.clone());
    let (sandbox, closing) = (sandbox.clone(), sandboxes.tasks.closing().clone());
    sandboxes.tasks.spawn(async move {
        let mut run = ScheduledRun { due_ms, started_ms: now, ..ScheduledRun::default() };
        let ran =
            closing.run_until_cancelled(execute(&sandbox, session, &schedule, &mut run)).await;
        run.error = ran.unwrap_or(Err(Error::ShuttingDown)).err().map(|error| error.to_string());
        if let Err(error) =
            keep(&sandbox, &name, ScheduledRun { finished_ms: unix_ms(), ..run }).await
        {
            tracing::error!(sandbox = sandbox.id, %error, "cannot keep a schedule's result");
        }
        sandbox.state().running_schedules.retain(|it| *it != name);
        sandbox.schedule.review(&sandbox.id);
    });
    Ok(())
}

async fn execute(
    sandbox: &Sandbox,
    session: Session,
    schedule: &Schedule,
    run: &mut ScheduledRun,
) -> Result<()> {
    let Schedule { invocation, timeout_s, .. } = schedule;
    let context = invocation.context(&session.defaults, &sandbox.records.egress)?;
    let command = Command::new(Program::Shell(invocation.command.clone()), context);
    let command = Command { timeout: Some(Duration::from_secs_f64(*timeout_s)), ..command };
    let (mut execution, mut tails) =
        (Arc::new(session).exec(command, None).await?, [Vec::new(), Vec::new()]);
    let ended = loop {
        let (tail, data) = match execution.next().await {
            Ok(Event::Stdout(data)) => (&mut tails[0], data),
            Ok(Event::Stderr(data)) => (&mut tails[1], data),
            Ok(Event::Exit(exit)) => break Ok(exit),
            Err(error) => break Err(error),
        };
        tail.extend(data);
        tail.drain(..tail.len().saturating_sub(KEPT_BYTES));
    };
    [run.stdout, run.stderr] = tails.map(|tail| String::from_utf8_lossy(&tail).into());
    let exit = ended?;
    (run.exit_code, run.timed_out) = (Some(exit.code), exit.timed_out);
    Ok(())
}

async fn keep(sandbox: &Sandbox, name: &str, run: ScheduledRun) -> Result<()> {
    if get(sandbox, name).is_err() {
        return Ok(());
    }
    let earlier = runs(sandbox, name).await?.into_iter();
    let runs: Vec<_> = [run].into_iter().chain(earlier).take(KEPT_RUNS).collect();
    Ok(sandbox.records.store.set_note(&sandbox.id, &note_name(name), &runs).await?)
}
