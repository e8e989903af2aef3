//! Teams, with their quotas and rate limits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
pub use simmer_common::DEFAULT_TEAM;
use simmer_common::Error;
use simmer_pool::Quotas;
use simmer_store::Document;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};
use utoipa::ToSchema;

use super::Access;
use crate::error::{ApiError, Code};

/// A deletion waits this long for the team's calls to end.
const LAST_CALLS: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Team {
    pub id: String,
    pub name: String,
    pub max_sandboxes: Option<u32>,
    pub max_memory_mib: Option<u64>,
    pub max_disk_mib: Option<u64>,
    pub requests_per_second: Option<f64>,
}

impl Team {
    pub fn quotas(&self) -> Quotas {
        Quotas {
            sandboxes: self.max_sandboxes,
            memory_mib: self.max_memory_mib,
            disk_mib: self.max_disk_mib,
        }
    }
}

impl Document for Team {
    const TABLE: &'static str = "teams";

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        &self.id
    }
}

pub struct Live {
    team: Team,
    /// A token bucket that holds one second's requests: what was left, and when.
    allowance: Mutex<(f64, Instant)>,
    /// Each call shares this, and a deletion takes it whole.
    calls: Arc<RwLock<()>>,
}

impl From<Team> for Live {
    fn from(team: Team) -> Self {
        Self { team, allowance: Mutex::new((f64::INFINITY, Instant::now())), calls: Arc::default() }
    }
}

impl Access {
    pub fn team(&self, id: &str) -> Result<Team, Error> {
        self.teams
            .read()
            .get(id)
            .map(|live| live.team.clone())
            .ok_or_else(|| Error::no_such("team", id))
    }

    /// They are sorted by name.
    pub fn teams(&self) -> Vec<Team> {
        let mut teams: Vec<_> = self.teams.read().values().map(|live| live.team.clone()).collect();
        teams.sort_by(|a, b| a.name.cmp(&b.name));
        teams
    }

    pub(super) fn remember_team(&self, team: Team) {
        let mut teams = self.teams.write();
        let calls = teams.get(&team.id).map(|live| live.calls.clone()).unwrap_or_default();
        teams.insert(team.id.clone(), Live { calls, ..team.into() });
    }

    async fn save_team(&self, team: Team) -> anyhow::Result<Team> {
        self.store.put(&team).await?;
        self.remember_team(team.clone());
        Ok(team)
    }

    pub(super) async fn ensure_default_team(&self) -> anyhow::Result<()> {
        if self.team(DEFAULT_TEAM).is_err() {
            let (id, name) = (DEFAULT_TEAM.into(), DEFAULT_TEAM.into());
            self.save_team(Team { id, name, ..Team::default() }).await?;
        }
        Ok(())
    }

    fn check_name_is_free(&self, Team { id, name, .. }: &Team) -> Result<(), Error> {
        match self.teams.read().values().any(|live| live.team.name == *name && live.team.id != *id)
        {
            true => Err(Error::Conflict(format!("the team {name:?} exists"))),
            false => Ok(()),
        }
    }

    pub async fn add_team(&self, team: Team) -> Result<Team, Error> {
        let _changing = self.changing.lock().await;
        self.check_name_is_free(&team)?;
        Ok(self.save_team(team).await?)
    }

    pub async fn change_team(
        &self,
        id: &str,
        change: impl FnOnce(&mut Team),
    ) -> Result<Team, Error> {
        let _changing = self.changing.lock().await;
        let mut team = self.team(id)?;
        change(&mut team);
        self.check_name_is_free(&team)?;
        Ok(self.save_team(team).await?)
    }

    fn calls_of(&self, id: &str) -> Result<Arc<RwLock<()>>, Error> {
        let calls = self.teams.read().get(id).map(|live| live.calls.clone());
        calls.ok_or_else(|| Error::no_such("team", id))
    }

    /// The team is not deleted while this is kept.
    pub(crate) fn hold_team(&self, id: &str) -> Result<OwnedRwLockReadGuard<()>, Error> {
        let held = self.calls_of(id)?.try_read_owned();
        held.map_err(|_| Error::Conflict("the team is being deleted".into()))
    }

    /// Waits for the team's calls on this host to end, and refuses others while this is kept.
    pub async fn close_team(&self, id: &str) -> Result<OwnedRwLockWriteGuard<()>, Error> {
        let closed = tokio::time::timeout(LAST_CALLS, self.calls_of(id)?.write_owned()).await;
        closed.map_err(|_| Error::Conflict("the team has calls in progress".into()))
    }

    /// Its keys stay, revoked, so that the audit log can still name them.
    pub async fn delete_team(&self, id: &str) -> Result<(), Error> {
        let _changing = self.changing.lock().await;
        self.store.delete::<Team>(id).await?;
        let revoked = self.revoke_keys_of(id).await;
        self.teams.write().remove(id);
        Ok(revoked?)
    }

    /// Counts a request against the team's rate. Gives its quotas.
    pub(crate) fn count_request(&self, team_id: &str) -> Result<Quotas, ApiError> {
        let teams = self.teams.read();
        let Live { team, allowance, .. } =
            teams.get(team_id).ok_or_else(|| Error::no_such("team", team_id))?;
        if let Some(rate) = team.requests_per_second {
            let (left, at) = &mut *allowance.lock();
            let then = std::mem::replace(at, Instant::now());
            *left = (*left + (*at - then).as_secs_f64() * rate).min(rate.max(1.0));
            if *left < 1.0 {
                metrics::counter!("simmer_refused_total", "reason" => "rate").increment(1);
                let message = format!("the team is over its {rate} requests per second");
                return Err(ApiError::new(Code::RateLimited, message));
            }
            *left -= 1.0;
        }
        Ok(team.quotas())
    }
}
