//! Asking the agent for a [`Service`], and reading what it answers.

use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use simmer_protocol::services::{KernelCall, MAX_ITEM, Service};
use simmer_protocol::{Frame, Reply, Request};

use super::connection::Connection;
use super::{Agent, PRESTART_PATIENCE, REPLY_TIMEOUT, Result, unexpected_reply, unix_ms, within};

pub enum Piece<T> {
    Stdout(Bytes),
    Stderr(Bytes),
    Item(T),
}

/// Dropping this ends nothing in the sandbox.
pub struct Feed {
    agent: Arc<Agent>,
    connection: Option<Connection>,
    /// The length of the item that is arriving, and its bytes so far.
    item: Option<(usize, Vec<u8>)>,
}

impl Agent {
    /// Returns once the first item has come, with that. An answer with none reads as `null`.
    pub async fn follow<T: DeserializeOwned>(
        self: &Arc<Self>,
        service: Service,
        input: Option<&[u8]>,
    ) -> Result<(T, Feed)> {
        let patience = match &service {
            // It may wait behind cells that run for as long as their callers like.
            Service::Kernel(KernelCall::Run(_)) => PRESTART_PATIENCE * 144,
            Service::Kernel(KernelCall::Create { .. } | KernelCall::Restart(_)) => {
                PRESTART_PATIENCE
            }
            _ => REPLY_TIMEOUT,
        };
        within(patience, async {
            let mut connection =
                self.open(&Request::Service { service, unix_ms: unix_ms() }).await?;
            if let Some(input) = input {
                connection.writer.data(input).await?;
                connection.writer.message(&Request::EndOfFile).await?;
            }
            let mut feed = Feed { agent: self.clone(), connection: Some(connection), item: None };
            let first = match feed.next().await? {
                Some(Piece::Item(first)) => first,
                None => serde_json::from_str("null").map_err(|_| unexpected_reply())?,
                Some(_) => return Err(unexpected_reply()),
            };
            Ok((first, feed))
        })
        .await
    }

    /// Calls a service that answers with one item or none.
    pub async fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        service: Service,
        input: Option<&[u8]>,
    ) -> Result<T> {
        let (answer, feed) = self.follow(service, input).await?;
        feed.finish().await.map(|()| answer)
    }
}

impl Feed {
    /// `None` at the end. Safe to cancel.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Piece<T>>> {
        loop {
            let Some(connection) = &mut self.connection else { return Ok(None) };
            match (connection.reader.next().await?, &mut self.item) {
                (Some(Frame::Data(data)), Some((length, json)))
                    if (1..=*length - json.len()).contains(&data.len()) =>
                {
                    json.extend_from_slice(&data);
                    if let Some((_, json)) =
                        self.item.take_if(|(length, json)| json.len() == *length)
                    {
                        let item = serde_json::from_slice(&json).map_err(|_| unexpected_reply())?;
                        return Ok(Some(Piece::Item(item)));
                    }
                }
                (Some(Frame::Data(data)), None) => return Ok(Some(Piece::Stdout(data))),
                (Some(Frame::Stderr(data)), None) => return Ok(Some(Piece::Stderr(data))),
                (Some(Frame::Message(Reply::Item { length: length @ 1..=MAX_ITEM })), None) => {
                    self.item = Some((length, Vec::new()));
                }
                (Some(Frame::Message(Reply::Done)), None) => {
                    if let Some(done) = self.connection.take() {
                        self.agent.keep(done);
                    }
                }
                (other, _) => return Err(self.agent.unexpected(other)),
            }
        }
    }

    /// Reads the end that follows the last item, which frees the connection for another request.
    pub async fn finish(mut self) -> Result<()> {
        let rest = within(REPLY_TIMEOUT, self.next::<serde::de::IgnoredAny>()).await?;
        rest.map_or(Ok(()), |_| Err(unexpected_reply()))
    }
}
