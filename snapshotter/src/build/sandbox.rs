//! The sandbox in which a build's steps run.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use crate::{Settings, Stack, TooLarge};
use anyhow::{Context as _, Result, bail, ensure};
use simmer_common::{Error, new_id};
use simmer_egress::{Gate, Rules};
use simmer_protocol::{BuildTask, CHUNK, Context, Env, Program};
use simmer_runtime::agent::service::Tail;
use simmer_runtime::agent::{Command, Event, Input, Running};
use simmer_runtime::{Scratch, blocking, disk};
use tokio::sync::mpsc;

use super::caches;
use super::job::Job;
use super::log::LogStream;
use super::mask::Mask;
use super::temporary::Temporary;

/// One program of a step.
pub struct Action {
    pub program: Program,
    pub context: Context,
    pub input: Option<File>,
}

fn as_root(working_dir: &str) -> Context {
    Context { user: "root".into(), working_dir: working_dir.into(), ..Context::default() }
}

impl Action {
    pub fn of_build(task: BuildTask, input: Option<File>) -> Self {
        Self { program: Program::Build(task), context: as_root("/"), input }
    }
}

/// All that one step does in a sandbox.
#[derive(Default)]
pub struct Work {
    pub actions: Vec<Action>,
    /// What decides the result besides the actions. Never a secret.
    pub inputs: Vec<String>,
    pub is_offline: bool,
    /// Run first, to fill the paths in `mounted`. Those are no part of the result.
    pub set_up: Vec<Action>,
    pub mounted: Vec<String>,
    /// Folders to keep for a later step, and where.
    pub caches: Vec<(String, PathBuf)>,
    pub secrets: Vec<String>,
    pub secret_variables: Env,
}

impl Work {
    /// Whether its sandbox will then differ from what the layers hold.
    pub fn spoils_the_sandbox(&self) -> bool {
        self.is_offline || !self.mounted.is_empty()
    }
}

pub struct BuildSandbox {
    temporary: Temporary,
    resources: simmer_runtime::Resources,
    _derived: Scratch,
}

impl BuildSandbox {
    pub async fn open(
        job: &Job,
        stack: &Stack,
        settings: &Settings,
        is_offline: bool,
    ) -> Result<Self> {
        let derived = job.tools.backend.scratch();
        let template = job.tools.catalog.unfinished(&job.key, &derived, stack, settings);
        let tools = job.tools.clone();
        let start = async move {
            let resources = template.image.resources;
            let ticket = tools.memory.admit(&resources).await?;
            let machine = tools.backend.start_blank(&new_id(), &template.image).await;
            let temporary = Temporary::new(machine.map_err(Error::starting)?, ticket, &tools.tasks);
            Ok(Self { temporary, resources, _derived: derived })
        };
        let this = job.tools.tasks.finish(start).await?;
        let machine = &this.temporary.machine;
        machine.set_background(true)?;
        let rules = Rules { policy: job.template.recipe.network.clone(), ..Rules::default() };
        if !is_offline {
            simmer_egress::serve(
                &Gate::new(&job.tools.egress, machine.id(), rules, false),
                machine,
            )
            .await?;
        }
        Ok(this)
    }

    /// Its disk bounds what it can truly have changed, but for holes in files.
    pub fn layer_limit(&self) -> u64 {
        u64::from(self.resources.disk_mib) << 22
    }

    async fn start(
        &self,
        job: &Job,
        program: Program,
        mut context: Context,
        input: Option<mpsc::Receiver<Input>>,
    ) -> Result<Running> {
        job.tools.egress.equip(&mut context, &Rules::default());
        Ok(self.temporary.machine.agent().exec(Command::new(program, context), input).await?)
    }

    /// Returns what the actions changed, as a layer's archive.
    pub async fn run(&self, job: &Job, work: Work) -> Result<File> {
        for action in work.set_up {
            self.perform(job, action, &[]).await?;
        }
        let (step_is_running, input) = mpsc::channel(1);
        let changes = Program::Build(BuildTask::Changes { except: work.mounted.clone() });
        let mut watcher = self.start(job, changes, as_root("/"), Some(input)).await?;
        watcher.next().await?;
        for mut action in work.actions {
            action.context.env.extend(work.secret_variables.clone());
            self.perform(job, action, &work.secrets).await?;
        }
        drop(step_is_running);
        let mut layer = job.tools.catalog.layers.scratch_file()?;
        save(watcher, &mut layer, self.layer_limit())
            .await
            .context("cannot read what it changed")?;
        self.keep_caches(job, work.mounted, &work.caches).await?;
        Ok(layer.rewind().map(|()| layer)?)
    }

    /// What is mounted inside a cache, such as a secret, is no part of it. So children go before their parents.
    async fn keep_caches(
        &self,
        job: &Job,
        mut mounted: Vec<String>,
        caches: &[(String, PathBuf)],
    ) -> Result<()> {
        mounted.sort();
        for path in mounted.into_iter().rev() {
            if let Some((_, file)) = caches.iter().find(|(folder, _)| *folder == path)
                && let Err(error) = self.keep_cache(job, &path, file.clone()).await
            {
                job.build.log.say(format_args!("the cache at {path} is not kept: {error:#}"));
            }
            if caches
                .iter()
                .any(|(folder, _)| *folder != path && Path::new(&path).starts_with(folder))
            {
                let clear = Action::of_build(BuildTask::Clear { path, folder: None }, None);
                self.perform(job, clear, &[]).await?;
            }
        }
        Ok(())
    }

    async fn keep_cache(&self, job: &Job, folder: &str, path: PathBuf) -> Result<()> {
        let (draft, packer) = (
            job.tools.backend.scratch(),
            self.start(job, Program::Pack, as_root(folder), None).await?,
        );
        save(packer, &mut disk::create(&draft)?, caches::MAX_EACH).await?;
        blocking(move || caches::keep(&draft, &path)).await
    }

    async fn perform(
        &self,
        job: &Job,
        Action { program, context, input }: Action,
        secrets: &[String],
    ) -> Result<()> {
        let (sender, receiver) = mpsc::channel(2);
        let mut running =
            self.start(job, program, context, input.as_ref().map(|_| receiver)).await?;
        let feed = async move {
            let (Some(mut file), mut buffer) = (input, vec![0; CHUNK]) else { return Ok(()) };
            loop {
                let length = file.read(&mut buffer)?;
                if length == 0
                    || sender.send(Input::Data(buffer[..length].to_vec().into())).await.is_err()
                {
                    return anyhow::Ok(());
                }
            }
        };
        let (mut tail, mut masks) = (Tail::default(), [Mask::new(secrets), Mask::new(secrets)]);
        let mut show = |stream: LogStream, data: Option<&[u8]>| {
            let data = masks[stream as usize].push(data);
            tail.push(&data);
            job.build.log.output(stream, &data);
        };
        let follow = async {
            loop {
                match running.next().await? {
                    Event::Stdout(data) => show(LogStream::Stdout, Some(&data)),
                    Event::Stderr(data) => show(LogStream::Stderr, Some(&data)),
                    Event::Exit(exit) => {
                        [LogStream::Stdout, LogStream::Stderr]
                            .into_iter()
                            .for_each(|it| show(it, None));
                        return anyhow::Ok(exit);
                    }
                }
            }
        };
        let exit = tokio::select! {
            Err(error) = feed => return Err(error),
            exit = follow => exit?,
        };
        let limit = self.resources.memory_mib;
        ensure!(
            !exit.out_of_memory,
            tail.after(format_args!("it ran out of memory at {limit} MiB"))
        );
        ensure!(exit.code == 0, tail.after(format_args!("it exited with {}", exit.code)));
        Ok(())
    }
}

/// Writes a program's standard output to `file`.
async fn save(mut program: Running, file: &mut File, mut room: u64) -> Result<()> {
    let mut tail = Tail::default();
    loop {
        match program.next().await? {
            Event::Stdout(data) => {
                room = room.checked_sub(data.len() as u64).ok_or(TooLarge)?;
                disk::check_room(file).and_then(|()| file.write_all(&data))?;
            }
            Event::Stderr(data) => tail.push(&data),
            Event::Exit(exit) if exit.code == 0 => return Ok(()),
            Event::Exit(_) => bail!(tail.after("it failed")),
        }
    }
}
