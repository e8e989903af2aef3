//! What the lease lets this host do with the sandboxes that it holds.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use simmer_common::{Error, Result, Subject, new_id};
use simmer_runtime::{Backend, blocking, disk};
use simmer_sandboxes::Ownership;

use crate::membership::Membership;

/// A sandbox's folder has this file while the bucket has all that the folder does.
const UPLOADED: &str = "uploaded";

pub struct Fencing {
    pub membership: Arc<Membership>,
    pub backend: Arc<dyn Backend>,
    /// Rescued folders wait here, each named `SANDBOX.SNAPSHOT`.
    pub rescued_dir: PathBuf,
}

#[async_trait]
impl Ownership for Fencing {
    fn holds_lease(&self) -> bool {
        self.membership.holds_lease()
    }

    async fn check_lease(&self) -> Result<()> {
        if self.membership.holds_lease() || self.membership.regains_lease().await {
            return Ok(());
        }
        Err(Error::Unavailable(
            "this host cannot renew its lease, so its lasting sandboxes are frozen".into(),
        ))
    }

    fn is_draining(&self) -> bool {
        self.membership.is_draining()
    }

    fn is_lead(&self) -> bool {
        self.membership.is_lead()
    }

    /// During a rolling upgrade, a host that is yet to be upgraded could not read the record.
    fn may_seal(&self) -> bool {
        self.membership.roster().others().all(|peer| peer.report.opens_variables || peer.is_down())
    }

    fn register(&self, id: &str) -> anyhow::Result<()> {
        self.membership.watchdog.register(id)
    }

    fn unregister(&self, id: &str) {
        self.membership.watchdog.unregister(id);
    }

    fn set_uploaded(&self, id: &str, is_uploaded: bool) -> anyhow::Result<()> {
        let mark = self.backend.dir(id).join(UPLOADED);
        if is_uploaded { Ok(File::create(mark).map(drop)?) } else { disk::remove(&mark) }
    }

    async fn rescue(&self, id: &str) -> anyhow::Result<()> {
        let dir = self.backend.dir(id);
        let (_, own_disk) = self.backend.saved_files(&dir).disk;
        if !own_disk.exists() || dir.join(UPLOADED).exists() {
            return Ok(());
        }
        self.backend.clear(id).await?;
        fs::create_dir_all(&self.rescued_dir)?;
        let to = self.rescued_dir.join(format!("{id}.{}", new_id()));
        blocking(move || disk::commit(&dir, &to)).await
    }

    fn not_here(&self, subject: Subject, _: Error) -> Error {
        Error::Moved(subject)
    }
}
