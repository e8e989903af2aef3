//! Counting a sandbox's bytes, and keeping them to its pace.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use simmer_runtime::bulk_throttle::Pace;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// All of one sandbox's connections, both ways.
#[derive(Default)]
pub struct Traffic {
    bytes: AtomicU64,
    pace: Pace,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }
}

/// One connection's bytes in one direction.
#[derive(Clone)]
pub struct Count {
    own: Arc<AtomicU64>,
    traffic: Arc<Traffic>,
}

impl Count {
    pub fn new(traffic: &Arc<Traffic>) -> Self {
        Self { own: Arc::default(), traffic: traffic.clone() }
    }

    pub fn get(&self) -> u64 {
        self.own.load(Relaxed)
    }

    fn note(&self, bytes: usize) -> Option<Duration> {
        self.own.fetch_add(bytes as u64, Relaxed);
        self.traffic.bytes.fetch_add(bytes as u64, Relaxed);
        Some(self.traffic.pace.after(bytes as u64)).filter(|wait| !wait.is_zero())
    }

    /// Returns when more may pass.
    pub async fn add(&self, bytes: usize) {
        if let Some(wait) = self.note(bytes) {
            sleep(wait).await;
        }
    }
}

/// A reader or a writer whose bytes go to a [`Count`].
pub struct Counted<T> {
    inner: T,
    count: Count,
    wait: Option<Pin<Box<Sleep>>>,
}

impl<T> Counted<T> {
    pub fn new(inner: T, count: &Count) -> Self {
        Self { inner, count: count.clone(), wait: None }
    }

    fn poll_turn(&mut self, task: &mut Context) -> Poll<()> {
        self.wait.as_mut().map_or(Poll::Ready(()), |wait| wait.as_mut().poll(task))
    }

    fn note(&mut self, bytes: usize) {
        self.wait = self.count.note(bytes).map(|wait| Box::pin(sleep(wait)));
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Counted<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_turn(task));
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.inner).poll_read(task, buffer))?;
        self.note(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Counted<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_turn(task));
        Pin::new(&mut self.inner).poll_write(task, bytes).map_ok(|length| {
            self.note(length);
            length
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(task)
    }
}
