//! From a source to the config and the list of layers of its image for this platform.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use simmer_runtime::blocking;

use super::Source;
use super::local::Files;
use super::manifest::{Config, Descriptor, Digest, Manifest, Saved, choose, parse};
use super::registry::Registry;

const MAX_INDEXES: usize = 4;
const TAG_ANNOTATIONS: [&str; 2] =
    ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

pub enum Origin<'a> {
    Registry(Box<Registry<'a>>),
    Files(Arc<Files>),
}

pub enum Blob {
    Described(Descriptor),
    /// A member of a `docker save` archive, which states no digest for it.
    Named(String),
}

pub struct Image {
    pub digest: Digest,
    pub config: Config,
    pub blobs: Vec<Blob>,
}

pub fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

async fn read(files: &Arc<Files>, name: String) -> Result<Vec<u8>> {
    let files = files.clone();
    blocking(move || files.document(&name)).await
}

impl Origin<'_> {
    pub async fn image(&self, source: &Source) -> Result<Image> {
        let manifest = match (self, source) {
            (Self::Registry(registry), Source::Registry { reference, .. }) => {
                let manifest = registry.document(&format!("manifests/{reference}")).await?;
                if let Ok(digest) = Digest::try_from(reference.clone()) {
                    digest.verify(&Digest::of(&manifest)).context("cannot use the manifest")?;
                }
                manifest
            }
            (Self::Files(files), Source::Layout { tag, .. }) => {
                let index: Manifest = parse("index", &read(files, "index.json".into()).await?)?;
                let tags = |entry: &Descriptor| {
                    let tag = |key: &&str| entry.annotations.as_ref()?.get(*key).cloned();
                    TAG_ANNOTATIONS.iter().filter_map(tag).collect()
                };
                let entries = tagged(index.manifests.unwrap_or_default(), tag, tags)?;
                let digest = choose(&entries)?.digest.clone();
                self.verified("manifests", &digest).await?
            }
            (Self::Files(files), Source::DockerArchive { tag, .. }) => {
                return saved(files, tag).await;
            }
            _ => bail!("it is not an image's source"),
        };
        self.descend(manifest).await
    }

    async fn verified(&self, kind: &str, digest: &Digest) -> Result<Vec<u8>> {
        let bytes = match self {
            Self::Registry(registry) => registry.document(&format!("{kind}/{digest}")).await?,
            Self::Files(files) => read(files, blob_path(digest)).await?,
        };
        digest.verify(&Digest::of(&bytes)).context("cannot use a manifest or config")?;
        Ok(bytes)
    }

    async fn descend(&self, mut json: Vec<u8>) -> Result<Image> {
        let digest = Digest::of(&json);
        for _ in 0..=MAX_INDEXES {
            let manifest: Manifest = parse("manifest", &json)?;
            if let Some(entries) = manifest.manifests {
                json = self.verified("manifests", &choose(&entries)?.digest).await?;
                continue;
            }
            let (config, layers) = (manifest.config.zip(manifest.layers))
                .context("its manifest is neither OCI nor Docker schema 2")?;
            let is_foreign = |layer: &&Descriptor| {
                let kind = &layer.media_type;
                !(kind.is_empty() || kind.contains(".tar")) || kind.ends_with("+encrypted")
            };
            if let Some(layer) = layers.iter().find(is_foreign) {
                bail!("layers of type {:.100} are not supported", layer.media_type);
            }
            let config = parse("config", &self.verified("blobs", &config.digest).await?)?;
            let blobs = layers.into_iter().map(Blob::Described).collect();
            return Ok(Image { digest, config, blobs });
        }
        bail!("its indexes are nested too deeply")
    }
}

async fn saved(files: &Arc<Files>, tag: &Option<String>) -> Result<Image> {
    let images: Vec<Saved> = parse("manifest", &read(files, "manifest.json".into()).await?)?;
    let tags = |image: &Saved| image.repo_tags.clone().unwrap_or_default();
    let image = tagged(images, tag, tags)?.swap_remove(0);
    let json = read(files, image.config.clone()).await?;
    // The config's file is named after its digest.
    let name = image.config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
    if let Ok(digest) = Digest::try_from(format!("sha256:{name}")) {
        digest.verify(&Digest::of(&json)).context("cannot use the config")?;
    }
    let blobs = image.layers.into_iter().map(Blob::Named).collect();
    Ok(Image { digest: Digest::of(&json), config: parse("config", &json)?, blobs })
}

/// The entries that have the tag, or all if they are of one image. Never none.
fn tagged<T>(
    mut entries: Vec<T>,
    wanted: &Option<String>,
    tags: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    ensure!(!entries.is_empty(), "it holds no image");
    let known = entries.iter().flat_map(&tags).collect::<Vec<_>>().join(", ");
    let Some(wanted) = wanted else {
        let is_one = entries.iter().all(|entry| tags(entry) == tags(&entries[0]));
        ensure!(is_one, "it holds several images; add one of these tags: {known:.500}");
        return Ok(entries);
    };
    let in_full = |tag: &str| tag.parse::<Source>().ok();
    let is_wanted = |tag: &String| {
        tag == wanted || in_full(tag).is_some_and(|tag| Some(tag) == in_full(wanted))
    };
    entries.retain(|entry| tags(entry).iter().any(is_wanted));
    ensure!(!entries.is_empty(), "it has no tag {wanted:?}, only [{known:.500}]");
    Ok(entries)
}
