//! Reaching a port on a sandbox's loopback.

use simmer_protocol::{Frame, Reply, Request};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::connection::Connection;
use super::{Agent, AgentError, REPLY_TIMEOUT, Result, within};

impl Agent {
    pub async fn dial(&self, port: u16) -> Result<UnixStream> {
        within(REPLY_TIMEOUT, async {
            let Connection { mut reader, writer, .. } = self.open(&Request::Dial { port }).await?;
            match reader.next().await? {
                Some(Frame::Message(Reply::Connected)) => {}
                other => return Err(self.unexpected(other)),
            }
            let stream = reader.into_inner().reunite(writer.into_inner());
            let mut stream = stream.map_err(|error| AgentError::Lost(error.to_string()))?;
            stream.write_u8(0).await?;
            Ok(stream)
        })
        .await
    }
}
