//! Packing and unpacking a workspace, in a throwaway sandbox that has mounted a copy of it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use simmer_common::{Error, Result};
use simmer_pool::{Execution, Session};
use simmer_protocol::{Context, EXIT_DISK_FULL, Program, WORKSPACE};
use simmer_runtime::agent::{Command, Event, Input};
use tokio::sync::mpsc;

fn command(program: Program) -> Command {
    let context =
        Context { user: "root".into(), working_dir: WORKSPACE.into(), ..Context::default() };
    Command { timeout: Some(Duration::from_secs(3600)), ..Command::new(program, context) }
}

/// The archive is the program's standard output.
pub async fn pack(session: Session) -> Result<Execution> {
    Arc::new(session).exec(command(Program::Pack), None).await
}

/// Gives the finished program, which keeps its sandbox alive.
pub async fn unpack<E: From<Error>>(
    session: Session,
    archive: impl Stream<Item = std::result::Result<Bytes, E>>,
) -> std::result::Result<Execution, E> {
    let (input, queue) = mpsc::channel(2);
    let mut unpacking = Arc::new(session).exec(command(Program::Unpack), Some(queue)).await?;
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
    Ok(unpacking)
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
