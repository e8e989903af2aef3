//! Answering [`Service`] requests.

mod entries;
mod measure;
mod watch;

use std::io;
use std::rc::Rc;

use serde::Serialize;
use simmer_protocol::services::{FileCall, MAX_ITEM, Service};
use simmer_protocol::{Failure, FailureKind, Reply};
use tokio::sync::mpsc;

pub use self::watch::Watches;
use crate::account::Account;
use crate::exec::{Processes, Stream};
use crate::failure::{Explain, Result};
use crate::server::{Reader, Writer};

pub async fn answer(
    service: Service,
    processes: &Rc<Processes>,
    own_kernel: bool,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<()> {
    let (owner, path, call) = match service {
        Service::Job(call) => return processes.job(call, reader, writer).await,
        Service::Kernel(call) => return processes.kernel(call, reader, writer).await,
        Service::PollWatch(id) => return give(writer, &processes.watches.poll(id)?).await,
        Service::EndWatch(id) => return processes.watches.end(id),
        Service::Measure => return give(writer, &measure::take(processes, own_kernel)?).await,
        Service::Files { user, path, call } => {
            let owner = Account::find(&user)?;
            let path = owner.resolve(&path);
            (owner, path, call)
        }
    };
    match call {
        FileCall::Resolve => give(writer, &path).await,
        FileCall::Stat => give(writer, &entries::stat(&path)?).await,
        FileCall::List(depth) => give(writer, &entries::list(&path, depth).await?).await,
        FileCall::MakeDir => give(writer, &entries::make_dir(&path, &owner)?).await,
        FileCall::Move(to) => {
            let to = owner.resolve(&to);
            [&path, &to].into_iter().for_each(|path| processes.file_changed(path));
            give(writer, &entries::rename(&path, &to, &owner)?).await
        }
        FileCall::Remove => {
            processes.file_changed(&path);
            entries::remove(&path).await
        }
        FileCall::Annotate(notes) => give(writer, &entries::annotate(&path, &notes)?).await,
        FileCall::Follow(options) => watch::follow(&path, options, reader, writer).await,
        FileCall::Watch(options) => give(writer, &processes.watches.start(&path, options)?).await,
    }
}

pub fn missing(message: String) -> Failure {
    Failure { kind: FailureKind::NotFound, message }
}

pub fn exhausted(message: String) -> Failure {
    Failure { kind: FailureKind::Exhausted, message }
}

pub async fn give(writer: &mut Writer, item: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(item).or_cannot("answer")?;
    if json.len() > MAX_ITEM {
        return Err(Failure::invalid("the answer is larger than 32 MiB"));
    }
    Note::Item(json.into()).send(writer).await.or_cannot("answer")
}

/// Something for the host, from a process that does not depend on the host's being there.
#[derive(Clone)]
pub enum Note {
    Output(Stream, Rc<[u8]>),
    Item(Rc<[u8]>),
}

impl Note {
    pub fn item(item: &impl Serialize) -> Self {
        Self::Item(serde_json::to_vec(item).unwrap_or_default().into())
    }

    /// About what it takes in memory.
    pub fn weight(&self) -> usize {
        let (Self::Output(_, bytes) | Self::Item(bytes)) = self;
        bytes.len() + 64
    }

    pub async fn send(&self, writer: &mut Writer) -> io::Result<()> {
        match self {
            Self::Output(Stream::Stdout, data) => writer.data(data).await,
            Self::Output(Stream::Stderr, data) => writer.stderr(data).await,
            Self::Item(json) => {
                writer.message(&Reply::Item { length: json.len() }).await?;
                writer.data(json).await
            }
        }
    }
}

/// Passes notes on until they end or the host hangs up.
pub async fn relay(
    mut notes: mpsc::Receiver<Note>,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<()> {
    loop {
        tokio::select! {
            note = notes.recv() => match note {
                Some(note) => note.send(writer).await.or_cannot("answer")?,
                None => return Ok(()),
            },
            () = hang_up(reader) => return Ok(()),
        }
    }
}

async fn hang_up(reader: &mut Reader) {
    while let Ok(Some(_)) = reader.next::<simmer_protocol::Request>().await {}
}
