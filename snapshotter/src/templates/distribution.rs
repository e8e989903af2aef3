//! How a template's versions reach the hosts that run them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use simmer_common::Result;

use super::index::TemplateIndex;
use crate::build::{Build, Peers};
use crate::{Blob, Template};

/// The provided methods suit a host that makes every version itself.
#[async_trait]
pub trait Distribution: Peers {
    /// Makes a version that this host has made the current one.
    async fn publish(&self, template: Arc<Template>) -> Result<()>;

    /// Lets other hosts fetch a version that this one has made.
    async fn offer(&self, _template: &Template) -> Result<()> {
        Ok(())
    }

    /// Leaves the template with no current version.
    async fn withdraw(&self, key: &str) -> Result<()>;

    /// Waits for the templates whose keys pass `test` to arrive. Returns whether all have.
    async fn wait_for(
        &self,
        _test: &(dyn for<'a> Fn(&'a str) -> bool + Sync),
        _most: Duration,
    ) -> bool {
        true
    }

    /// Has another host build a system template. Returns `false` if this one must.
    async fn delegate_build(&self, _key: &str) -> Result<bool> {
        Ok(false)
    }

    async fn upload_log(&self, _build: &Build) -> Option<Blob> {
        None
    }

    async fn fetch_log(&self, _build: &Build) -> Result<()> {
        Ok(())
    }
}

pub struct OneHost(pub Arc<TemplateIndex>);

impl Peers for OneHost {}

#[async_trait]
impl Distribution for OneHost {
    async fn publish(&self, template: Arc<Template>) -> Result<()> {
        self.0.make_current(template).await
    }

    async fn withdraw(&self, key: &str) -> Result<()> {
        self.0.withdraw(key).await
    }
}
