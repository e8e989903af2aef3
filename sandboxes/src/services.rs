//! What callers do with a sandbox's services.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{Stream, stream};
use simmer_common::{Error, Result, Tasks};
use simmer_egress::Egress;
use simmer_protocol::supervision::{Restart, START_CMD, State, Status};
use simmer_snapshotter::check_name;

use crate::record::{Invocation, Record, Service};
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;
use crate::state::Stage;
use crate::supervisor;

const MAX_SERVICES: usize = 16;
/// A follower of a log learns this late that its sandbox has gone.
const LOOK_EVERY: Duration = Duration::from_secs(2);

pub struct Services {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) tasks: Tasks,
}

pub struct ServiceView {
    pub name: String,
    /// This is `None` for the template's own.
    pub own: Option<Service>,
    pub command: String,
    pub status: Status,
    /// Whether it would be running, if its sandbox were not paused.
    pub is_paused: bool,
}

pub(crate) fn is_same(a: &Invocation, b: &Invocation, egress: &Egress) -> Result<bool> {
    let [own, other] = [a, b].map(|it| egress.vault.open_variables(&it.env));
    Ok((&a.command, &a.working_dir, &a.user, own?) == (&b.command, &b.working_dir, &b.user, other?))
}

fn check_exists(sandbox: &Sandbox, name: &str) -> Result<()> {
    sandbox.check_exists()?;
    let is_known = sandbox.read(supervisor::names).iter().any(|it| it == name);
    is_known.then_some(()).ok_or_else(|| Error::no_such("service", name))
}

impl Services {
    /// Wakes the sandbox. A service that is running as asked already is left alone.
    pub async fn put(
        &self,
        sandbox: &Arc<Sandbox>,
        name: String,
        mut invocation: Invocation,
        (restart, keep_awake): (Restart, bool),
    ) -> Result<()> {
        check_name(&name)?;
        let has_command = name == START_CMD && sandbox.read(|it| it.template.start_cmd.is_some());
        if invocation.command.is_empty() && !has_command {
            return Err(Error::Invalid("give a command".into()));
        }
        let (session, sandbox) =
            (self.sandboxes.enter(sandbox, Instant::now()).await?, sandbox.clone());
        let put = async move {
            let (agent, records) = (session.machine.agent(), &sandbox.records);
            if !agent.usage().await?.has_services {
                return Err(Error::Conflict(
                    "an earlier release started this sandbox: restart it first".into(),
                ));
            }
            let all = sandbox.read(|it| it.services.all.clone());
            if all.len() >= MAX_SERVICES && !all.contains_key(&name) {
                return Err(Error::Invalid(format!("a sandbox may have {MAX_SERVICES} services")));
            }
            supervisor::collect(&sandbox, agent).await?;
            let has_ended = sandbox.journal.read(&name).await?.status.state.is_final();
            let revision = match all.get(&name) {
                Some(old)
                    if !has_ended && is_same(&old.invocation, &invocation, &records.egress)? =>
                {
                    old.revision
                }
                _ => rand::random::<u32>() as u64 + 1,
            };
            records.seal(&sandbox.team_id, &mut invocation.env).await?;
            let service = Service { invocation, restart, keep_awake, revision };
            let add = |record: &mut Record| {
                record.services.all.insert(name.clone(), service.clone());
                record.services.has_had_any = true;
            };
            sandbox.save(add).await?;
            // It is stored, and a pause that cuts this short only puts its start off.
            let start = async {
                supervisor::apply(&sandbox, agent).await?;
                supervisor::collect(&sandbox, agent).await
            };
            session.interrupt.run_until_cancelled(start).await.unwrap_or(Ok(()))
        };
        self.tasks.finish(put).await
    }

    /// In a paused sandbox, its process ends at the next wake.
    pub async fn delete(&self, sandbox: &Arc<Sandbox>, name: String) -> Result<()> {
        check_exists(sandbox, &name)?;
        if !sandbox.read(|it| it.services.all.contains_key(&name)) {
            return Err(Error::Conflict(
                "start_cmd is the template's: replace it, or change the template".into(),
            ));
        }
        let delete = |sandbox: Arc<Sandbox>, lifecycle: crate::sandbox::LifecycleGuard| async move {
            sandbox.save(|record| drop(record.services.all.remove(&name))).await?;
            if let Some(machine) =
                lifecycle.machine().filter(|_| lifecycle.stage() == Stage::Active)
            {
                supervisor::apply(&sandbox, machine.agent()).await?;
            }
            // The template's own takes its place, but only at the next start from files.
            match check_exists(&sandbox, &name) {
                Ok(()) => sandbox.journal.mark_stopped(&name).await,
                Err(_) => sandbox.journal.forget(&name).await,
            }
        };
        sandbox.transition(delete).await
    }

    pub async fn list(&self, sandbox: &Sandbox) -> Result<Vec<ServiceView>> {
        let mut all = Vec::new();
        for name in sandbox.read(supervisor::names) {
            all.push(self.get(sandbox, &name).await?);
        }
        Ok(all)
    }

    /// Neither this nor reading a log wakes the sandbox, or keeps it awake.
    pub async fn get(&self, sandbox: &Sandbox, name: &str) -> Result<ServiceView> {
        check_exists(sandbox, name)?;
        let status = sandbox.journal.read(name).await?.status;
        let state = sandbox.state();
        let own = state.record.services.all.get(name).cloned();
        let command =
            own.as_ref().map(|it| it.invocation.command.clone()).filter(|it| !it.is_empty());
        Ok(ServiceView {
            name: name.into(),
            command: command.or(state.record.template.start_cmd.clone()).unwrap_or_default(),
            is_paused: state.stage != Stage::Active
                && !matches!(status.state, State::Exited | State::Failed),
            own,
            status,
        })
    }

    pub async fn log(&self, sandbox: &Sandbox, name: &str) -> Result<String> {
        check_exists(sandbox, name)?;
        Ok(sandbox.journal.read(name).await?.log)
    }

    /// Gives the log, and then what is added to it, until the service is deleted or its sandbox leaves.
    pub fn follow(
        &self,
        sandbox: Arc<Sandbox>,
        name: String,
    ) -> Result<impl Stream<Item = String> + use<>> {
        check_exists(&sandbox, &name)?;
        let (mut changes, closing) = (sandbox.journal.watch(), self.tasks.closing().clone());
        changes.mark_changed();
        Ok(stream::unfold((changes, 0), move |(mut changes, offset)| {
            let (sandbox, name, closing) = (sandbox.clone(), name.clone(), closing.clone());
            async move {
                loop {
                    let has_changed =
                        tokio::time::timeout(LOOK_EVERY, changes.changed()).await.is_ok();
                    check_exists(&sandbox, &name).ok().filter(|()| !closing.is_cancelled())?;
                    if has_changed
                        && let entry = sandbox.journal.read(&name).await.ok()?
                        && entry.length > offset
                    {
                        return Some((entry.log_from(offset).to_owned(), (changes, entry.length)));
                    }
                }
            }
        }))
    }
}
