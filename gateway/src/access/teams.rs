//! Teams, with their quotas and rate limits.

use std::time::Instant;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
pub use simmer_common::DEFAULT_TEAM;
use simmer_common::Error;
use simmer_pool::Quotas;
use simmer_store::Document;
use utoipa::ToSchema;

use super::Access;
use crate::error::{ApiError, Code};

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Team {
    pub id: String,
    pub name: String,
    pub max_sandboxes: Option<u32>,
    pub max_memory_mib: Option<u64>,
    pub max_disk_mib: Option<u64>,
    pub requests_per_second: Option<f64>,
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
}

impl From<Team> for Live {
    fn from(team: Team) -> Self {
        Self { team, allowance: Mutex::new((f64::INFINITY, Instant::now())) }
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

    async fn save_team(&self, team: Team) -> anyhow::Result<Team> {
        self.store.put(&team).await?;
        self.teams.write().insert(team.id.clone(), team.clone().into());
        Ok(team)
    }

    pub(super) async fn ensure_default_team(&self) -> anyhow::Result<()> {
        if self.team(DEFAULT_TEAM).is_err() {
            let (id, name) = (DEFAULT_TEAM.into(), DEFAULT_TEAM.into());
            self.save_team(Team { id, name, ..Team::default() }).await?;
        }
        Ok(())
    }

    pub async fn add_team(&self, team: Team) -> Result<Team, Error> {
        let _changing = self.changing.lock().await;
        if self.teams.read().values().any(|live| live.team.name == team.name) {
            return Err(Error::Conflict(format!("the team {:?} exists", team.name)));
        }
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
        Ok(self.save_team(team).await?)
    }

    /// Counts a request against the team's rate. Gives its quotas.
    pub(crate) fn count_request(&self, team_id: &str) -> Result<Quotas, ApiError> {
        let teams = self.teams.read();
        let Live { team, allowance } =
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
        Ok(Quotas {
            sandboxes: team.max_sandboxes,
            memory_mib: team.max_memory_mib,
            disk_mib: team.max_disk_mib,
        })
    }
}
