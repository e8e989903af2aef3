//! Verifying and unpacking an image's layers. One thread decompresses while another writes.

use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest as _, Sha256};
use simmer_runtime::compression::decompress;
use tokio_util::sync::CancellationToken;

use super::Progress;
use super::manifest::Digest;
use crate::layers::{Draft, unpack, yield_to_requests};
use crate::{Layers, TooLarge};

const CHUNK: usize = 128 << 10;
const CHUNKS_AHEAD: usize = 32;

pub struct Layer {
    pub key: String,
    pub diff_id: Digest,
    /// None if the store has the layer.
    pub content: Option<Content>,
}

pub struct Content {
    pub bytes: Box<dyn Read + Send>,
    pub digest: Option<Digest>,
    pub size: u64,
}

/// Stores all of the missing layers, or none.
pub fn apply(
    image: Vec<Layer>,
    layers: &Layers,
    mut room: u64,
    progress: &Progress,
    cancel: &CancellationToken,
) -> Result<()> {
    let (mut lowers, mut drafts, count) = (Vec::new(), Vec::new(), image.len());
    for (number, Layer { key, diff_id, content }) in (1..).zip(image) {
        let name = format!("layer {number} of {count}");
        let (tree, size) = match content {
            None => {
                progress(format!("{name}: already here"));
                (layers.tree(&key), layers.size(&key))
            }
            Some(content) => {
                progress(format!("{name}: unpacking {:.1} MiB", content.size as f64 / 1048576.0));
                let job = Job { layers, lowers: &lowers, key: &key, room, cancel };
                let draft = job.run(content, &diff_id).context(name)?;
                let made = (draft.tree(), draft.size);
                drafts.push(draft);
                made
            }
        };
        lowers.insert(0, tree);
        room = room.checked_sub(size).ok_or(TooLarge)?;
    }
    ensure!(!cancel.is_cancelled(), "the pull was cancelled");
    if drafts.is_empty() { Ok(()) } else { layers.commit(&drafts) }
}

struct Job<'a> {
    layers: &'a Layers,
    lowers: &'a [PathBuf],
    key: &'a str,
    room: u64,
    cancel: &'a CancellationToken,
}

impl Job<'_> {
    fn run(&self, content: Content, diff_id: &Digest) -> Result<Draft> {
        let mut blob = Hashed(Cancellable(content.bytes, self.cancel), Sha256::new());
        let (sender, receiver) = sync_channel(CHUNKS_AHEAD);
        let (draft, inflated) = std::thread::scope(|scope| {
            let inflating = scope.spawn(|| inflate(&mut blob, sender, self.cancel));
            let tar = Chunks { receiver, chunk: io::Cursor::default() };
            let draft =
                self.layers.draft(self.lowers, self.key, || unpack(tar, self.room).map(drop));
            (draft, inflating.join())
        });
        if draft.as_ref().is_err_and(|error| error.is::<TooLarge>()) {
            return draft;
        }
        // Damage shows first as some other fault, so the digest is judged before those.
        if let Some(digest) = content.digest {
            io::copy(&mut blob, &mut io::sink())?;
            digest.verify(&blob.1.into())?;
        }
        let inflated = inflated.map_err(|_| anyhow!("a thread panicked"))?;
        let found = inflated.context("cannot decompress it")?;
        let draft = draft?;
        diff_id.verify(&found).context("it is not the layer that the config names")?;
        Ok(draft)
    }
}

/// Returns the digest of what it sent. It stops early if nothing is listening.
fn inflate(
    blob: impl Read,
    tar: SyncSender<Vec<u8>>,
    cancel: &CancellationToken,
) -> Result<Digest> {
    yield_to_requests();
    let mut blob = BufReader::with_capacity(CHUNK, blob);
    // An xz stream can ask for gigabytes of memory, and no image format allows one.
    ensure!(!blob.fill_buf()?.starts_with(b"\xfd7zXZ"), "xz is not supported");
    let mut plain = Hashed(Cancellable(decompress(blob)?, cancel), Sha256::new());
    loop {
        let mut chunk = Vec::with_capacity(CHUNK);
        (&mut plain).take(CHUNK as u64).read_to_end(&mut chunk)?;
        if chunk.is_empty() || tar.send(chunk).is_err() {
            return Ok(plain.1.into());
        }
    }
}

struct Hashed<R>(R, Sha256);

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.update(&buffer[..*count]))
    }
}

pub struct Cancellable<'a, R>(pub R, pub &'a CancellationToken);

impl<R: Read> Read for Cancellable<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.1.is_cancelled() {
            true => Err(io::Error::other("the pull was cancelled")),
            false => self.0.read(buffer),
        }
    }
}

struct Chunks {
    receiver: Receiver<Vec<u8>>,
    chunk: io::Cursor<Vec<u8>>,
}

impl BufRead for Chunks {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.chunk.fill_buf()?.is_empty() {
            self.chunk = io::Cursor::new(self.receiver.recv().unwrap_or_default());
        }
        self.chunk.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.chunk.consume(count);
    }
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.chunk.read(buffer)
    }
}
