//! Giving an exec its process: a waiting interpreter, a blank child or a new one.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use simmer_protocol::{Exec, Program};
use tokio::io::AsyncWriteExt;

use super::Processes;
use super::attachments::{Attached, receive_input};
use super::child::Child;
use super::launch::{Launch, has_input_file};
use super::meter::Baseline;
use super::script::Script;
use super::spares::{Offer, Waiting};
use crate::account::as_user;
use crate::connection::Reader;
use crate::failure::{Explain, Result};
use crate::files::make_folders;

pub struct Started {
    pub child: Child,
    pub was_waiting: bool,
    pub baseline: Baseline,
    /// Keep them until the program has ended.
    pub files: (Option<Script>, Attached),
}

impl Processes {
    /// `reader` has what follows the exec, unless it is a job's.
    pub(super) async fn start(&self, exec: &Exec, reader: Option<&mut Reader>) -> Result<Started> {
        let launch = Launch::plan(exec)?;
        let (folder, owner) = (&launch.working_dir, &launch.account);
        if exec.manner.has_default_dir {
            // If this fails, so does entering it, which says why.
            let _ = make_folders(Path::new(folder), owner);
        }
        let (mut attached, mut input, mut script) = (Attached::default(), None, None);
        if let Some(reader) = reader {
            attached = Attached::receive(&exec.attachments, folder, owner, reader).await?;
            if has_input_file(exec) {
                input = receive_input(reader).await?;
            }
        }
        if let Program::Code { language, code, .. } = &exec.program {
            script = Some(
                self.scripts.write(folder, *language, code, owner).or_cannot("write the code")?,
            );
        }
        let offer = match exec.is_internal {
            true => None,
            false => self.spares.serve(exec, &launch, script.as_ref(), &self.reaper).await,
        };
        let (served, snapshot) = match offer {
            Some(Offer::Waiting(waiting)) => {
                (self.hand_over(waiting, &launch, input.as_ref()).await, None)
            }
            Some(Offer::NodeSnapshot(file)) => (None, Some(file)),
            None => (None, None),
        };
        let was_waiting = served.is_some();
        let (mut child, baseline) = match served {
            Some(served) => served,
            None => {
                let baseline = Baseline::take(&self.groups, None, 0);
                (
                    self.start_new(exec, launch, script.as_ref(), input.as_ref(), snapshot).await?,
                    baseline,
                )
            }
        };
        self.is_unused.set(false);
        if exec.terminal.is_none() && (!exec.stdin || has_input_file(exec)) {
            child.stdin = None;
        }
        Ok(Started { child, was_waiting, baseline, files: (script, attached) })
    }

    /// If this fails, the interpreter sees its channel close, and ends.
    async fn hand_over(
        &self,
        waiting: Waiting,
        launch: &Launch,
        input: Option<&File>,
    ) -> Option<(Child, Baseline)> {
        let Waiting { mut child, request, imports_kib } = waiting;
        child.fill_input_file(input).ok()?;
        if launch.has_kernel_limits() {
            as_user(launch.account.uid, launch.account.gid, || launch.limit(Some(child.pid)))
                .ok()?;
        }
        let baseline = Baseline::take(&self.groups, Some(child.group), imports_kib);
        child.channel.write_all(request.as_bytes()).await.ok()?;
        Some((child, baseline))
    }

    async fn start_new(
        &self,
        exec: &Exec,
        mut launch: Launch,
        script: Option<&Script>,
        input: Option<&File>,
        snapshot: Option<OwnedFd>,
    ) -> Result<Child> {
        match (&exec.program, script) {
            (Program::Code { language, .. }, Some(script)) => {
                launch.run_file(*language, script.path(), exec)?
            }
            // A Python that a command starts has no driver to flush its lines.
            _ if exec.manner.is_watched && exec.terminal.is_none() => {
                launch.env.entry("PYTHONUNBUFFERED".into()).or_insert_with(|| "1".into());
            }
            _ => {}
        }
        let is_plain = exec.terminal.is_none();
        if snapshot.is_some() {
            launch.use_node_snapshot();
        }
        if self.is_unused.replace(false)
            && is_plain
            && launch.is_program()
            && self.groups.is_whole()
        {
            return Child::spawn(&launch, input, &self.reaper, snapshot);
        }
        let may_be_blank = is_plain && !exec.is_internal && snapshot.is_none();
        let mut child = match may_be_blank.then(|| self.spares.take_blank()).flatten() {
            Some(child) => child,
            None => Child::fork(&self.groups, &self.reaper, exec.terminal, snapshot)
                .or_cannot("start a process")?,
        };
        child.fill_input_file(input).or_cannot("keep the input")?;
        child.start(&launch).await?;
        Ok(child)
    }
}
