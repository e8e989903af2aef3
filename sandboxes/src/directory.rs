//! Listing a team's sandboxes and workspaces, on whichever hosts they are.

use std::sync::Arc;

use async_trait::async_trait;
use simmer_common::Result;

use crate::record::Record;
use crate::sandbox::Sandbox;
use crate::state::{Status, View};
use crate::workspace::WorkspaceView;

#[async_trait]
pub trait Directory: Send + Sync {
    async fn sandboxes(&self, team_id: &str, query: &Query<'_>) -> Result<Vec<Found>>;

    /// Gives as many sandboxes as are worth searching, newest first, and the tenant `also`.
    async fn survey(&self, team_id: &str, _also: &str) -> Result<Vec<Found>> {
        self.sandboxes(team_id, &Query::default()).await
    }

    /// They are sorted by key.
    async fn tenants(&self, team_id: &str, after: Option<&str>, limit: usize)
    -> Result<Vec<Found>>;

    /// They are sorted by name.
    async fn workspaces(
        &self,
        team_id: &str,
        offset: usize,
        limit: usize,
    ) -> Result<Vec<WorkspaceView>>;

    /// Whether any team has a sandbox of the template with this key.
    async fn has_sandbox_of(&self, key: &str) -> Result<bool>;
}

/// A sandbox must match every part. The newest come first unless the query says otherwise.
#[derive(Default)]
pub struct Query<'a> {
    pub metadata: Vec<(String, String)>,
    pub statuses: Option<Vec<Status>>,
    pub secret_id: Option<&'a str>,
    pub test: Option<&'a (dyn Fn(&Record) -> bool + Sync)>,
    pub oldest_first: bool,
    /// The time of creation and the id of the last sandbox on the page before.
    pub after: Option<(u64, String)>,
    pub offset: usize,
    pub limit: Option<usize>,
}

impl Query<'_> {
    pub(crate) fn matches(&self, record: &Record, status: Status) -> bool {
        self.statuses.as_ref().is_none_or(|statuses| statuses.contains(&status))
            && self.metadata.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
            && self
                .secret_id
                .is_none_or(|id| record.network.secrets.values().any(|it| it.secret_id == id))
            && self.test.is_none_or(|test| test(record))
    }
}

/// A sandbox of this host, or what the store says of another's.
pub enum Found {
    Here(Arc<Sandbox>),
    There(Box<View>),
}

impl Found {
    pub fn view(&self) -> View {
        match self {
            Self::Here(sandbox) => sandbox.view(),
            Self::There(view) => (**view).clone(),
        }
    }

    /// This is cheaper than `view`, since it copies nothing.
    pub fn read<T>(&self, read: impl FnOnce(&Record, Status) -> T) -> T {
        match self {
            Self::Here(sandbox) => {
                let state = sandbox.state();
                read(&state.record, state.status())
            }
            Self::There(view) => read(&view.record, view.status),
        }
    }
}
