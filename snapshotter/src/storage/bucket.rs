//! The bucket, or a folder in place of one.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};
use simmer_runtime::saved::Damaged;

pub use simmer_common::Unreachable;

fn unreachable(error: object_store::Error) -> Unreachable {
    Unreachable(error.to_string())
}

pub struct Bucket {
    objects: Box<dyn ObjectStore>,
    root: Path,
}

fn s3(name: &str) -> Result<impl ObjectStore + use<>> {
    let builder = AmazonS3Builder::from_env().with_bucket_name(name);
    let endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint];
    let mut endpoints = endpoints.iter().filter_map(|key| builder.get_config_value(key));
    let is_plain = endpoints.any(|url| url.starts_with("http://"));
    // A call may be waiting, and whatever runs in the background is tried again anyway.
    let retry = RetryConfig {
        max_retries: 4,
        retry_timeout: Duration::from_secs(10),
        ..Default::default()
    };
    // Objects are small. A request must give up in time for a stalled one to be tried again.
    let timeout = std::env::var("AWS_TIMEOUT").unwrap_or("5s".into());
    let builder = builder
        .with_retry(retry)
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ConnectTimeout), "3s")
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout);
    let builder = if is_plain { builder.with_allow_http(true) } else { builder };
    Ok(builder.build()?)
}

impl Bucket {
    pub fn open(url: &str, installation: &str) -> Result<Self> {
        let (objects, prefix): (Box<dyn ObjectStore>, _) = match url.split_once("://") {
            Some(("s3", rest)) if !rest.is_empty() && !rest.contains(['?', '@']) => {
                let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                (Box::new(s3(name).context("cannot use the S3 settings")?), prefix)
            }
            Some(("file", folder)) if folder.starts_with('/') => {
                let files = LocalFileSystem::new_with_prefix(folder)
                    .with_context(|| format!("there is no folder {folder:?} for storage"))?;
                (Box::new(files.with_fsync(true).with_automatic_cleanup(true)), "")
            }
            _ => bail!(
                "storage must be s3://BUCKET[/PREFIX] or file:///FOLDER; \
                 the endpoint and credentials come from the AWS_* variables"
            ),
        };
        Ok(Self { objects, root: Path::from(format!("{prefix}/{installation}")) })
    }

    fn path(&self, name: &str) -> Path {
        self.root.parts().chain(name.split('/').map(Into::into)).collect()
    }

    pub async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let length = bytes.len() as u64;
        self.objects.put(&self.path(name), bytes.into()).await.map_err(unreachable)?;
        metrics::counter!("simmer_storage_bytes_total", "direction" => "up").increment(length);
        Ok(())
    }

    pub async fn get(&self, name: &str) -> Result<Vec<u8>> {
        let bytes = match async { self.objects.get(&self.path(name)).await?.bytes().await }.await {
            Err(object_store::Error::NotFound { .. }) => {
                // A wrong bucket is a 404 too, and only for that does a listing fail as well.
                self.list(name).await?;
                bail!(Damaged(name.into()))
            }
            bytes => bytes.map_err(unreachable)?,
        };
        metrics::counter!("simmer_storage_bytes_total", "direction" => "down")
            .increment(bytes.len() as u64);
        Ok(bytes.into())
    }

    /// The name of each object at or below a scope, and when it was written.
    pub async fn list(&self, scope: &str) -> Result<Vec<(String, u64)>> {
        let found = self.objects.list(Some(&self.path(scope))).map_ok(|object| {
            let parts = object.location.prefix_match(&self.root).into_iter().flatten();
            let parts: Vec<_> = parts.map(|part| part.as_ref().to_owned()).collect();
            (parts.join("/"), object.last_modified.timestamp_millis() as u64)
        });
        Ok(found.try_collect().await.map_err(unreachable)?)
    }

    pub async fn folders(&self, scope: &str) -> Result<Vec<String>> {
        let found = self.objects.list_with_delimiter(Some(&self.path(scope))).await;
        let folders = found.map_err(unreachable)?.common_prefixes;
        Ok(folders.iter().filter_map(Path::filename).map(Into::into).collect())
    }

    pub async fn delete(&self, names: &[String]) -> Result<()> {
        let paths: Vec<_> = names.iter().map(|name| Ok(self.path(name))).collect();
        let mut outcomes = self.objects.delete_stream(stream::iter(paths).boxed());
        while let Some(outcome) = outcomes.next().await {
            if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                outcome.map_err(unreachable)?;
            }
        }
        Ok(())
    }
}
