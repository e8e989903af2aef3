//! In a cluster, sessions are also stored, so that one opens every host.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use simmer_protocol::unix_ms;
use simmer_store::{Change, Document, Store};

use super::Console;
use super::sessions::LIFETIME;
use crate::access::Key;

#[derive(Serialize, Deserialize)]
pub struct Session {
    /// A hash of its halves.
    id: String,
    key: Key,
    ends_ms: u64,
}

impl Document for Session {
    const TABLE: &'static str = "sessions";

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        &self.key.team_id
    }
}

impl Console {
    fn adopt(&self, Session { id, key, ends_ms }: Session) {
        let (now, left) =
            (Instant::now(), Duration::from_millis(ends_ms.saturating_sub(unix_ms())));
        self.sessions.lock().insert(id, key, now, now + left);
    }

    /// Takes in the stored sessions, and deletes those that have ended.
    pub async fn load(&self, store: &Store) -> Result<()> {
        for session in store.all::<Session>().await? {
            match session.ends_ms > unix_ms() {
                true => self.adopt(session),
                false => store.delete::<Session>(&session.id).await?,
            }
        }
        Ok(())
    }

    pub(super) async fn share(&self, store: &Store, id: String, key: Key) -> Result<()> {
        self.load(store).await?;
        store.put(&Session { id, key, ends_ms: unix_ms() + LIFETIME.as_millis() as u64 }).await
    }

    pub(crate) async fn refresh(&self, store: &Store, change: &Change) -> Result<()> {
        if change.kind == Session::TABLE {
            match store.get(&change.id).await? {
                Some(session) => self.adopt(session),
                None => self.sessions.lock().close(&change.id),
            }
        }
        Ok(())
    }
}
