//! Taking a build's steps, each from the cache if it is there.

use std::collections::HashMap;

use crate::plan::{Command, Op, Plan};
use crate::{Layers, Settings, Stack, check_env};
use anyhow::Result;
use serde_json::json;
use simmer_protocol::{BuildTask, Context, CopyTask, Env, Program};
use simmer_runtime::blocking;

use super::base::StageImage;
use super::inputs::Inputs;
use super::job::{Failure, Job, OrFail};
use super::sandbox::{Action, BuildSandbox, Work};

/// Arguments that steps get without declaring them, in either case.
const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];
const INSTALL_SUDO: &str = r#"command -v sudo >/dev/null && exit
if command -v apt-get >/dev/null; then
  apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends sudo
elif command -v apk >/dev/null; then apk add --no-cache sudo
elif command -v dnf >/dev/null; then dnf install -y sudo
else echo 'the image has no sudo, and no apt, apk or dnf to install it with' >&2; exit 1
fi"#;

/// A stage in the making.
pub struct StageBuilder<'a> {
    job: &'a Job,
    plan: &'a Plan,
    made: StageImage,
    /// How many layers it started with.
    base: usize,
    has_own_cmd: bool,
    /// Started at the first step that has to run, and holding all that the stack does.
    sandbox: Option<BuildSandbox>,
}

impl<'a> StageBuilder<'a> {
    pub async fn new(job: &'a Job, plan: &'a Plan, mut made: StageImage) -> Result<Self, Failure> {
        let recipe = &job.template.recipe;
        let (start_cmd, ready_cmd) = (recipe.spec.start_cmd.clone(), recipe.spec.ready_cmd.clone());
        let own = recipe.settings.clone();
        let own = Settings {
            start_cmd: own.start_cmd.or(start_cmd),
            ready_cmd: own.ready_cmd.or(ready_cmd),
            ..own
        };
        made.settings = own.over(made.settings);
        made.settings.workdir = made.settings.workdir.or_else(|| recipe.default_workdir.clone());
        made.arguments = plan.given.clone();
        made.arguments.retain(|name, _| PROXIES.contains(&&*name.to_uppercase()));
        made.stack = job.completed(&made.stack, &made.settings).await?;
        Ok(Self::after(job, plan, made))
    }

    /// Goes on from an earlier stage.
    pub fn after(job: &'a Job, plan: &'a Plan, made: StageImage) -> Self {
        job.keep_layers(&made.stack);
        Self { job, plan, base: made.stack.len(), made, has_own_cmd: false, sandbox: None }
    }

    pub fn take_triggers(&mut self) -> Vec<String> {
        std::mem::take(&mut self.made.inherited.triggers)
    }

    pub fn close_sandbox(&mut self) {
        self.sandbox = None;
    }

    pub async fn finish(mut self) -> Result<StageImage, Failure> {
        self.close_sandbox();
        if self.made.stack.len() > self.base {
            self.made.stack = self.job.completed(&self.made.stack, &self.made.settings).await?;
            self.job.keep_layers(&self.made.stack);
        }
        Ok(self.made)
    }

    /// What a step's programs see.
    fn context(&self) -> Context {
        let mut context = self.made.settings.prestart().context;
        context.env = self.made.arguments.clone().into_iter().chain(context.env).collect();
        context
    }

    pub fn variables(&self) -> Env {
        let mut known = self.context().env;
        known.entry("PATH".into()).or_insert_with(|| simmer_protocol::DEFAULT_PATH.into());
        known
    }

    /// Changes the settings, and returns whatever has to run besides.
    async fn plan(
        &mut self,
        number: usize,
        op: &Op,
        sources: &HashMap<String, Stack>,
    ) -> Result<Work> {
        let (context, variables) = (self.context(), self.variables());
        let mut inputs =
            Inputs { job: self.job, number, sources, variables, working_dir: &context.working_dir };
        let (StageImage { settings, inherited, arguments, .. }, mut work) =
            (&mut self.made, Work::default());
        match op {
            Op::Env(pairs) => {
                for (name, value) in pairs {
                    settings.env.insert(name.clone(), inputs.expand(value)?);
                }
            }
            Op::Arg(declared) => {
                for (name, default) in declared {
                    let value = match (self.plan.given.get(name), default) {
                        (None, Some(default)) => Some(inputs.expand(default)?),
                        (given, _) => given.or(self.plan.globals.get(name)).cloned(),
                    };
                    arguments.extend(value.map(|value| (name.clone(), value)));
                    inputs
                        .variables
                        .extend(arguments.clone().into_iter().chain(settings.env.clone()));
                }
            }
            Op::Run(run) => {
                let program = match &run.command {
                    Command::Text(text) if inherited.shell.is_none() => {
                        Program::Shell(text.clone())
                    }
                    command => Program::Argv(inherited.arguments(command)),
                };
                inputs.mount_all(&run.mounts, &mut work).await?;
                work.is_offline = run.is_offline;
                work.actions.push(Action { program, context: context.clone(), input: None });
            }
            Op::Workdir(folder) => {
                let destination = settings.workdir.insert(inputs.path("workdir", folder)?).clone();
                let task = CopyTask {
                    destination,
                    is_one_file: false,
                    owner: Some(context.user.clone()),
                    mode: None,
                };
                work.actions.push(Action::of_build(BuildTask::Copy(task), None));
            }
            Op::User { name, sudo, creates } => {
                let name = settings.user.insert(inputs.expand(name)?).clone();
                let context =
                    Context { user: "root".into(), working_dir: "/".into(), ..context.clone() };
                let install =
                    Action { program: Program::Shell(INSTALL_SUDO.into()), context, input: None };
                work.actions.extend(sudo.then_some(install));
                work.actions.extend(
                    (*creates || *sudo)
                        .then(|| Action::of_build(BuildTask::AddUser { name, sudo: *sudo }, None)),
                );
            }
            Op::Copy(copy) => work = inputs.copy(copy).await?,
            Op::Shell(shell) => inherited.shell = Some(shell.clone()),
            Op::Entrypoint(command) => {
                (inherited.entrypoint, inherited.names_a_process) =
                    (inherited.arguments(command), true);
                // An inherited command was meant for another entry point.
                inherited.cmd.retain(|_| self.has_own_cmd);
            }
            Op::Cmd(command) => {
                (inherited.cmd, inherited.names_a_process) = (inherited.arguments(command), true);
                self.has_own_cmd = true;
            }
            Op::OnBuild(text) => inherited.triggers.push(text.clone()),
        }
        check_env("the environment", &self.context().env)?;
        Ok(work)
    }

    pub async fn take(
        &mut self,
        number: usize,
        op: &Op,
        sources: &HashMap<String, Stack>,
    ) -> Result<(), Failure> {
        let (job, settings) = (self.job, self.made.settings.clone());
        let work = self.plan(number, op, sources).await.or_fail("step_failed")?;
        if work.actions.is_empty() {
            return Ok(());
        }
        let programs: Vec<_> =
            work.actions.iter().map(|action| (&action.program, &action.context)).collect();
        let (team_id, salt) = (&job.template.team_id, &job.template.recipe.cache_salt);
        let identity =
            json!(["step", team_id, salt, programs, work.inputs.join("\n"), work.is_offline]);
        let stack = self.made.stack.clone();
        let key = Layers::key(stack.last().map(String::as_str), &identity.to_string());
        // Two builds that made the same layer at once could each go on from a different result.
        let _making = job.tools.making.lock(&key).await;
        // If another build made the layer, our sandbox lacks what it holds.
        let open = self.sandbox.take().filter(|_| !work.is_offline);
        job.peers.fetch_layer(&key).await.or_fail("step_failed")?;
        if job.tools.catalog.layers.touch(&key) {
            job.build.log.say("cached");
        } else {
            let sandbox = match open {
                Some(sandbox) => sandbox,
                None => {
                    let stack = job.completed(&stack, &settings).await?;
                    BuildSandbox::open(job, &stack, &settings, work.is_offline)
                        .await
                        .or_fail("boot_failed")?
                }
            };
            let (is_spoilt, limit) = (work.spoils_the_sandbox(), sandbox.layer_limit());
            let changes = sandbox.run(job, work).await.or_fail("step_failed")?;
            let (layers, key) = (job.tools.catalog.layers.clone(), key.clone());
            blocking(move || layers.apply_tar(&stack, &key, changes, limit))
                .await
                .or_fail("step_failed")?;
            self.sandbox = Some(sandbox).filter(|_| !is_spoilt);
        }
        self.made.stack.push(key);
        job.keep_layers(&self.made.stack);
        Ok(())
    }
}
