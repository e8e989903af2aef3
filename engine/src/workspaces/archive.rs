//! Exporting and importing tar archives, in a throwaway sandbox that mounts a copy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use simmer_protocol::{Context, EXIT_DISK_FULL, Program, Request, WORKSPACE};
use simmer_runtime::agent::{Command, Event, Input};
use simmer_runtime::{Lifetime, Scratch};
use tokio::sync::mpsc;

use crate::{Engine, Error, Execution, Owner, Result, Session};

fn command(program: Program) -> Command {
    let context =
        Context { user: "root".into(), working_dir: WORKSPACE.into(), ..Context::default() };
    Command { timeout: Some(Duration::from_secs(3600)), ..Command::new(program, context) }
}

impl Engine {
    async fn open_copy(self: &Arc<Self>, owner: &Owner, copy: &Scratch) -> Result<Session> {
        // A team at its quota must still be able to get its data out.
        let owner =
            Owner { quotas: Default::default(), spill: crate::Spill::Never, ..owner.clone() };
        let (rules, now) = (Default::default(), Instant::now());
        let session = self.run_as(Lifetime::Lasting, &owner, None, None, rules, now).await?;
        session.machine.attach_workspace(copy).await?;
        Ok(session)
    }

    /// The archive is the program's standard output.
    pub async fn export_workspace(
        self: &Arc<Self>,
        owner: Owner,
        name: String,
        version: Option<u32>,
    ) -> Result<Execution> {
        self.finish(|engine| async move {
            let copy = engine
                .copy_of(&engine.hold_workspace(&owner.team_id, &name).await?, version)
                .await?;
            engine.open_copy(&owner, &copy).await?.exec(command(Program::Pack), None).await
        })
        .await
    }

    /// The workspace changes only once the whole archive has been unpacked.
    pub async fn import_workspace<E: From<Error>>(
        self: &Arc<Self>,
        owner: Owner,
        name: String,
        archive: impl Stream<Item = std::result::Result<Bytes, E>>,
    ) -> std::result::Result<(), E> {
        let prepare = |engine: Arc<Self>| async move {
            let held = engine.hold_free_workspace(&owner.team_id, &name).await?;
            let copy = engine.copy_of(&held, None).await?;
            Ok((engine.open_copy(&owner, &copy).await?, copy, held))
        };
        let (session, copy, held) = self.finish(prepare).await?;
        let (input, queue) = mpsc::channel(2);
        let mut unpacking = session.exec(command(Program::Unpack), Some(queue)).await?;
        let feed = async move {
            let mut archive = std::pin::pin!(archive);
            while let Some(chunk) = archive.next().await.transpose()? {
                if input.send(Input::Data(chunk)).await.is_err() {
                    break;
                }
            }
            Ok::<_, E>(())
        };
        tokio::select! {
            Err(cut_off) = feed => return Err(cut_off),
            outcome = succeeded(&mut unpacking) => outcome?,
        }
        let commit = |engine: Arc<Self>| async move {
            let machine = &unpacking.session.machine;
            let flushed = machine.agent().call(&Request::Sync, Duration::from_secs(600)).await;
            flushed.map_err(Error::from)?;
            machine.stop().await?;
            engine.replace_image(held, copy).await
        };
        Ok(self.finish(commit).await?)
    }
}

async fn succeeded(program: &mut Execution) -> Result<()> {
    let mut complaint = Vec::new();
    let code = loop {
        match program.next().await? {
            Event::Stderr(text) if complaint.len() < 4096 => complaint.extend(text),
            Event::Exit(exit) => break exit.code,
            _ => {}
        }
    };
    let message =
        format!("cannot unpack the archive: {}", String::from_utf8_lossy(&complaint).trim());
    match code {
        0 => Ok(()),
        EXIT_DISK_FULL => Err(Error::DiskFull(message)),
        _ => Err(Error::Invalid(message)),
    }
}
