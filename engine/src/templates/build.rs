//! One build, from waiting for a lane to serving its result.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use simmer_protocol::{BuildTask, Program, unix_ms};
use simmer_runtime::agent::Command;
use simmer_runtime::agent::service::CommandFailed;
use simmer_runtime::{Lifetime, Spawn, blocking};
use simmer_snapshotter::{Built, Template};

use super::stages::Stages;
use super::{Build, BuildRecord, BuildStatus, Entry, SYSTEM, TemplateRecord};
use crate::Engine;
use crate::admission::Claimant;

pub const CUT_OFF: &str = "build_failed: the gateway stopped during the build";
const BUILD_WITHIN: Duration = Duration::from_secs(2 * 3600);

pub struct Job {
    pub engine: Arc<Engine>,
    pub build: Arc<Build>,
    pub template: TemplateRecord,
    pub key: String,
    pub is_admin: bool,
    pub used_layers: Mutex<BTreeSet<String>>,
}

pub struct Failure {
    pub code: &'static str,
    pub detail: String,
}

impl Failure {
    pub fn new(code: &'static str, error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        match error.downcast_ref() {
            Some(CommandFailed { command: "start_cmd", cause }) => {
                Self { code: "start_cmd_failed", detail: cause.clone() }
            }
            Some(CommandFailed { cause, .. }) => {
                Self { code: "ready_cmd_failed", detail: cause.clone() }
            }
            None => Self { code, detail: format!("{error:#}") },
        }
    }
}

pub trait OrFail<T> {
    fn or_fail(self, code: &'static str) -> Result<T, Failure>;
}

impl<T, E: Into<anyhow::Error>> OrFail<T> for Result<T, E> {
    fn or_fail(self, code: &'static str) -> Result<T, Failure> {
        self.map_err(|error| Failure::new(code, error))
    }
}

/// Boxed because a build can start another, of the system template that it is made from.
pub(super) fn run(
    engine: Arc<Engine>,
    entry: Arc<Entry>,
    build: Arc<Build>,
    is_admin: bool,
) -> BoxFuture<'static, ()> {
    let job = Job {
        template: entry.record.lock().clone(),
        key: entry.key.clone(),
        engine,
        build,
        is_admin,
        used_layers: Mutex::default(),
    };
    async move {
        let (engine, build) = (&job.engine, &job.build);
        let _making_layers = engine.templates.layers_in_flux.read().await;
        let (status, error) = match job.make().await {
            Ok(()) => (BuildStatus::Ready, None),
            Err(_) if engine.closing.is_cancelled() => (BuildStatus::Failed, Some(CUT_OFF.into())),
            Err(_) if build.cancel.is_cancelled() => (BuildStatus::Cancelled, None),
            Err(Failure { code, detail }) => {
                (BuildStatus::Failed, Some(format!("{code}: {detail}")))
            }
        };
        let ending =
            if status == BuildStatus::Ready { "the template is ready" } else { "cancelled" };
        build.log.say(error.as_deref().unwrap_or(ending));
        let mut record = BuildRecord { log: engine.upload_log(build).await, ..build.view() };
        (record.status, record.error, record.finished_ms) = (status, error, Some(unix_ms()));
        if let Err(error) = engine.store.put(&record).await {
            tracing::error!(
                template = job.key,
                error = format!("{error:#}"),
                "cannot record a build"
            );
        }
        tracing::info!(template = job.key, ?status, "a build has ended");
        *build.record.lock() = record;
        build.log.close();
        engine.templates.untidy.notify_one();
    }
    .boxed()
}

impl Job {
    async fn make(&self) -> Result<(), Failure> {
        let (engine, cancel) = (&self.engine, &self.build.cancel);
        let cancelled = || Failure { code: "build_failed", detail: "cancelled".into() };
        let layers = async {
            let plan = self.template.recipe.plan().or_fail("build_failed")?;
            let stages = Stages::new(self, &plan).await?;
            let lane = engine.templates.lanes.acquire().await;
            {
                let mut record = self.build.record.lock();
                (record.status, record.started_ms) = (BuildStatus::Building, Some(unix_ms()));
            }
            let steps = stages.build_target();
            let late =
                |_| Failure { code: "build_failed", detail: "it took more than two hours".into() };
            Ok((lane, tokio::time::timeout(BUILD_WITHIN, steps).await.map_err(late)??))
        };
        let (_lane, (stack, settings)) =
            cancel.run_until_cancelled(layers).await.ok_or_else(cancelled)??;

        self.build.record.lock().status = BuildStatus::Snapshotting;
        let team_id = Some(self.template.team_id.clone()).filter(|team| team != SYSTEM);
        let built = Built { by_admin: self.is_admin && team_id.is_some(), team_id, stack };
        let (catalog, key) = (engine.catalog.clone(), self.key.clone());
        let template = blocking(move || catalog.add_built(&key, &built, &settings)).await;
        let template = Arc::new(template.or_fail("build_failed")?);
        if engine
            .pools
            .get(&self.key)
            .is_some_and(|pool| pool.template().version == template.version)
        {
            self.build.log.say("nothing has changed");
            return Ok(());
        }
        // Starting a sandbox cannot be cut short, but its wait for `ready_cmd` can.
        let give_up = async {
            cancel.cancelled().await;
            template.image.service.give_up.cancel();
            std::future::pending().await
        };
        tokio::select! {
            tried = self.try_out(&template) => tried?,
            never = give_up => never,
        }
        if cancel.is_cancelled() {
            return Err(cancelled());
        }
        engine.publish(template, self.template.context_layers()).await.or_fail("build_failed")
    }

    /// Only a version from which a sandbox has started may replace one that works.
    async fn try_out(&self, template: &Arc<Template>) -> Result<(), Failure> {
        let (engine, image) = (&self.engine, &template.image);
        self.build.log.say("starting a sandbox from the result");
        let ticket = engine.admit(&image.resources, Claimant::Call).await.or_fail("boot_failed")?;
        let prepared = engine.backend.clone().prepare(image).await.or_fail("snapshot_failed")?;
        let how = Spawn::new(Lifetime::Lasting, true);
        let member = engine.start_member(template.clone(), &*prepared, ticket, how).await;
        let member = member.or_fail("boot_failed")?;
        let (agent, context) = (member.machine.agent(), image.prestart.context.clone());
        agent.warm(&image.prestart, None).await.or_fail("boot_failed")?;
        // This needs no shell. It is refused if the user is missing, and else does nothing.
        let probe = Program::Build(BuildTask::AddUser { name: context.user.clone(), sudo: false });
        agent.exec(Command::new(probe, context), None).await.map(drop).or_fail("boot_failed")
    }
}
