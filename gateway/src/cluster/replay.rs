//! A request's body that can be read again, by the next host or handler to try.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;

/// This is more than any JSON body, and than the sockets take of an upload before it is turned away.
const MAX_KEPT: usize = 16 << 20;

struct Recording {
    source: Body,
    /// This is `None` once it cannot be read again.
    kept: Option<Vec<Bytes>>,
    size: usize,
    has_ended: bool,
    /// Only the latest reader may go on.
    readers: u32,
}

pub struct ReplayBody {
    recording: Arc<Mutex<Recording>>,
    length: Option<u64>,
}

impl ReplayBody {
    pub fn new(source: Body) -> Self {
        let (length, kept) = (source.size_hint().exact(), Some(Vec::new()));
        let recording = Recording { source, kept, size: 0, has_ended: false, readers: 0 };
        Self { recording: Arc::new(recording.into()), length }
    }

    /// Gives the body from its start, or `None` if too much has been read for that.
    pub fn read(&self) -> Option<Body> {
        let mut recording = self.recording.lock();
        let again = recording.kept.clone()?.into_iter();
        recording.readers += 1;
        let (reader, left) = (recording.readers, self.length);
        Some(Body::new(Playback { recording: self.recording.clone(), again, reader, left }))
    }
}

impl Drop for ReplayBody {
    fn drop(&mut self) {
        self.recording.lock().kept = None;
    }
}

struct Playback {
    recording: Arc<Mutex<Recording>>,
    again: std::vec::IntoIter<Bytes>,
    reader: u32,
    left: Option<u64>,
}

impl Playback {
    fn poll_source(&self, task: &mut Context) -> Poll<Option<Result<Bytes, axum::Error>>> {
        let recording = &mut *self.recording.lock();
        if recording.readers != self.reader {
            return Poll::Ready(Some(Err(axum::Error::new("the call has gone elsewhere"))));
        } else if recording.has_ended {
            return Poll::Ready(None);
        }
        let next = ready!(Pin::new(&mut recording.source).poll_frame(task));
        let next = next.map(|frame| frame.map(|frame| frame.into_data().unwrap_or_default()));
        match &next {
            Some(Ok(data)) if recording.size + data.len() <= MAX_KEPT => {
                // An entry costs more than the byte that it may hold.
                recording.size += data.len().max(64);
                recording.kept.iter_mut().for_each(|kept| kept.push(data.clone()));
            }
            Some(_) => recording.kept = None,
            None => recording.has_ended = true,
        }
        Poll::Ready(next)
    }
}

impl HttpBody for Playback {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let next = match self.again.next() {
            Some(data) => Some(Ok(data)),
            None => ready!(self.poll_source(task)),
        };
        if let Some(Ok(data)) = &next {
            self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
        }
        Poll::Ready(next.map(|data| data.map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.left == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    fn replay_body(count: usize, size: usize) -> ReplayBody {
        let chunks = (0..count).map(move |n| Ok::<_, axum::Error>(vec![n as u8; size]));
        ReplayBody::new(Body::from_stream(futures_util::stream::iter(chunks)))
    }

    #[tokio::test]
    async fn a_body_is_whole_for_its_last_reader_or_refused() {
        let short = replay_body(3, 1);
        let mut first = short.read().unwrap();
        first.frame().await.unwrap().unwrap();
        for _ in 0..2 {
            assert_eq!(short.read().unwrap().collect().await.unwrap().to_bytes(), [0, 1, 2][..]);
        }
        assert!(first.frame().await.unwrap().is_err());

        let long = replay_body(17, 1 << 20);
        assert_eq!(long.read().unwrap().collect().await.unwrap().to_bytes().len(), 17 << 20);
        assert!(long.read().is_none());
    }
}
