//! Files in object storage, as compressed and encrypted chunks.
//!
//! ```text
//! <installation>/<scope>/<upload>-<hash>
//! ```
//!
//! A scope holds one thing, such as a sandbox, so deleting that deletes its data. An upload shares
//! chunks only with the upload that it replaces and its own failed tries, and writes the rest under new names. An object
//! that has once gone out of use is thus never used again, and a delete may arrive however late.

mod bucket;
mod cache;
mod collect;
mod download;
mod seal;
#[cfg(test)]
mod tests;
mod tree;
mod upload;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use self::bucket::Bucket;
pub use self::bucket::Unreachable;
use self::cache::Cache;
use self::seal::Sealer;
pub use self::tree::tar;
pub use self::upload::Upload;

/// Small enough that a few scattered writes cost little, and large enough to spare requests.
const CHUNK: usize = 256 << 10;
/// Requests in flight for each transfer.
const LANES: usize = 8;

/// Some files as one upload left them. It is the name of their index.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Blob(String);

impl Blob {
    fn scope(&self) -> &str {
        self.0.rsplit_once('/').map_or("", |(scope, _)| scope)
    }
}

/// Each layout is under its file's name.
type Index = BTreeMap<String, Layout>;

#[derive(Serialize, Deserialize)]
struct Layout {
    length: u64,
    mode: u32,
    /// Objects in the index's scope, by their place in the file. The rest of it is zeros.
    chunks: Vec<(u64, String)>,
}

pub struct Storage {
    bucket: Bucket,
    sealer: Sealer,
    cache: Cache,
    unfinished: upload::Unfinished,
}

impl Storage {
    /// `url` is `s3://BUCKET/PREFIX` or `file:///FOLDER`. Nothing is sent yet.
    pub fn open(
        url: &str,
        installation: &str,
        key: [u8; 32],
        cache: &Path,
        cache_bytes: u64,
    ) -> Result<Arc<Self>> {
        let (bucket, cache) = (Bucket::open(url, installation)?, Cache::open(cache, cache_bytes)?);
        Ok(Arc::new(Self {
            bucket,
            sealer: Sealer::new(key),
            cache,
            unfinished: Default::default(),
        }))
    }

    /// Fails unless the bucket allows all four things that we ask of it.
    pub async fn probe(&self) -> Result<()> {
        let name = format!("probe/{}", uuid::Uuid::new_v4());
        self.bucket.put(&name, Vec::new()).await?;
        self.bucket.get(&name).await?;
        self.bucket.list("probe").await.context("cannot list it")?;
        self.bucket.delete(&[name]).await.context("cannot delete from it")
    }
}
