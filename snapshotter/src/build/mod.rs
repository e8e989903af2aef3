//! Building a template's version from its recipe.

mod base;
mod caches;
mod inputs;
mod job;
mod log;
mod mask;
mod record;
mod sandbox;
mod settings;
mod stages;
mod steps;
mod temporary;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use simmer_common::new_id;
use simmer_protocol::{BuildTask, Program, unix_ms};
use simmer_runtime::agent::Command;
use simmer_runtime::{Lifetime, Spawn, blocking};

pub use self::base::{Base, login_label};
pub use self::inputs::secrets_label;
pub use self::job::{Build, Failure, Job, OrFail, Peers, Tools};
pub use self::log::{Log, LogLine, LogStream};
pub use self::record::{
    BuildRecord, BuildStatus, CUT_OFF, Dockerfile, Recipe, SYSTEM, TemplateRecord,
};
pub use self::settings::ImageSettings;
use self::stages::Stages;
use self::temporary::Temporary;
pub use self::temporary::{MemoryBudget, Ticket};
use crate::plan::Plan;
use crate::{Built, Template};

const BUILD_WITHIN: Duration = Duration::from_secs(2 * 3600);

/// Waits for a lane, runs the plan and tries the result. The `current` version needs no trial.
pub async fn make(
    job: &Job,
    plan: &Plan,
    parents: HashMap<String, Arc<Template>>,
    current: impl Fn() -> Option<String>,
) -> Result<Arc<Template>, Failure> {
    let (build, cancel) = (&job.build, &job.build.cancel);
    let layers = async {
        let lane = job.tools.lanes.acquire().await;
        {
            let mut record = build.record.lock();
            (record.status, record.started_ms) = (BuildStatus::Building, Some(unix_ms()));
        }
        let steps = Stages::new(job, plan, parents).build_target();
        let late =
            |_| Failure { code: "build_failed", detail: "it took more than two hours".into() };
        Ok((lane, tokio::time::timeout(BUILD_WITHIN, steps).await.map_err(late)??))
    };
    let (_lane, (stack, settings)) =
        cancel.run_until_cancelled(layers).await.ok_or_else(Failure::cancelled)??;

    build.record.lock().status = BuildStatus::Snapshotting;
    let team_id = Some(job.template.team_id.clone()).filter(|team| team != SYSTEM);
    let built = Built { by_admin: job.is_admin && team_id.is_some(), team_id, stack };
    let (catalog, key) = (job.tools.catalog.clone(), job.key.clone());
    let version = built.version(&settings).or_fail("build_failed")?;
    let _in_use = catalog.in_use(&key, &version);
    job.peers.fetch(&key, &version).await.or_fail("build_failed")?;
    let template = blocking(move || catalog.add_built(&key, &built, &settings)).await;
    let template = Arc::new(template.or_fail("build_failed")?);
    if current().as_ref() == Some(&template.version) {
        build.log.say("nothing has changed");
        return Ok(template);
    }
    // Starting a sandbox cannot be cut short, but its wait for `ready_cmd` can.
    let give_up = async {
        cancel.cancelled().await;
        template.image.service.give_up.cancel();
        std::future::pending().await
    };
    tokio::select! {
        tried = try_out(job, &template) => tried?,
        never = give_up => never,
    }
    if cancel.is_cancelled() { Err(Failure::cancelled()) } else { Ok(template) }
}

/// Only a version from which a sandbox has started may replace one that works.
async fn try_out(job: &Job, Template { image, .. }: &Template) -> Result<(), Failure> {
    let tools = &job.tools;
    job.build.log.say("starting a sandbox from the result");
    let ticket = tools.memory.admit(&image.resources).await.or_fail("boot_failed")?;
    let prepared = tools.backend.clone().prepare(image).await.or_fail("snapshot_failed")?;
    let machine = prepared.spawn(&new_id(), Spawn::new(Lifetime::Lasting, true)).await;
    let sandbox = Temporary::new(machine.or_fail("boot_failed")?, ticket, &tools.tasks);
    let (agent, context) = (sandbox.machine.agent(), image.prestart.context.clone());
    agent.warm(&image.prestart, None).await.or_fail("boot_failed")?;
    // This needs no shell. It is refused if the user is missing, and else does nothing.
    let probe = Program::Build(BuildTask::AddUser { name: context.user.clone(), sudo: false });
    agent.exec(Command::new(probe, context), None).await.map(drop).or_fail("boot_failed")
}
