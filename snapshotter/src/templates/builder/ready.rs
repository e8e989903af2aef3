//! Having a template ready for a call, which may mean fetching or building it.

use std::sync::Arc;
use std::time::Duration;

use simmer_common::{DEFAULT_TEAM, Error, Result};

use super::{BuildRequest, Builder};
use crate::Template;
use crate::build::{Build, BuildRecord, BuildStatus, SYSTEM};
use crate::templates::names;
use crate::templates::tags::{split_tag, with_tag};

/// This is less than clients commonly wait for an answer.
const FIRST_USE_WAIT: Duration = Duration::from_secs(25);

impl Builder {
    /// Gives the version that new sandboxes get. The first use of a system template builds it.
    pub async fn ready(
        self: &Arc<Self>,
        team_id: &str,
        name: Option<&str>,
    ) -> Result<Arc<Template>> {
        self.ready_within(team_id, &self.index.name_or_default(name), FIRST_USE_WAIT).await
    }

    pub(super) async fn ready_within(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        wait: Duration,
    ) -> Result<Arc<Template>> {
        let (plain, tag) = split_tag(name);
        if let Some(tag) = tag
            && let Some(entry) = self.index.taggable(team_id, &plain)
        {
            self.tagger.fetch(&entry, tag).await?;
        }
        let fetched = self.wait_for_fetch(team_id, &plain, wait).await;
        let entry = match self.index.find(team_id, name) {
            Ok(template) => return Ok(template),
            Err(entry) => fetched.and(entry.ok_or_else(|| Error::no_such("template", name)))?,
        };
        if entry.record.lock().team_id == SYSTEM {
            let build = async {
                let is_built = self.distribution.delegate_build(&entry.key).await?;
                if is_built { Ok(()) } else { self.build_first(&entry.key).await }
            };
            tokio::time::timeout(wait, build).await.unwrap_or(Ok(()))?;
        }
        self.index.ready(team_id, name).ok_or_else(|| why_not_ready(name, entry.latest()))
    }

    /// An admin may also name any team's template by its key. The default team's keys take `@default`.
    pub async fn ready_for_admin(&self, team_id: &str, name: &str) -> Result<Arc<Template>> {
        let missing = || Error::no_such("template that is ready as", name);
        if let Some((key, DEFAULT_TEAM)) = name.split_once('@') {
            return self.index.current(key).ok_or_else(missing);
        }
        let fetched = self.wait_for_fetch(team_id, name, FIRST_USE_WAIT).await;
        // The team's own template is meant even if it has no version.
        let is_own = self.index.own_entry(team_id, name).is_some();
        let by_key = || self.index.current(name).filter(|_| !is_own);
        self.index
            .ready(team_id, name)
            .or_else(by_key)
            .ok_or_else(|| fetched.err().unwrap_or_else(missing))
    }

    /// The error is for a caller that then finds no version.
    async fn wait_for_fetch(&self, team_id: &str, name: &str, wait: Duration) -> Result<()> {
        if self.distribution.wait_for(&|key| self.index.may_mean(team_id, name, key), wait).await {
            return Ok(());
        }
        Err(Error::Building(format!("this host has yet to fetch the template {name:?}; try again")))
    }

    /// Returns once a system template that no host has built is, or has failed to be.
    pub async fn build_first(self: &Arc<Self>, key: &str) -> Result<()> {
        self.distribution.wait_for(&|other| other == key, Duration::MAX).await;
        if self.index.current(key).is_none() {
            self.build(SYSTEM, key, BuildRequest::default()).await?.0.log.closed().await;
        }
        Ok(())
    }

    /// Gives the version that new sandboxes of the template with this tagged key get.
    pub async fn newest(&self, key: &str) -> Result<Arc<Template>> {
        let (plain, tag) = split_tag(key);
        match tag.and_then(|tag| Some((tag, self.index.entry_by_key(&plain)?))) {
            Some((tag, entry)) => self.tagger.fetch(&entry, tag).await?,
            None => drop(self.distribution.wait_for(&|other| other == plain, FIRST_USE_WAIT).await),
        }
        self.index
            .current(&with_tag(&plain, tag))
            .ok_or_else(|| Error::no_such("template", names::shown_name(key)))
    }
}

fn why_not_ready(name: &str, latest: Option<Arc<Build>>) -> Error {
    match latest.map(|build| (build.view(), build.log.last_line())) {
        Some((BuildRecord { status: BuildStatus::Ready, tags, .. }, _)) if !tags.is_empty() => {
            Error::NotFound(format!(
                "the template {name:?} has no tag default: ask for {name}:{}",
                tags[0]
            ))
        }
        Some((BuildRecord { status, template_id, id, .. }, line))
            if !status.is_final() || status == BuildStatus::Ready =>
        {
            Error::Building(format!(
                "the template {name:?} is being built; try again, or follow \
                 /templates/{template_id}/builds/{id}/logs, which is at: {line}"
            ))
        }
        Some((build, _)) if build.team_id == SYSTEM => Error::Conflict(format!(
            "the template {name:?} could not be built ({}); with no registry in reach, import a \
             template and name it in default_template or template_aliases",
            build.error.as_deref().unwrap_or("cancelled")
        )),
        _ => Error::Conflict(format!("the template {name:?} has no successful build")),
    }
}
