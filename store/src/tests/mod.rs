//! `both` and `queues` hold what the two databases must do alike, and `hosts` what only PostgreSQL does.

mod both;
mod hosts;
mod queues;
mod server;

use crate::sql::sql;
use crate::{Document, Listing, Owned, Store};

#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
struct Thing<const IS_OWNED: bool> {
    id: String,
    name: String,
    text: String,
    #[serde(skip)]
    fence: i64,
}

type Shared = Thing<false>;
type Sandbox = Thing<true>;

fn thing<const IS_OWNED: bool>(id: &str, name: &str, text: &str) -> Thing<IS_OWNED> {
    Thing { id: id.into(), name: name.into(), text: text.into(), fence: 0 }
}

impl<const IS_OWNED: bool> Document for Thing<IS_OWNED> {
    const TABLE: &'static str = if IS_OWNED { "sandboxes" } else { "secrets" };

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        "team"
    }

    fn unique_name(&self) -> Option<&str> {
        Some(&self.name)
    }
}

impl Owned for Sandbox {
    fn fence(&self) -> i64 {
        self.fence
    }

    fn set_fence(&mut self, fence: i64) {
        self.fence = fence;
    }

    fn listing(&self) -> Listing {
        Listing { tags: vec![self.text.clone()], ..Listing::default() }
    }
}

/// Every thing belongs to this team.
async fn add_team(store: &Store) {
    let add = "INSERT INTO teams (id, team_id, record) VALUES ('team', 'team', '{}') ON CONFLICT DO NOTHING";
    store.run(&[sql!(add)]).await.unwrap();
}

fn refusal<T>(outcome: anyhow::Result<T>) -> crate::Refusal {
    let error = outcome.err().expect("a refusal");
    error.downcast_ref().cloned().unwrap_or_else(|| panic!("{error:#}"))
}
