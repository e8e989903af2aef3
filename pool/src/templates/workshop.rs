//! The sandbox in which a build's steps run.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use simmer_egress::{Gate, Rules};
use simmer_protocol::{BuildTask, CHUNK, Context, Program};
use simmer_runtime::agent::service::Tail;
use simmer_runtime::agent::{Command, Event, Input, Running};
use simmer_runtime::{Lifetime, Scratch};
use simmer_snapshotter::{Settings, Stack, TooLarge};
use tokio::sync::mpsc;

use super::LogStream;
use super::build::Job;
use super::steps::Action;
use crate::admission::Claimant;
use crate::warm::Member;
use crate::{Error, new_id};

pub struct Workshop {
    member: Member,
    _derived: Scratch,
}

impl Workshop {
    pub async fn open(job: &Job, stack: &Stack, settings: &Settings) -> Result<Self> {
        let derived = job.engine.backend.scratch();
        let template = Arc::new(job.engine.catalog.unfinished(&job.key, &derived, stack, settings));
        let start = |engine: Arc<crate::Engine>| async move {
            let ticket = engine.admit(&template.image.resources, Claimant::Call).await?;
            let machine = engine.backend.start_build(&new_id(), &template.image).await;
            let (machine, reaper) = (machine.map_err(Error::starting)?, engine.reaper.clone());
            let member = Member::new(machine, Lifetime::Lasting, template, ticket, reaper);
            Ok(Self { member, _derived: derived })
        };
        let this = job.engine.finish(start).await?;
        let machine = &this.member.machine;
        machine.set_background(true)?;
        let rules = Rules { policy: job.template.recipe.network.clone(), ..Rules::default() };
        Gate::new(&job.engine.egress, machine.id(), rules, false).open(machine).await?;
        Ok(this)
    }

    /// Its disk bounds what it can truly have changed, but for holes in files.
    pub fn layer_limit(&self) -> u64 {
        u64::from(self.member.template.image.resources.disk_mib) << 22
    }

    async fn start(
        &self,
        job: &Job,
        program: Program,
        mut context: Context,
        input: Option<mpsc::Receiver<Input>>,
    ) -> Result<Running> {
        job.engine.egress.equip(&mut context, &Rules::default());
        Ok(self.member.machine.agent().exec(Command::new(program, context), input).await?)
    }

    /// Returns what the actions changed, as a layer's archive.
    pub async fn run(&self, job: &Job, actions: Vec<Action>) -> Result<File> {
        let (step_is_running, input) = mpsc::channel(1);
        let at_root =
            Context { user: "root".into(), working_dir: "/".into(), ..Context::default() };
        let mut watcher =
            self.start(job, Program::Build(BuildTask::Changes), at_root, Some(input)).await?;
        watcher.next().await?;
        for action in actions {
            self.perform(job, action).await?;
        }
        drop(step_is_running);
        let (mut layer, mut room, mut tail) =
            (job.engine.catalog.layers.scratch_file()?, self.layer_limit(), Tail::default());
        loop {
            match watcher.next().await.context("cannot read what it changed")? {
                Event::Stdout(data) => {
                    room = room.checked_sub(data.len() as u64).ok_or(TooLarge)?;
                    layer.write_all(&data)?;
                }
                Event::Stderr(data) => tail.push(&data),
                Event::Exit(exit) if exit.code == 0 => {
                    return Ok(layer.rewind().map(|()| layer)?);
                }
                Event::Exit(_) => bail!(tail.after("cannot read what it changed")),
            }
        }
    }

    async fn perform(&self, job: &Job, Action { program, context, input }: Action) -> Result<()> {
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
        let mut tail = Tail::default();
        let follow = async {
            loop {
                let (stream, data) = match running.next().await? {
                    Event::Stdout(data) => (LogStream::Stdout, data),
                    Event::Stderr(data) => (LogStream::Stderr, data),
                    Event::Exit(exit) => return anyhow::Ok(exit),
                };
                tail.push(&data);
                job.build.log.output(stream, &data);
            }
        };
        let exit = tokio::select! {
            Err(error) = feed => return Err(error),
            exit = follow => exit?,
        };
        let limit = self.member.template.image.resources.memory_mib;
        ensure!(
            !exit.out_of_memory,
            tail.after(format_args!("it ran out of memory at {limit} MiB"))
        );
        ensure!(exit.code == 0, tail.after(format_args!("it exited with {}", exit.code)));
        Ok(())
    }
}
