//! Streaming files to and from a sandbox.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use simmer_protocol::{Frame, Reply, Request, WriteFile};

use super::connection::Connection;
use super::{Agent, AgentError, REPLY_TIMEOUT, Result, within};

pub struct Download {
    agent: Arc<Agent>,
    connection: Option<Connection>,
}

impl Agent {
    /// Returns the size. If `content` fails, so does this, and the old file stays.
    pub async fn write_file<E: From<AgentError>>(
        &self,
        request: WriteFile,
        content: impl Stream<Item = std::result::Result<Bytes, E>>,
    ) -> std::result::Result<u64, E> {
        let mut connection = within(REPLY_TIMEOUT, self.open(&Request::WriteFile(request))).await?;
        let Connection { reader, writer, .. } = &mut connection;
        let send = async {
            let (mut content, mut size) = (std::pin::pin!(content), 0);
            while let Some(chunk) = content.next().await.transpose()? {
                within(REPLY_TIMEOUT, async { Ok(writer.data(&chunk).await?) }).await?;
                size += chunk.len() as u64;
            }
            within(REPLY_TIMEOUT, async { Ok(writer.message(&Request::EndOfFile).await?) }).await?;
            Ok::<_, E>(size)
        };
        let size = tokio::select! {
            biased;
            size = send => size?,
            // Only a refusal comes early.
            early = reader.next() => return Err(self.unexpected(early.map_err(AgentError::from)?).into()),
        };
        match within(REPLY_TIMEOUT, async { Ok(reader.next().await?) }).await? {
            Some(Frame::Message(Reply::Done)) => self.keep(connection),
            other => return Err(self.unexpected(other).into()),
        }
        Ok(size)
    }

    pub async fn read_file(self: &Arc<Self>, path: String) -> Result<Download> {
        within(REPLY_TIMEOUT, async {
            let mut connection = self.open(&Request::ReadFile { path }).await?;
            match connection.reader.next().await? {
                Some(Frame::Message(Reply::Reading)) => {
                    Ok(Download { agent: self.clone(), connection: Some(connection) })
                }
                other => Err(self.unexpected(other)),
            }
        })
        .await
    }
}

impl Download {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let Some(mut connection) = self.connection.take() else { return Ok(None) };
        match within(REPLY_TIMEOUT, async { Ok(connection.reader.next().await?) }).await? {
            Some(Frame::Data(data)) if !data.is_empty() => {
                self.connection = Some(connection);
                Ok(Some(data))
            }
            Some(Frame::Message(Reply::Done)) => {
                self.agent.keep(connection);
                Ok(None)
            }
            other => Err(self.agent.unexpected(other)),
        }
    }
}
