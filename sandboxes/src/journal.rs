//! The host's copy of what a sandbox's services have printed, and of how they are.
//!
//! It is held in memory while the sandbox is active, and in the store otherwise, so it can be read without a
//! wake, on any host.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use simmer_common::Result;
use simmer_protocol::supervision::{Call, Cursor, LOG_BYTES, LastExit, Report, State, Status};
use simmer_runtime::Agent;
use simmer_store::Store;
use tokio::sync::{Mutex, watch};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Entry {
    pub status: Status,
    pub log: String,
    /// The bytes that the log has ever had, of which it holds the last.
    pub length: u64,
    cursor: Cursor,
    #[serde(skip)]
    is_unsaved: bool,
}

impl Entry {
    /// Gives what it holds of the log from this offset on.
    pub fn log_from(&self, offset: u64) -> &str {
        let wanted = self.length.saturating_sub(offset) as usize;
        &self.log[self.log.ceil_char_boundary(self.log.len().saturating_sub(wanted))..]
    }

    /// Gives its exit, if that is news.
    fn take(&mut self, Report { cursor, status, log }: Report) -> Option<LastExit> {
        self.log += &log;
        self.length += log.len() as u64;
        self.log.drain(..self.log.ceil_char_boundary(self.log.len().saturating_sub(LOG_BYTES)));
        let exit = status.last_exit.filter(|exit| Some(*exit) != self.status.last_exit);
        // A start from files forgets the last exit, which its owner may not have seen.
        self.status = Status { last_exit: status.last_exit.or(self.status.last_exit), ..status };
        (self.cursor, self.is_unsaved) = (cursor, true);
        exit
    }
}

pub struct Journal {
    store: Store,
    sandbox_id: String,
    entries: Mutex<BTreeMap<String, Entry>>,
    changed: watch::Sender<()>,
}

fn note_name(service: &str) -> String {
    format!("service {service}")
}

impl Journal {
    pub fn new(store: Store, sandbox_id: String) -> Self {
        Self { store, sandbox_id, entries: Mutex::default(), changed: watch::Sender::default() }
    }

    pub fn watch(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub async fn read(&self, name: &str) -> Result<Entry> {
        match self.entries.lock().await.get(name) {
            Some(entry) => Ok(entry.clone()),
            None => Ok(self.store.note(&self.sandbox_id, &note_name(name)).await?),
        }
    }

    pub async fn cursors(&self) -> BTreeMap<String, Cursor> {
        self.entries.lock().await.iter().map(|(name, it)| (name.clone(), it.cursor)).collect()
    }

    /// Fetches the news of these services. Gives those that have exited since.
    pub async fn collect(
        &self,
        agent: &Arc<Agent>,
        names: &[String],
    ) -> Result<Vec<(String, Status)>> {
        let mut entries = self.entries.lock().await;
        for name in names {
            if !entries.contains_key(name) {
                entries.insert(
                    name.clone(),
                    self.store.note(&self.sandbox_id, &note_name(name)).await?,
                );
            }
        }
        let seen = entries.iter().map(|(name, it)| (name.clone(), it.cursor)).collect();
        let reports: BTreeMap<String, Report> = agent.supervise(Call::Report(seen)).await?;
        let exited = reports.into_iter().filter_map(|(name, report)| {
            let entry = entries.get_mut(&name)?;
            entry.take(report).map(|_| (name, entry.status))
        });
        let exited = exited.collect();
        self.changed.send_replace(());
        Ok(exited)
    }

    /// What cannot be written stays for the next time.
    pub async fn save(&self, frees_memory: bool) {
        let mut entries = self.entries.lock().await;
        for (name, entry) in entries.iter_mut().filter(|(_, entry)| entry.is_unsaved) {
            entry.is_unsaved =
                self.store.set_note(&self.sandbox_id, &note_name(name), entry).await.is_err();
        }
        entries.retain(|_, entry| entry.is_unsaved || !frees_memory);
    }

    /// Starts a service's entry over, as that of one which does not run.
    pub async fn mark_stopped(&self, name: &str) -> Result<()> {
        let mut entries = self.entries.lock().await;
        entries.remove(name);
        self.changed.send_replace(());
        let status = Status { state: State::Stopped, ..Status::default() };
        let entry = Entry { status, ..Entry::default() };
        Ok(self.store.set_note(&self.sandbox_id, &note_name(name), &entry).await?)
    }

    pub async fn forget(&self, name: &str) -> Result<()> {
        let mut entries = self.entries.lock().await;
        entries.remove(name);
        self.changed.send_replace(());
        Ok(self.store.delete_note(&self.sandbox_id, &note_name(name)).await?)
    }
}
