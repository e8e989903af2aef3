//! The settings for a cluster and for uploads.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Deserialize;
use simmer_sandboxes::UploadSettings;

use super::{Config, Period};

/// A host gives up a sandbox that it took only to describe it after this long at most.
const RELEASE_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterSettings {
    pub name: String,
    pub listen: Option<SocketAddr>,
    pub advertise: Option<String>,
    lease: Period,
    pub drain_wait: Period,
}

impl Default for ClusterSettings {
    fn default() -> Self {
        let name = rustix::system::uname().nodename().to_string_lossy().into();
        Self {
            name,
            listen: None,
            advertise: None,
            lease: Period::seconds(30),
            drain_wait: Period::seconds(60),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Uploads {
    every: Period,
    max_loss: Period,
    evict_after: Period,
    pub cache_mib: u64,
}

impl Default for Uploads {
    fn default() -> Self {
        let [every, max_loss, evict_after] = [60, 600, 86_400].map(Period::seconds);
        Self { every, max_loss, evict_after, cache_mib: 4096 }
    }
}

impl Config {
    pub fn upload_settings(&self) -> UploadSettings {
        let (Uploads { every, max_loss, evict_after, .. }, is_cluster) =
            (&self.uploads, self.is_cluster());
        UploadSettings {
            every: every.0.unwrap_or_default(),
            max_loss: max_loss.0.filter(|_| is_cluster),
            evict_after: evict_after.0,
            waits_for_upload: is_cluster,
            release_after: is_cluster
                .then(|| evict_after.0.unwrap_or(RELEASE_AFTER).min(RELEASE_AFTER)),
        }
    }

    pub fn is_cluster(&self) -> bool {
        self.database.is_some() && self.storage.is_some()
    }

    pub fn lease(&self) -> Duration {
        self.cluster.lease.0.unwrap_or_default()
    }

    pub fn check_cluster(&self) -> Result<()> {
        let (name, uploads) = (&self.cluster.name, self.upload_settings());
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        ensure!(
            self.database.is_none() || (is_plain && (1..=253).contains(&name.len())),
            "cluster.name must be 1 to 253 letters, digits, '.', '-' and '_'"
        );
        ensure!((2..=3600).contains(&self.lease().as_secs()), "cluster.lease must be 2s to 1h");
        ensure!(!uploads.every.is_zero(), "uploads.every must be a time, such as 60s");
        ensure!(
            self.uploads.max_loss.0.is_none_or(|bound| bound > uploads.every),
            "uploads.max_loss must be longer than uploads.every, or off"
        );
        Ok(())
    }
}
