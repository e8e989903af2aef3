//! A download that is unpacked while it arrives. It passes through a file, so it can run ahead.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::{Condvar, Mutex};
use simmer_runtime::blocking;

use crate::Layers;

const BATCH: usize = 512 << 10;

#[derive(Default)]
struct State {
    /// The file is made by the first write, so that waiting layers hold no descriptor.
    file: Option<Arc<File>>,
    stored: u64,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Spool {
    shared: Arc<Shared>,
    layers: Layers,
    batch: Vec<u8>,
    length: u64,
}

/// Blocks until more has arrived, and fails if the [`Spool`] is dropped short of `size`.
pub struct Tail {
    shared: Arc<Shared>,
    offset: u64,
    size: u64,
}

pub fn spool(layers: &Layers, size: u64) -> (Spool, Tail) {
    let shared = Arc::<Shared>::default();
    let tail = Tail { shared: shared.clone(), offset: 0, size };
    (Spool { shared, layers: layers.clone(), batch: Vec::new(), length: 0 }, tail)
}

impl Spool {
    pub fn length(&self) -> u64 {
        self.length
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.batch.extend_from_slice(bytes);
        self.length += bytes.len() as u64;
        if self.batch.len() < BATCH { Ok(()) } else { self.flush().await }
    }

    pub async fn finish(mut self) -> Result<()> {
        self.flush().await
    }

    async fn flush(&mut self) -> Result<()> {
        let (shared, layers) = (self.shared.clone(), self.layers.clone());
        let (batch, end) = (std::mem::take(&mut self.batch), self.length);
        let store = blocking(move || {
            let file = shared.state.lock().file.clone();
            let file = file.map_or_else(|| layers.scratch_file().map(Arc::new), Ok)?;
            simmer_runtime::disk::check_room(&file)?;
            file.write_all_at(&batch, end - batch.len() as u64)?;
            let mut state = shared.state.lock();
            (state.file, state.stored) = (Some(file), end);
            shared.changed.notify_all();
            Ok(())
        });
        store.await.context("cannot store a download")
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.shared.changed.notify_all();
    }
}

impl Read for Tail {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.offset == self.size {
            return Ok(0);
        }
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while(&mut state, |now| now.stored == self.offset && !now.closed);
        let length = (state.stored - self.offset).min(buffer.len() as u64) as usize;
        let file = state.file.clone().filter(|_| state.stored > self.offset);
        drop(state);
        let file = file.ok_or_else(|| io::Error::other("the download stopped"))?;
        let count = file.read_at(&mut buffer[..length], self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
