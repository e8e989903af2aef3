//! Cutting files into chunks, and sending those that the bucket lacks.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use simmer_runtime::blocking;
use simmer_runtime::overlay::yield_to_requests;
use tokio::sync::{mpsc, oneshot};

use super::{Blob, CHUNK, Index, LANES, Layout, Storage};

const RESUME_WITHIN: Duration = Duration::from_secs(600);
static ZEROS: [u8; CHUNK] = [0; CHUNK];

pub struct Upload {
    pub blob: Blob,
    /// What the scope held before, and this does not use.
    pub(super) superseded: Vec<String>,
}

/// An upload's name, its base, and when it was last tried.
type Attempt = (String, Option<Blob>, Instant);

/// Uploads that have begun and not ended, by scope.
#[derive(Default)]
pub(super) struct Unfinished(Mutex<HashMap<String, Attempt>>);

impl Unfinished {
    /// The name for an upload. It is that of a failed one, whose objects it can then use, if those
    /// cannot be due for deletion: no upload has been recorded since, and they are recent.
    fn resume(&self, scope: &str, base: Option<&Blob>) -> String {
        let mut all = self.0.lock();
        all.retain(|_, (.., tried)| tried.elapsed() < RESUME_WITHIN);
        let name = match all.remove(scope) {
            Some((name, its_base, _)) if its_base.as_ref() == base => name,
            _ => hex::encode(rand::random::<[u8; 8]>()),
        };
        all.insert(scope.into(), (name.clone(), base.cloned(), Instant::now()));
        name
    }
}

struct Cutter {
    storage: Arc<Storage>,
    scope: String,
    upload: String,
    /// The objects that need not be sent, by hash.
    known: HashMap<String, String>,
    queue: mpsc::Sender<(String, Vec<u8>)>,
}

impl Cutter {
    /// Gives the content's object.
    fn add(&mut self, content: &[u8]) -> Result<String> {
        let hash = self.storage.sealer.hash(content);
        if let Some(object) = self.known.get(&hash) {
            return Ok(object.clone());
        }
        let object = format!("{}-{hash}", self.upload);
        let name = format!("{}/{object}", self.scope);
        let sealed = self.storage.sealer.seal(&name, content)?;
        self.storage.cache.put(&name, &sealed);
        self.queue.blocking_send((name, sealed)).context("the upload was given up")?;
        self.known.insert(hash, object.clone());
        Ok(object)
    }

    fn cut(&mut self, path: &Path) -> Result<Layout> {
        let file = File::open(path)?;
        let (length, mode) = file.metadata().map(|found| (found.len(), found.mode() & 0o777))?;
        let (mut chunks, mut buffer, mut offset) = (Vec::new(), vec![0; CHUNK], 0);
        while offset < length {
            offset = match rustix::fs::seek(&file, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => break,
                found => found? / CHUNK as u64 * CHUNK as u64,
            };
            let content = &mut buffer[..length.saturating_sub(offset).min(CHUNK as u64) as usize];
            file.read_exact_at(content, offset)?;
            if *content != ZEROS[..content.len()] {
                chunks.push((offset, self.add(content)?));
            }
            offset += CHUNK as u64;
        }
        Ok(Layout { length, mode, chunks })
    }

    /// Gives the index's object, and every object in use.
    fn cut_all(mut self, files: Vec<(&str, PathBuf)>) -> Result<(String, HashSet<String>)> {
        let mut index = Index::new();
        for (name, path) in files {
            index.insert(
                name.into(),
                self.cut(&path).with_context(|| format!("cannot upload {path:?}"))?,
            );
        }
        let own = self.add(&serde_json::to_vec(&index)?)?;
        let chunks = index.into_values().flat_map(|layout| layout.chunks).map(|(_, object)| object);
        Ok((own.clone(), chunks.chain([own]).collect()))
    }
}

impl Storage {
    /// Sends `files`, each under a name. `base` must be the scope's latest recorded upload.
    pub async fn upload(
        self: &Arc<Self>,
        scope: &str,
        files: Vec<(&'static str, PathBuf)>,
        base: Option<&Blob>,
    ) -> Result<Upload> {
        // Listed first, so that a later owner's objects cannot be among them.
        let present: HashSet<_> =
            self.bucket.list(scope).await?.into_iter().map(|(name, _)| name).collect();
        let mut reusable = Vec::new();
        if let Some(base) = base.filter(|base| present.contains(&base.0))
            && let Ok(index) = self.index(base).await
        {
            reusable.extend(index.into_values().flat_map(|layout| layout.chunks).map(|(_, it)| it));
            reusable.retain(|object| present.contains(&format!("{scope}/{object}")));
            reusable.extend(base.0.rsplit('/').next().map(String::from));
        }
        let upload = self.unfinished.resume(scope, base);
        let own = present.iter().filter_map(|name| name.rsplit('/').next());
        reusable.extend(own.filter(|object| object.starts_with(&upload)).map(String::from));
        let by_hash = |object: String| Some((object.split_once('-')?.1.into(), object));
        let ((queue, mut sealed), (done, cut)) = (mpsc::channel(LANES), oneshot::channel());
        let cutter = Cutter {
            storage: self.clone(),
            scope: scope.into(),
            upload,
            known: reusable.into_iter().filter_map(by_hash).collect(),
            queue,
        };
        std::thread::Builder::new().spawn(move || {
            yield_to_requests();
            let _ = done.send(cutter.cut_all(files));
        })?;
        let send =
            |(name, object): (String, _)| async move { self.bucket.put(&name, object).await };
        stream::poll_fn(move |task| sealed.poll_recv(task))
            .map(Ok)
            .try_for_each_concurrent(LANES, send)
            .await?;
        let (index, used) = cut.await??;
        self.unfinished.0.lock().remove(scope);
        let is_used = |name: &String| name.rsplit('/').next().is_some_and(|it| used.contains(it));
        let superseded = present.into_iter().filter(|name| !is_used(name)).collect();
        Ok(Upload { blob: Blob(format!("{scope}/{index}")), superseded })
    }

    /// Call this only once the upload is recorded in place of its base. It must have been the
    /// scope's only one.
    pub async fn drop_superseded(self: &Arc<Self>, upload: Upload) -> Result<()> {
        self.delete(upload.superseded).await
    }

    pub(super) async fn delete(self: &Arc<Self>, names: Vec<String>) -> Result<()> {
        self.bucket.delete(&names).await?;
        let this = self.clone();
        blocking(move || {
            names.iter().for_each(|name| this.cache.remove(name));
            Ok(())
        })
        .await
    }
}
