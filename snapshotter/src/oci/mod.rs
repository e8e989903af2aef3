//! Pulling an image into the store of layers, from a registry or from files on this host.

mod apply;
mod credentials;
mod endpoint;
mod image;
mod local;
mod manifest;
mod registry;
mod source;
mod spool;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, future, stream};
use simmer_protocol::Env;
use simmer_runtime::blocking;
use tokio_util::sync::CancellationToken;

use self::apply::{Content, Layer};
pub use self::credentials::{Credentials, Unusable};
use self::image::{Blob, Image, Origin, blob_path};
use self::local::Files;
use self::manifest::Digest;
use self::registry::Registry;
pub use self::source::Source;
use crate::plan::Inherited;
use crate::{Layers, Stack, TooLarge, check_env};

/// The rest of [`crate::MAX_LAYERS`] is for a build's steps.
const MAX_IMAGE_LAYERS: usize = 200;
const PARALLEL_DOWNLOADS: usize = 3;

/// Decides whether and how each request, token services and redirects included, may be made.
#[async_trait]
pub trait Route: Send + Sync {
    /// The client must not follow redirects. An error is final.
    async fn client(&self, url: &reqwest::Url) -> Result<reqwest::Client>;
}

/// Takes a line for the build's log, from any thread.
pub type Progress = Arc<dyn Fn(String) + Send + Sync>;

#[derive(Clone)]
pub struct Pull {
    pub route: Arc<dyn Route>,
    /// Owns the layers that come with credentials or from a host path.
    pub team: String,
    /// These are for the image's own registry. A mirror never sees them.
    pub credentials: Option<Credentials>,
    /// Each registry may have a URL to try first.
    pub mirrors: BTreeMap<String, String>,
    /// The registries, as `host[:port]`, that speak plain HTTP.
    pub insecure: Vec<String>,
    /// The most that the image may take, packed or unpacked.
    pub max_bytes: u64,
    pub progress: Progress,
}

impl Pull {
    fn is_insecure(&self, host: &str) -> bool {
        self.insecure.iter().any(|listed| source::canonical(listed) == host)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Pulled {
    pub stack: Stack,
    /// The digest of the manifest or index that the source names, or of the config for a Docker
    /// archive.
    pub digest: String,
    pub env: Env,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub inherited: Inherited,
}

/// An image past `max_bytes` fails with [`TooLarge`]. A failed or dropped pull stores nothing.
pub async fn pull(source: &Source, options: Pull, layers: &Layers) -> Result<Pulled> {
    let cancel = CancellationToken::new();
    let _stops_threads = cancel.clone().drop_guard();
    Puller { source, options: &options, layers, cancel }.run().await.map_err(|error| {
        let limit = format!(", as an image may take {} MiB", options.max_bytes >> 20);
        let limit = if error.is::<TooLarge>() { limit.as_str() } else { "" };
        error.context(format!("cannot pull {source}{limit}"))
    })
}

struct Puller<'a> {
    source: &'a Source,
    options: &'a Pull,
    layers: &'a Layers,
    cancel: CancellationToken,
}

impl<'a> Puller<'a> {
    async fn run(&self) -> Result<Pulled> {
        (self.options.progress)(format!("pulling {}", self.source));
        let origin = self.open().await?;
        let Image { digest, config, blobs } = origin.image(self.source).await?;
        let (platform, diff_ids) = (config.platform, config.rootfs.diff_ids);
        ensure!(platform.is_ours(), "it is for {platform}, not for linux/amd64");
        ensure!(blobs.len() == diff_ids.len(), "its manifest and config list different layers");
        let count = blobs.len();
        ensure!(
            (1..=MAX_IMAGE_LAYERS).contains(&count),
            "it has {count} layers, not 1 to {MAX_IMAGE_LAYERS}"
        );
        let defaults = config.config.unwrap_or_default();
        let pairs = defaults.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        check_env("its variable", &env)?;
        let [workdir, user] =
            [defaults.working_dir, defaults.user].map(|text| text.filter(|text| !text.is_empty()));
        let is_sound = |text: &String| text.len() < 4096 && !text.contains('\0');
        ensure!(workdir.iter().chain(&user).all(is_sound), "its user or workdir is damaged");
        let inherited = Inherited {
            shell: defaults.shell.filter(|shell| !shell.is_empty()),
            entrypoint: defaults.entrypoint.unwrap_or_default(),
            cmd: defaults.cmd.unwrap_or_default(),
            triggers: defaults.on_build.unwrap_or_default(),
            names_a_process: false,
        };
        let stack = self.keys(&diff_ids);
        self.store(&origin, &stack, diff_ids, blobs).await?;
        Ok(Pulled { stack, digest: digest.to_string(), env, workdir, user, inherited })
    }

    async fn open(&self) -> Result<Origin<'a>> {
        let path = match self.source {
            Source::Registry { registry, name, .. } => {
                return Ok(Origin::Registry(Registry::new(registry, name, self.options)?.into()));
            }
            Source::Layout { path, .. } | Source::DockerArchive { path, .. } => path.clone(),
        };
        let (layers, limit, cancel) =
            (self.layers.clone(), self.options.max_bytes, self.cancel.clone());
        let files = blocking(move || Files::open(&path, &layers, limit, &cancel)).await?;
        Ok(Origin::Files(files.into()))
    }

    /// A stored layer is used without a download, so knowing a private one's digest must not
    /// be enough to arrive at its key.
    fn keys(&self, diff_ids: &[Digest]) -> Stack {
        let is_private = self.options.credentials.is_some() || self.source.names_host_path();
        let owner =
            if is_private { format!("team {}", self.options.team) } else { "public".into() };
        let mut stack = Stack::new();
        for diff_id in diff_ids {
            let parent = stack.last().map(String::as_str);
            stack.push(Layers::key(parent, &format!("image {diff_id} {owner}")));
        }
        stack
    }

    async fn store(
        &self,
        origin: &Origin<'_>,
        stack: &Stack,
        diff_ids: Vec<Digest>,
        blobs: Vec<Blob>,
    ) -> Result<()> {
        let (mut image, mut downloads, mut packed) = (Vec::new(), Vec::new(), 0u64);
        for ((key, diff_id), blob) in stack.iter().cloned().zip(diff_ids).zip(blobs) {
            let local = |files: &Files, name: &str, digest| {
                let part = files.part(name)?;
                anyhow::Ok(Some(Content { size: part.size, bytes: Box::new(part), digest }))
            };
            let content = match (origin, blob) {
                _ if self.layers.touch(&key) => None,
                (Origin::Files(files), Blob::Named(name)) => local(files, &name, None)?,
                (Origin::Files(files), Blob::Described(blob)) => {
                    local(files, &blob_path(&blob.digest), Some(blob.digest))?
                }
                (Origin::Registry(registry), Blob::Described(blob)) => {
                    let (spool, tail) = spool::spool(self.layers, blob.size);
                    let (digest, size) = (blob.digest.clone(), blob.size);
                    downloads.push(async move { registry.download(&digest, size, spool).await });
                    Some(Content { bytes: Box::new(tail), digest: Some(blob.digest), size })
                }
                (Origin::Registry(_), Blob::Named(_)) => bail!("a layer has no digest"),
            };
            packed = packed.saturating_add(content.as_ref().map_or(0, |content| content.size));
            image.push(Layer { key, diff_id, content });
        }
        ensure!(packed <= self.options.max_bytes, TooLarge);
        let (layers, cancel) = (self.layers.clone(), self.cancel.clone());
        let (room, progress) = (self.options.max_bytes, self.options.progress.clone());
        let unpacking = blocking(move || apply::apply(image, &layers, room, &progress, &cancel));
        let downloading = stream::iter(downloads).buffer_unordered(PARALLEL_DOWNLOADS);
        let downloading = Box::pin(downloading.try_collect::<()>());
        match future::select(downloading, Box::pin(unpacking)).await {
            future::Either::Left((Ok(()), unpacking)) => unpacking.await,
            future::Either::Left((failure, unpacking)) => {
                self.cancel.cancel();
                // Once this ends, the drafts are gone.
                let _ = unpacking.await;
                failure
            }
            future::Either::Right((unpacked, _)) => unpacked,
        }
    }
}
