//! From the name that a team uses to a template's record and pool.

use std::sync::Arc;
use std::time::Duration;

use simmer_snapshotter::{HOST, SYSTEM_PREFIX};

use super::{BuildStatus, Entry, SYSTEM};
use crate::{DEFAULT_TEAM, Engine, Error, Pool, Result, Sandbox};

const BASE: &str = "base";
/// Less than clients commonly wait for an answer.
const FIRST_USE_WAIT: Duration = Duration::from_secs(25);

pub(super) fn key(team_id: &str, name: &str) -> String {
    if [DEFAULT_TEAM, SYSTEM].contains(&team_id) {
        name.into()
    } else {
        format!("{name}@{team_id}")
    }
}

/// A catalog's name as the template's own team knows it.
pub fn shown_name(key: &str) -> &str {
    key.split('@').next().unwrap_or(key)
}

fn short(name: &str) -> &str {
    name.strip_prefix(SYSTEM_PREFIX).unwrap_or(name)
}

/// Whether a catalog's name is the one that a setting means.
pub fn stands_for(key: &str, name: &str) -> bool {
    short(key) == short(name)
}

impl Engine {
    /// The pool that keeps members ready unless it is told otherwise.
    pub(crate) fn default_template(&self) -> Option<String> {
        // A cluster's default must be one whose sandboxes can move.
        let is_host = self.backend.shares_host_files() && self.cluster.is_none();
        let host = || is_host.then(|| HOST.to_owned());
        let only = || {
            let pools = self.pools.iter().filter(|pool| pool.key() != HOST);
            let mut imported = pools.filter(|pool| pool.template().built.is_none());
            imported.next().filter(|_| imported.next().is_none()).map(|pool| pool.key().clone())
        };
        self.settings.default_template.clone().or_else(host).or_else(only)
    }

    fn own_entry(&self, team_id: &str, name: &str) -> Option<Arc<Entry>> {
        let entries = self.templates.entries.lock();
        let own = entries.get(team_id)?;
        own.get(name).or_else(|| own.values().find(|entry| entry.record.lock().id == name)).cloned()
    }

    fn system_entry(&self, name: &str) -> Option<Arc<Entry>> {
        self.own_entry(SYSTEM, name)
            .or_else(|| self.own_entry(SYSTEM, &format!("{SYSTEM_PREFIX}{name}")))
    }

    fn shared_pool(&self, key: &str) -> Option<Arc<Pool>> {
        self.pools
            .get(key)
            .map(|pool| pool.clone())
            .filter(|pool| pool.template().team_id().is_none())
    }

    pub(super) fn entry(&self, team_id: &str, name: &str) -> Result<Arc<Entry>> {
        let system = || {
            self.system_entry(name).filter(|_| {
                self.shared_pool(name).is_none_or(|pool| pool.template().built.is_some())
            })
        };
        self.own_entry(team_id, name)
            .or_else(system)
            .ok_or_else(|| Error::no_such("template", name))
    }

    /// The name that the operator has put in place of this one.
    fn alias<'a>(&'a self, name: &'a str) -> &'a str {
        let aliases = &self.settings.template_aliases;
        let given = aliases.iter().find(|(alias, _)| stands_for(alias, name)).map(|(_, to)| to);
        let stands_for_base = short(name) == BASE && self.shared_pool(BASE).is_none();
        given
            .or(self.settings.default_template.as_ref().filter(|_| stands_for_base))
            .map_or(name, String::as_str)
    }

    /// The pool if there is one, or else the record of what is not built yet.
    fn find(
        &self,
        team_id: &str,
        name: &str,
    ) -> std::result::Result<Arc<Pool>, Option<Arc<Entry>>> {
        let pool_of = |entry: Arc<Entry>| {
            self.pools.get(&entry.key).map(|pool| pool.clone()).ok_or(Some(entry))
        };
        if let Some(entry) = self.own_entry(team_id, name) {
            return pool_of(entry);
        }
        if let Some(pool) = self.shared_pool(name).filter(|pool| pool.template().built.is_none()) {
            return Ok(pool);
        }
        let system_key = self.system_entry(name).map(|entry| entry.key.clone());
        let name = self.alias(system_key.as_deref().unwrap_or(name));
        match (self.own_entry(team_id, name), self.shared_pool(short(name))) {
            (Some(entry), _) => pool_of(entry),
            (None, Some(pool)) => Ok(pool),
            (None, None) => pool_of(self.system_entry(name).ok_or(None)?),
        }
    }

    pub(crate) fn ready_pool(&self, team_id: &str, name: &str) -> Option<Arc<Pool>> {
        self.find(team_id, name).ok()
    }

    /// Whether `name` means the sandbox's template, in whichever version.
    pub fn is_made_from(&self, sandbox: &Sandbox, name: &str) -> bool {
        let own = sandbox.state.lock().record.pin.template.clone();
        match self.ready_pool(&sandbox.team_id, name) {
            Some(pool) => pool.template().image.name == own,
            None => stands_for(shown_name(&own), name),
        }
    }

    /// For an admin, who may also name any team's pool by its key.
    pub async fn any_pool(self: &Arc<Self>, team_id: &str, name: &str) -> Result<Arc<Pool>> {
        let fetched = self.await_fetch(team_id, name, FIRST_USE_WAIT).await;
        // The team's own template is meant even if it has no pool.
        let is_own = self.own_entry(team_id, name).is_some();
        let by_key = || self.pools.get(name).filter(|_| !is_own).map(|pool| pool.clone());
        self.ready_pool(team_id, name).or_else(by_key).ok_or_else(|| {
            fetched.err().unwrap_or_else(|| Error::no_such("template that is ready as", name))
        })
    }

    /// Waits for whatever `name` may mean to come from the bucket. The error is for a caller
    /// that then finds no pool.
    async fn await_fetch(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        wait: Duration,
    ) -> Result<()> {
        let is_meant = |key: &str| {
            key == name
                || [name, self.alias(name)]
                    .iter()
                    .any(|name| stands_for(key, name) || key == self::key(team_id, name))
                || self.entry(team_id, name).is_ok_and(|entry| entry.key == key)
        };
        if self.cluster.is_none() || self.await_templates(is_meant, wait).await {
            return Ok(());
        }
        Err(Error::Building(format!("this host has yet to fetch the template {name:?}; try again")))
    }

    /// Starts building a system template that is used for the first time.
    pub async fn pool(self: &Arc<Self>, team_id: &str, name: Option<&str>) -> Result<Arc<Pool>> {
        let name = name.map(String::from).or_else(|| self.default_template());
        self.pool_within(team_id, name.as_deref().unwrap_or(BASE), FIRST_USE_WAIT).await
    }

    pub(super) async fn pool_within(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        wait: Duration,
    ) -> Result<Arc<Pool>> {
        let fetched = self.await_fetch(team_id, name, wait).await;
        let entry = match self.find(team_id, name) {
            Ok(pool) => return Ok(pool),
            Err(entry) => fetched.and(entry.ok_or_else(|| Error::no_such("template", name)))?,
        };
        if entry.record.lock().team_id == SYSTEM {
            tokio::time::timeout(wait, self.have_lead_build(&entry.key)).await.unwrap_or(Ok(()))?;
        }
        self.find(team_id, name).map_err(|_| match entry.latest().map(|build| (build.view(), build.log.last_line())) {
            Some((build, line)) if !build.status.is_final() || build.status == BuildStatus::Ready => Error::Building(format!(
                "the template {name:?} is being built; try again, or follow /templates/{}/builds/{}/logs, which is at: {line}",
                build.template_id, build.id
            )),
            Some((build, _)) if build.team_id == SYSTEM => Error::Conflict(format!(
                "the template {name:?} could not be built ({}); with no registry in reach, import a template and name it in default_template or template_aliases",
                build.error.as_deref().unwrap_or("cancelled")
            )),
            _ => Error::Conflict(format!("the template {name:?} has no successful build")),
        })
    }
}
