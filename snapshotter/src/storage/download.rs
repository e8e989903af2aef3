//! Putting files together again, from the cache or the bucket.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use simmer_runtime::saved::Damaged;
use simmer_runtime::{blocking, disk};

use super::{Blob, Index, LANES, Storage};

impl Storage {
    /// Fails with [`Damaged`] unless the content is what was uploaded.
    async fn read(self: &Arc<Self>, name: String) -> Result<Vec<u8>> {
        let (this, own) = (self.clone(), name.clone());
        let cached = move || Ok(this.cache.get(&own).and_then(|it| this.sealer.open(&own, &it)));
        if let Some(content) = blocking(cached).await? {
            return Ok(content);
        }
        let (this, object) = (self.clone(), self.bucket.get(&name).await?);
        blocking(move || {
            let content = this.sealer.open(&name, &object).ok_or_else(|| Damaged(name.clone()))?;
            this.cache.put(&name, &object);
            Ok(content)
        })
        .await
    }

    pub(super) async fn index(self: &Arc<Self>, blob: &Blob) -> Result<Index> {
        Ok(serde_json::from_slice(&self.read(blob.0.clone()).await?)?)
    }

    /// Makes the folder `to`, with the files flushed. After a failure it may hold some of them.
    pub async fn download(self: &Arc<Self>, blob: &Blob, to: &Path) -> Result<()> {
        fs::create_dir(to).with_context(|| format!("cannot create {to:?}"))?;
        for (name, layout) in self.index(blob).await? {
            let file = Arc::new(disk::create(&to.join(name))?);
            file.set_len(layout.length)?;
            file.set_permissions(Permissions::from_mode(layout.mode))?;
            let fetch = |(offset, object)| {
                let file = file.clone();
                async move {
                    let content = self.read(format!("{}/{object}", blob.scope())).await?;
                    let write = move |offset, data: &[u8]| {
                        disk::check_room(&file).and_then(|()| file.write_all_at(data, offset))
                    };
                    blocking(move || Ok(disk::scan_bytes(offset, &content, write)?)).await
                }
            };
            stream::iter(layout.chunks).map(Ok).try_for_each_concurrent(2 * LANES, fetch).await?;
            blocking(move || Ok(file.sync_all()?)).await?;
        }
        Ok(())
    }
}
