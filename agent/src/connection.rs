//! One connection from the host, and the ways to answer on it.

use std::io;
use std::rc::Rc;

use serde::Serialize;
use simmer_protocol::services::MAX_ITEM;
use simmer_protocol::{Failure, FrameReader, FrameWriter, Reply};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use crate::failure::{Explain, Result};

pub type Reader = FrameReader<OwnedReadHalf>;

pub type Writer = FrameWriter<OwnedWriteHalf>;

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub async fn give(writer: &mut Writer, item: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(item).or_cannot("answer")?;
    if json.len() > MAX_ITEM {
        return Err(Failure::invalid("the answer is larger than 32 MiB"));
    }
    Piece::Item(json.into()).send(writer).await.or_cannot("answer")
}

/// Something for the host, from a process that does not depend on the host's being there.
#[derive(Clone)]
pub enum Piece {
    Output(Stream, Rc<[u8]>),
    Item(Rc<[u8]>),
}

impl Piece {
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
    mut notes: mpsc::Receiver<Piece>,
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

pub async fn hang_up(reader: &mut Reader) {
    while let Ok(Some(_)) = reader.next::<simmer_protocol::Request>().await {}
}
