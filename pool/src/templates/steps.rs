//! Taking a build's steps, each from the cache if it is there.

use std::fs::File;
use std::sync::{Arc, Weak};

use anyhow::{Context as _, Result};
use serde_json::json;
use simmer_protocol::{BuildTask, Context, CopyTask, Env, Program, absolute};
use simmer_runtime::blocking;
use simmer_snapshotter::{Layers, Settings, Stack, Step, check_path, context, expand};
use tokio::sync::OwnedMutexGuard;

use super::build::{Failure, Job, OrFail};
use super::workshop::Workshop;

const INSTALL_SUDO: &str = r#"command -v sudo >/dev/null && exit
if command -v apt-get >/dev/null; then
  apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends sudo
elif command -v apk >/dev/null; then apk add --no-cache sudo
elif command -v dnf >/dev/null; then dnf install -y sudo
else echo 'the image has no sudo, and no apt, apk or dnf to install it with' >&2; exit 1
fi"#;

/// One program of a step.
pub struct Action {
    pub program: Program,
    pub context: Context,
    pub input: Option<File>,
}

/// A template in the making.
pub struct Draft<'a> {
    job: &'a Job,
    stack: Stack,
    settings: Settings,
    arguments: Env,
    /// Started at the first step that has to run, and holding all that `stack` does.
    workshop: Option<Workshop>,
}

fn summary(step: &Step) -> String {
    let text = match step {
        Step::Run(command) => format!("run {command}"),
        Step::Env { key, .. } => format!("env {key}"),
        Step::Arg { key, .. } => format!("arg {key}"),
        Step::Workdir(path) => format!("workdir {path}"),
        Step::User { name, .. } => format!("user {name}"),
        Step::Copy { sources, destination, .. } => {
            format!("copy {} {destination}", sources.join(" "))
        }
    };
    text[..text.floor_char_boundary(300)].into()
}

impl<'a> Draft<'a> {
    pub async fn new(job: &'a Job, (stack, inherited): (Stack, Settings)) -> Result<Self, Failure> {
        let recipe = &job.template.recipe;
        let (start_cmd, ready_cmd) = (recipe.spec.start_cmd.clone(), recipe.spec.ready_cmd.clone());
        let own = recipe.settings.clone();
        let own = Settings {
            start_cmd: own.start_cmd.or(start_cmd),
            ready_cmd: own.ready_cmd.or(ready_cmd),
            ..own
        };
        let mut settings = own.over(inherited);
        settings.workdir = settings.workdir.or_else(|| recipe.default_workdir.clone());
        let mut draft = Self { job, stack, settings, arguments: Env::new(), workshop: None };
        draft.stack = draft.completed().await?;
        Ok(draft)
    }

    async fn completed(&self) -> Result<Stack, Failure> {
        let (catalog, stack) = (self.job.engine.catalog.clone(), self.stack.clone());
        let workdir = self.settings.prestart().context.working_dir;
        blocking(move || catalog.completed(stack, &workdir)).await.or_fail("build_failed")
    }

    pub async fn finish(mut self) -> Result<(Stack, Settings), Failure> {
        let (job, base) = (self.job, self.stack.len());
        let steps = &job.template.recipe.spec.steps;
        for (index, step) in steps.iter().enumerate() {
            job.build.record.lock().stack.clone_from(&self.stack);
            let title = format!("step {} of {}: {}", index + 1, steps.len(), summary(step));
            job.build.log.say(&title);
            self.take(index, step).await.map_err(|failure| Failure {
                detail: format!("{title}: {}", failure.detail),
                ..failure
            })?;
        }
        self.workshop = None;
        if self.stack.len() > base {
            self.stack = self.completed().await?;
        }
        job.build.record.lock().stack.clone_from(&self.stack);
        self.settings.check().or_fail("build_failed")?;
        Ok((self.stack, self.settings))
    }

    /// What a step's programs see.
    fn context(&self) -> Context {
        let mut context = self.settings.prestart().context;
        context.env = self.arguments.clone().into_iter().chain(context.env).collect();
        context
    }

    /// Returns what to run, and a digest of its input.
    async fn plan(&mut self, index: usize, step: &Step) -> Result<(Vec<Action>, String)> {
        let context = self.context();
        let mut known = context.env.clone();
        known.entry("PATH".into()).or_insert_with(|| simmer_protocol::DEFAULT_PATH.into());
        let expand = |text: &str| expand(text, &known);
        let as_root = |program, input| {
            let context =
                Context { user: "root".into(), working_dir: "/".into(), ..context.clone() };
            Action { program, context, input }
        };
        let copy = |destination, is_one_file, owner, mode| {
            Program::Build(BuildTask::Copy(CopyTask { destination, is_one_file, owner, mode }))
        };
        let path = |field, text: &str| {
            let path = absolute(&context.working_dir, text);
            check_path(field, &path).map(|()| path)
        };
        let mut actions = Vec::new();
        match step {
            Step::Env { key, value } => drop(self.settings.env.insert(key.clone(), expand(value)?)),
            Step::Arg { key, value } => drop(self.arguments.insert(key.clone(), expand(value)?)),
            Step::Run(command) => {
                actions.push(Action {
                    program: Program::Shell(command.clone()),
                    context: context.clone(),
                    input: None,
                });
            }
            Step::Workdir(folder) => {
                let folder = self.settings.workdir.insert(path("workdir", &expand(folder)?)?);
                actions
                    .push(as_root(copy(folder.clone(), false, context.user.clone(), None), None));
            }
            Step::User { name, sudo } => {
                let name = self.settings.user.insert(expand(name)?).clone();
                actions.extend(sudo.then(|| as_root(Program::Shell(INSTALL_SUDO.into()), None)));
                actions
                    .push(as_root(Program::Build(BuildTask::AddUser { name, sudo: *sudo }), None));
            }
            Step::Copy { sources, destination, owner, mode } => {
                let (template, layers) =
                    (&self.job.template, self.job.engine.catalog.layers.clone());
                let id =
                    template.recipe.step_contexts.get(&index).or(template.recipe.context.as_ref());
                let key = context::key(
                    &template.team_id,
                    id.context("the build has no context to copy from")?,
                );
                let sources =
                    sources.iter().map(|source| expand(source)).collect::<Result<Vec<_>, _>>()?;
                let selected = blocking(move || context::select(&layers, &key, &sources)).await?;
                let destination = expand(destination)?;
                let is_one_file = selected.is_one_file && !destination.ends_with('/');
                let owner = expand(owner.as_deref().unwrap_or("root"))?;
                let program = copy(path("destination", &destination)?, is_one_file, owner, *mode);
                return Ok((vec![as_root(program, Some(selected.archive))], selected.digest));
            }
        }
        simmer_snapshotter::check_env("the environment", &self.context().env)?;
        Ok((actions, String::new()))
    }

    async fn take(&mut self, index: usize, step: &Step) -> Result<(), Failure> {
        let (job, settings) = (self.job, self.settings.clone());
        let (actions, input) = self.plan(index, step).await.or_fail("step_failed")?;
        if actions.is_empty() {
            return Ok(());
        }
        let programs: Vec<_> =
            actions.iter().map(|action| (&action.program, &action.context)).collect();
        let identity =
            json!(["step", job.template.team_id, job.template.recipe.cache_salt, programs, input]);
        let key = Layers::key(self.stack.last().map(String::as_str), &identity.to_string());
        let _making = job.hold_key(&key).await;
        if job.engine.catalog.layers.touch(&key) {
            // If another build made it, our sandbox lacks what it holds.
            self.workshop = None;
            job.build.log.say("cached");
        } else {
            let workshop = match self.workshop.take() {
                Some(workshop) => workshop,
                None => {
                    let next = std::mem::replace(&mut self.settings, settings);
                    let opened =
                        Workshop::open(job, &self.completed().await?, &self.settings).await;
                    self.settings = next;
                    opened.or_fail("boot_failed")?
                }
            };
            let changes = workshop.run(job, actions).await.or_fail("step_failed")?;
            let (layers, stack, key, limit) = (
                job.engine.catalog.layers.clone(),
                self.stack.clone(),
                key.clone(),
                workshop.layer_limit(),
            );
            blocking(move || layers.apply_tar(&stack, &key, changes, limit))
                .await
                .or_fail("step_failed")?;
            self.workshop = Some(workshop);
        }
        self.stack.push(key);
        Ok(())
    }
}

impl Job {
    /// Two builds that made the same layer at once could each go on from a different result.
    async fn hold_key(&self, key: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut making = self.engine.templates.making.lock();
            making.retain(|_, lock| lock.strong_count() > 0);
            let lock = making.get(key).and_then(Weak::upgrade).unwrap_or_default();
            making.insert(key.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
