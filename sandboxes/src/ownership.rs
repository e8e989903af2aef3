//! What a host may do with the sandboxes that it holds.

use async_trait::async_trait;
use simmer_common::{Error, Result, Subject};

/// The provided methods suit a host that owns everything for good.
#[async_trait]
pub trait Ownership: Send + Sync {
    /// Whether sandboxes may run here now.
    fn holds_lease(&self) -> bool {
        true
    }

    /// Fails unless sandboxes may run here, after a short wait for that.
    async fn check_lease(&self) -> Result<()> {
        Ok(())
    }

    /// Whether this host is handing its sandboxes to others.
    fn is_draining(&self) -> bool {
        false
    }

    /// Whether this host does the work that only one should.
    fn is_lead(&self) -> bool {
        true
    }

    /// Whether every host can read a record whose variables are encrypted.
    fn may_seal(&self) -> bool {
        true
    }

    /// This is called before any of the owner's code runs in a sandbox on this host.
    fn register(&self, _id: &str) -> anyhow::Result<()> {
        Ok(())
    }

    fn unregister(&self, _id: &str) {}

    /// Notes whether object storage has all that a sandbox's folder does.
    fn set_uploaded(&self, _id: &str, _is_uploaded: bool) -> anyhow::Result<()> {
        Ok(())
    }

    /// Moves aside the files of a sandbox that is not this host's, if they may be the only copy.
    async fn rescue(&self, _id: &str) -> anyhow::Result<()> {
        Ok(())
    }

    /// Gives the error for something that is not on this host. `absent` suits if it can be nowhere else.
    fn not_here(&self, _subject: Subject, absent: Error) -> Error {
        absent
    }
}

pub struct SoleOwner;

impl Ownership for SoleOwner {}
