//! Framing: a big-endian `u32` length, a kind byte, then that many bytes.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The most data that a writer puts in one frame.
pub const CHUNK: usize = 128 * 1024;
/// The largest frame that the host accepts from an agent.
pub const MAX_REPLY: usize = CHUNK;
/// The largest frame that an agent accepts: code and environment, JSON-escaped.
pub const MAX_REQUEST: usize = 16 * 1024 * 1024;

const HEADER: usize = 5;
const MESSAGE: u8 = 0;
const DATA: u8 = 1;
const STDERR: u8 = 2;

#[derive(Debug, PartialEq)]
pub enum Frame<M> {
    Message(M),
    /// Standard input, standard output or a piece of a file.
    Data(Bytes),
    Stderr(Bytes),
}

pub struct FrameReader<R> {
    source: R,
    buffer: BytesMut,
    limit: usize,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    pub fn new(source: R, limit: usize) -> Self {
        Self { source, buffer: BytesMut::new(), limit }
    }

    /// The next frame, or `None` if the peer closed between frames. Safe to cancel.
    pub async fn next<M: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<M>>> {
        loop {
            let mut wanted = HEADER;
            if let Some(length) = self.buffer.first_chunk::<4>() {
                let length = u32::from_be_bytes(*length) as usize;
                if length > self.limit {
                    return Err(invalid(format!("frame of {length} bytes is over the limit")));
                }
                wanted += length;
                if self.buffer.len() >= wanted {
                    return decode(self.buffer.split_to(wanted).freeze()).map(Some);
                }
            }
            self.buffer.reserve((wanted - self.buffer.len()).max(2048));
            if self.source.read_buf(&mut self.buffer).await? == 0 {
                return match self.buffer.is_empty() {
                    true => Ok(None),
                    false => Err(io::ErrorKind::UnexpectedEof.into()),
                };
            }
        }
    }

    /// Whatever was read past the last frame is lost.
    pub fn into_inner(self) -> R {
        self.source
    }

    /// Frees the buffer, which an idle connection would otherwise keep at its largest size.
    pub fn shrink(&mut self) {
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
    }
}

fn decode<M: DeserializeOwned>(mut frame: Bytes) -> io::Result<Frame<M>> {
    frame.advance(4);
    match frame.get_u8() {
        MESSAGE => serde_json::from_slice(&frame)
            .map(Frame::Message)
            .map_err(|error| invalid(format!("unreadable message at byte {}", error.column()))),
        DATA => Ok(Frame::Data(frame)),
        STDERR => Ok(Frame::Stderr(frame)),
        kind => Err(invalid(format!("unknown frame kind {kind}"))),
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

/// Writes frames. A cancelled write leaves half a frame, so the connection must then be dropped.
pub struct FrameWriter<W>(W);

impl<W: AsyncWrite + Unpin> FrameWriter<W> {
    pub fn new(sink: W) -> Self {
        Self(sink)
    }

    pub fn into_inner(self) -> W {
        self.0
    }

    pub async fn message(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.frame(MESSAGE, &serde_json::to_vec(message)?).await
    }

    pub async fn data(&mut self, data: &[u8]) -> io::Result<()> {
        self.chunks(DATA, data).await
    }

    pub async fn stderr(&mut self, data: &[u8]) -> io::Result<()> {
        self.chunks(STDERR, data).await
    }

    async fn chunks(&mut self, kind: u8, data: &[u8]) -> io::Result<()> {
        for chunk in data.chunks(CHUNK) {
            self.frame(kind, chunk).await?;
        }
        Ok(())
    }

    async fn frame(&mut self, kind: u8, payload: &[u8]) -> io::Result<()> {
        let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
        let mut header = [0; HEADER];
        let mut cursor = &mut header[..];
        cursor.put_u32(length);
        cursor.put_u8(kind);
        self.0.write_all_buf(&mut Buf::chain(&header[..], payload)).await
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Reply;

    fn block_on<T>(future: impl Future<Output = T>) -> T {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header_alone() {
        let mut reader = FrameReader::new(&[0xff, 0xff, 0xff, 0xff][..], MAX_REPLY);
        let error = block_on(reader.next::<Reply>()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    proptest! {
        #[test]
        fn data_survives_any_split(data: Vec<u8>, pipe_size in 1..64usize) {
            let (near, far) = tokio::io::duplex(pipe_size);
            let send = async {
                let mut writer = FrameWriter::new(near);
                writer.data(&data).await.unwrap();
                writer.message(&Reply::Done).await.unwrap();
            };
            let receive = async {
                let mut reader = FrameReader::new(far, MAX_REPLY);
                let mut received = Vec::new();
                while let Some(Frame::Data(chunk)) = reader.next::<Reply>().await.unwrap() {
                    received.extend(chunk);
                }
                received
            };
            let ((), received) = block_on(async { tokio::join!(send, receive) });
            prop_assert_eq!(received, data);
        }

        #[test]
        fn noise_never_yields_more_than_it_holds(noise in prop::collection::vec(0..4u8, 0..200)) {
            let mut reader = FrameReader::new(&noise[..], MAX_REPLY);
            let mut consumed = 0;
            while let Ok(Some(Frame::Data(data) | Frame::Stderr(data))) =
                block_on(reader.next::<Reply>())
            {
                consumed += HEADER + data.len();
            }
            prop_assert!(consumed <= noise.len());
        }
    }
}
