//! Counting a lasting sandbox's usage while it is active.
//!
//! A file in its folder says how far that has got, so that a gateway which adopts the sandbox counts the time
//! since, and nothing twice. It is written before the usage is, and need not survive a reboot.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use simmer_pool::Reading;
use simmer_runtime::Machine;
use simmer_store::{Amounts, Consumer};
use tokio::time::Instant;

use crate::record::Record;

pub const MARK: &str = "metered";
const EVERY: Duration = Duration::from_secs(10);
/// The first count comes soon, since it leaves the mark.
const FIRST_AFTER: Duration = Duration::from_secs(1);

pub struct Meter {
    mark: PathBuf,
    /// It has one while the sandbox is active, with the time of the next count.
    running: Option<(Reading, Instant)>,
    counted_bytes: u64,
    pub runs: u64,
}

pub fn consumer(record: &Record) -> Consumer {
    Consumer {
        team_id: record.team_id.clone(),
        sandbox_id: record.id.clone(),
        tenant: record.tenant.clone(),
        template: record.template.key.clone(),
    }
}

impl Meter {
    pub fn new(dir: &Path) -> Self {
        Self { mark: dir.join(MARK), running: None, counted_bytes: 0, runs: 0 }
    }

    pub fn next(&self) -> Option<Instant> {
        self.running.map(|(_, next)| next)
    }

    pub fn start(&mut self, machine: &dyn Machine) {
        self.running = Some((Reading::of(machine), Instant::now() + FIRST_AFTER));
    }

    /// Goes on from where the last gateway had got with the same machine.
    pub fn resume(&mut self) {
        let mark = fs::read(&self.mark).ok().and_then(|text| serde_json::from_slice(&text).ok());
        match (&mut self.running, mark) {
            (Some((reading, _)), Some((at_ms, cpu))) if cpu <= reading.cpu => {
                *reading = Reading { at_ms, cpu }
            }
            (None, Some(_)) => self.stop(),
            _ => {}
        }
    }

    pub fn count(
        &mut self,
        machine: &dyn Machine,
        memory_mib: u32,
        traffic: u64,
    ) -> Option<Amounts> {
        let (reading, next) = self.running.as_mut()?;
        let used = reading.advance(machine, memory_mib);
        *next = Instant::now() + EVERY;
        if fs::write(&self.mark, serde_json::json!((reading.at_ms, reading.cpu)).to_string())
            .is_err()
        {
            let _ = fs::remove_file(&self.mark);
        }
        let egress_bytes = traffic - std::mem::replace(&mut self.counted_bytes, traffic);
        Some(Amounts { egress_bytes, runs: std::mem::take(&mut self.runs), ..used })
    }

    pub fn stop(&mut self) {
        self.running = None;
        let _ = fs::remove_file(&self.mark);
    }
}
