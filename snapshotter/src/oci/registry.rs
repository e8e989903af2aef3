//! Fetching an image's parts from a registry or its mirror, with retries.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use reqwest::header::CONTENT_RANGE;

use super::Pull;
use super::endpoint::{Endpoint, Passing, passing, patiently, read_body};
use super::manifest::{Digest, MAX_DOCUMENT};
use super::source::{DOCKER_HUB, canonical};
use super::spool::Spool;

const RETRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Registry<'a> {
    mirror: Option<Endpoint<'a>>,
    origin: Endpoint<'a>,
    mirror_failed: AtomicBool,
    options: &'a Pull,
}

impl<'a> Registry<'a> {
    pub fn new(registry: &str, name: &'a str, options: &'a Pull) -> Result<Self> {
        let mirror = options.mirrors.iter().find(|(of, _)| canonical(of) == registry);
        let url = |host: &str| match host {
            _ if host.contains("://") => host.to_owned(),
            _ if options.is_insecure(&canonical(host)) => format!("http://{host}"),
            DOCKER_HUB => "https://registry-1.docker.io".into(),
            _ => format!("https://{host}"),
        };
        let mirror = mirror.map(|(_, host)| Endpoint::new(&url(host), name, None, options));
        let origin = Endpoint::new(&url(registry), name, options.credentials.as_ref(), options)?;
        Ok(Self { mirror: mirror.transpose()?, origin, mirror_failed: false.into(), options })
    }

    /// Gets `manifests/…` or `blobs/…`, whole.
    pub async fn document(&self, path: &str) -> Result<Vec<u8>> {
        let mut attempts = Attempts::new(self);
        loop {
            let get =
                async { read_body(attempts.endpoint.get(path, 0).await?, MAX_DOCUMENT).await };
            match get.await {
                Ok(body) => return Ok(body),
                Err(error) => attempts.recover(error).await?,
            }
        }
    }

    pub async fn download(&self, digest: &Digest, size: u64, mut spool: Spool) -> Result<()> {
        let (path, mut attempts) = (format!("blobs/{digest}"), Attempts::new(self));
        loop {
            let before = spool.length();
            let Err(error) = resume(attempts.endpoint, &path, size, &mut spool).await else {
                return spool.finish().await;
            };
            // A long download may be cut many times, as long as it gets on.
            if spool.length() - before >= 1 << 20 {
                attempts.retries = 0;
            }
            attempts.recover(error).await.with_context(|| format!("cannot download {digest}"))?;
        }
    }
}

async fn resume(endpoint: &Endpoint<'_>, path: &str, size: u64, spool: &mut Spool) -> Result<()> {
    let start = spool.length();
    let mut response = endpoint.get(path, start).await?;
    let mut known = start;
    if response.status() == StatusCode::PARTIAL_CONTENT {
        let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
        let is_asked_for = range.is_some_and(|range| range.starts_with(&format!("bytes {start}-")));
        ensure!(is_asked_for, "the registry sent another range than was asked for");
        known = 0;
    }
    while spool.length() < size {
        let chunk = patiently(response.chunk()).await?;
        let chunk = chunk.ok_or_else(|| passing("it is shorter than the manifest says"))?;
        let skipped = known.min(chunk.len() as u64);
        known -= skipped;
        let new = &chunk[skipped as usize..];
        ensure!(spool.length() + new.len() as u64 <= size, "it is longer than the manifest says");
        spool.write(new).await?;
    }
    Ok(())
}

/// Where one request goes next, and when.
struct Attempts<'a> {
    registry: &'a Registry<'a>,
    endpoint: &'a Endpoint<'a>,
    retries: u32,
}

impl<'a> Attempts<'a> {
    fn new(registry: &'a Registry<'a>) -> Self {
        let is_sound = !registry.mirror_failed.load(Ordering::Relaxed);
        let endpoint = registry.mirror.as_ref().filter(|_| is_sound).unwrap_or(&registry.origin);
        Self { registry, endpoint, retries: 0 }
    }

    /// Gets ready for another try, or gives the error back.
    async fn recover(&mut self, error: anyhow::Error) -> Result<()> {
        let Registry { origin, options, mirror_failed, .. } = self.registry;
        let at_mirror = !std::ptr::eq(self.endpoint, origin);
        let allowed = if at_mirror { 1 } else { RETRIES };
        match error.downcast_ref::<Passing>().filter(|_| self.retries < allowed) {
            Some(failure) => {
                let pause = FIRST_PAUSE * 3u32.pow(self.retries);
                let pause = pause.max(failure.retry_after.unwrap_or_default()).min(LONGEST_PAUSE);
                (options.progress)(format!("{error:#}; trying again in {pause:?}"));
                self.retries += 1;
                tokio::time::sleep(pause).await;
            }
            None if at_mirror => {
                (options.progress)(format!(
                    "the mirror failed: {error:#}; trying {}",
                    origin.host()
                ));
                mirror_failed.store(true, Ordering::Relaxed);
                (self.endpoint, self.retries) = (origin, 0);
            }
            None => return Err(error),
        }
        Ok(())
    }
}
