//! Adding usage up in memory, and writing the totals now and then.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use simmer_protocol::unix_ms;

use super::{COLUMNS, DAY_MS, HOUR_MS, HOURS_KEPT_MS, floor};
use crate::Store;
use crate::sql::{Statement, Value, sql};

const WRITE_EVERY: Duration = Duration::from_secs(10);
const BATCH: usize = 500;
const SET_TOTALS: &str = "ON CONFLICT (team_id, length_ms, start_ms, sandbox_id, writer) DO UPDATE SET \
    cpu_us = excluded.cpu_us, active_ms = excluded.active_ms, memory_mib_ms = excluded.memory_mib_ms, \
    egress_bytes = excluded.egress_bytes, runs = excluded.runs \
    WHERE excluded.active_ms >= usage.active_ms";

/// Whom usage is counted for.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Consumer {
    pub team_id: String,
    /// This is empty for all of a template's sandboxes for one call.
    pub sandbox_id: String,
    pub tenant: Option<String>,
    pub template: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Amounts {
    pub cpu_us: u64,
    pub active_ms: u64,
    pub memory_mib_ms: u64,
    pub egress_bytes: u64,
    pub runs: u64,
}

impl Amounts {
    fn columns(self) -> [u64; 5] {
        [self.cpu_us, self.active_ms, self.memory_mib_ms, self.egress_bytes, self.runs]
    }
}

/// One consumer's rows, by their length and start.
struct Account {
    /// No other account, here or on another host, writes to the same rows.
    writer: i64,
    totals: HashMap<(i64, i64), [u64; 5]>,
    is_closed: bool,
}

#[derive(Default)]
struct Accounts {
    all: HashMap<Consumer, Account>,
    unwritten: HashSet<Consumer>,
}

#[derive(Clone)]
pub struct UsageLog {
    pub(super) store: Store,
    accounts: Arc<Mutex<Accounts>>,
    writing: Arc<tokio::sync::Mutex<()>>,
}

impl UsageLog {
    pub fn new(store: Store) -> Self {
        Self { store, accounts: Default::default(), writing: Default::default() }
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// This touches no disk.
    pub fn add(&self, consumer: Consumer, amounts: Amounts) {
        let (now, accounts) = (unix_ms() as i64, &mut *self.accounts());
        let account = accounts.all.entry(consumer.clone()).or_insert_with(|| Account {
            writer: uuid::Uuid::new_v4().as_u64_pair().1 as i64,
            totals: HashMap::new(),
            is_closed: false,
        });
        for length in [HOUR_MS, DAY_MS] {
            let totals = account.totals.entry((length, floor(now, length))).or_default();
            totals.iter_mut().zip(amounts.columns()).for_each(|(total, more)| *total += more);
        }
        accounts.unwritten.insert(consumer);
    }

    /// Lets its totals be forgotten once they are written.
    pub fn close(&self, consumer: Consumer) {
        let accounts = &mut *self.accounts();
        if let Some(account) = accounts.all.get_mut(&consumer) {
            account.is_closed = true;
            accounts.unwritten.insert(consumer);
        }
    }

    fn rows_of(&self, consumers: &[Consumer]) -> Vec<Vec<Value>> {
        let (accounts, mut rows) = (self.accounts(), Vec::new());
        for (consumer, account) in consumers.iter().filter_map(|it| accounts.all.get_key_value(it))
        {
            let Consumer { team_id, sandbox_id, tenant, template } = consumer;
            for (&(length, start), totals) in &account.totals {
                let mut row = vec![team_id.as_str().into(), length.into(), start.into()];
                row.extend([sandbox_id.as_str().into(), account.writer.into()]);
                row.extend([tenant.as_deref().into(), template.as_str().into()]);
                rows.push(row.into_iter().chain(totals.map(|it| (it as i64).into())).collect());
            }
        }
        rows
    }

    /// What cannot be written stays in memory for the next time.
    pub async fn flush(&self) -> Result<()> {
        let _writing = self.writing.lock().await;
        // They stay listed until they are written, in case this is cancelled.
        let consumers: Vec<_> = self.accounts().unwritten.iter().cloned().collect();
        for batch in consumers.chunks(BATCH) {
            let totals = |accounts: &Accounts, it| accounts.all.get(it).map(|it| it.totals.clone());
            let before: Vec<_> = batch.iter().map(|it| totals(&self.accounts(), it)).collect();
            let rows = self.rows_of(batch);
            let writes = rows.chunks(2 * BATCH).map(|rows| {
                Statement::insert(&format!("usage ({COLUMNS})"), rows.to_vec(), SET_TOTALS)
            });
            self.store.run_now(&writes.collect::<Vec<_>>()).await?;
            let (now, accounts) = (unix_ms() as i64, &mut *self.accounts());
            for (consumer, before) in batch.iter().zip(before) {
                if totals(accounts, consumer) == before {
                    accounts.settle(consumer, now);
                }
            }
        }
        Ok(())
    }

    pub async fn keep_writing(self) {
        for round in 0u64.. {
            tokio::time::sleep(WRITE_EVERY).await;
            let write = async {
                self.flush().await?;
                if round % 8640 == 360 { self.prune().await } else { Ok(()) }
            };
            if let Err(error) = write.await {
                tracing::error!(error = format!("{error:#}"), "cannot write usage yet");
            }
        }
    }

    async fn prune(&self) -> Result<()> {
        let now = unix_ms() as i64;
        {
            let Accounts { all, unwritten } = &mut *self.accounts();
            let is_today = |it: &Account| it.totals.contains_key(&(DAY_MS, floor(now, DAY_MS)));
            all.retain(|consumer, account| unwritten.contains(consumer) || is_today(account));
        }
        let text = "DELETE FROM usage WHERE team_id IN (SELECT id FROM teams) AND length_ms = $1 AND start_ms < $2";
        self.store.run_now(&[sql!(text, HOUR_MS, now - HOURS_KEPT_MS - DAY_MS)]).await.map(drop)
    }
}

impl Accounts {
    /// Forgets what has been written and cannot grow any more.
    fn settle(&mut self, consumer: &Consumer, now_ms: i64) {
        self.unwritten.remove(consumer);
        let Some(account) = self.all.get_mut(consumer) else { return };
        // The hour before is kept too, in case the clock is set back.
        account.totals.retain(|(length, start), _| start + length + HOUR_MS > now_ms);
        if account.is_closed {
            self.all.remove(consumer);
        }
    }
}
