//! Keeping an active sandbox's agent and its record in step about services.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use simmer_common::Result;
use simmer_protocol::Env;
use simmer_protocol::supervision::{Call, START_CMD, Unit};
use simmer_runtime::{Agent, Machine};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::record::{EventKind, Record};
use crate::state::Shared;

/// A service that floods its log is read no more often than this.
const BETWEEN_REPORTS: Duration = Duration::from_millis(100);
const AFTER_FAILURE: Duration = Duration::from_secs(1);
const SAVE_EVERY: Duration = Duration::from_secs(10);
/// A transition waits this long at most for the last lines of the logs.
const LAST_WORDS: Duration = Duration::from_secs(2);

pub fn names(record: &Record) -> Vec<String> {
    let own = &record.services.all;
    let has_templates = record.template.start_cmd.is_some() && !own.contains_key(START_CMD);
    own.keys().cloned().chain(has_templates.then(|| START_CMD.into())).collect()
}

/// Also gives the variables that they all have.
fn units(sandbox: &Shared) -> Result<(BTreeMap<String, Unit>, Env)> {
    let (record, egress) = (sandbox.running_record(), &sandbox.records.egress);
    let (mut defaults, mut units) = (record.context(egress)?, BTreeMap::new());
    let shared = std::mem::take(&mut defaults.env);
    for (name, service) in &record.services.all {
        let own = Some(&service.invocation.command).filter(|command| !command.is_empty());
        let Some(command) = own.or(record.template.start_cmd.as_ref()).cloned() else { continue };
        let unit = Unit {
            command,
            context: service.invocation.context(&defaults, egress)?,
            has_default_dir: service.invocation.working_dir.is_none(),
            restart: service.restart,
            keep_awake: service.keep_awake,
            revision: service.revision,
        };
        units.insert(name.clone(), unit);
    }
    Ok((units, shared))
}

/// Has the agent run the services that the record names, and no others.
pub async fn apply(sandbox: &Shared, agent: &Arc<Agent>) -> Result<()> {
    // The record is read with the turn in hand, so that an older state cannot arrive after a newer one.
    let _turn = sandbox.supervising.lock().await;
    if sandbox.read(|record| record.services.has_had_any) {
        let (units, shared) = units(sandbox)?;
        agent.supervise::<()>(Call::Set(units, shared)).await?;
    }
    Ok(())
}

pub async fn collect(sandbox: &Shared, agent: &Arc<Agent>) -> Result<()> {
    let exited = sandbox.journal.collect(agent, &names(&sandbox.running_record())).await?;
    for (name, status) in &exited {
        let Some(exit) = status.last_exit else { continue };
        let data = json!({
            "service": name,
            "exit_code": exit.code,
            "out_of_memory": exit.out_of_memory,
            "will_restart": !status.state.is_final(),
        });
        sandbox.add_event(EventKind::ServiceExited, data);
    }
    if !exited.is_empty() {
        sandbox.journal.save(false).await;
    }
    Ok(())
}

/// This comes before a pause or a stop, which an agent that does not answer must not prevent.
pub async fn collect_last_words(sandbox: &Shared, agent: &Arc<Agent>, stops_them: bool) {
    if !sandbox.has_services() {
        return;
    }
    if stops_them {
        let _ = timeout(6 * LAST_WORDS, agent.supervise::<()>(Call::StopAll)).await;
    }
    let _ = timeout(LAST_WORDS, collect(sandbox, agent)).await;
}

/// Runs until `inactive` is cancelled.
pub async fn follow(sandbox: Arc<Shared>, machine: Arc<dyn Machine>, inactive: CancellationToken) {
    let work = async {
        let mut writes = sandbox.watch();
        if writes.wait_for(|()| sandbox.has_services()).await.is_err() {
            return;
        }
        let (agent, mut applied, mut saved) = (machine.agent(), None, Instant::now());
        loop {
            let round = async {
                let wanted = Some(units(&sandbox)?);
                if applied != wanted {
                    apply(&sandbox, agent).await?;
                    applied = wanted;
                }
                collect(&sandbox, agent).await?;
                if saved.elapsed() > SAVE_EVERY {
                    sandbox.journal.save(false).await;
                    saved = Instant::now();
                }
                sleep(BETWEEN_REPORTS).await;
                let wait = Call::Wait(sandbox.journal.cursors().await);
                tokio::select! {
                    news = agent.supervise::<()>(wait) => news?,
                    _ = writes.changed() => {}
                }
                Result::Ok(())
            };
            // A snapshot breaks connections, so a failure is no news.
            if round.await.is_err() {
                sleep(AFTER_FAILURE).await;
            }
        }
    };
    inactive.run_until_cancelled(work).await;
    sandbox.journal.save(true).await;
}
