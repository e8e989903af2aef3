//! What one host knows of them all, and the choices that it makes from that.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use simmer_store::HostRow;
use xxhash_rust::xxh64::xxh64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Starting,
    Serving,
    Draining,
    Drained,
    Stopped,
}

/// What a host says about itself. Fields that a later version adds need a default.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub state: State,
    pub address: String,
    pub version: String,
    /// What saved memory must have been saved under, to run here.
    pub fingerprint: Option<String>,
    pub has_room: bool,
    pub is_building: bool,
    /// Whether it can read a record whose `env_vars` are encrypted.
    pub opens_variables: bool,
    /// Ready members, by pool.
    pub warm: BTreeMap<String, usize>,
    pub sandboxes: usize,
    pub memory_used: u64,
    pub memory_budget: u64,
}

pub struct Peer {
    pub id: String,
    pub name: String,
    pub report: Report,
    pub beat: i64,
    pub silence: Duration,
    lease: Duration,
    /// This host has watched the heartbeat stand still since this time.
    still_since: Instant,
    watched: Duration,
    /// It has turned work away since it last reported.
    is_spent: AtomicBool,
}

impl Peer {
    pub const STATUSES: [&str; 5] = ["up", "draining", "drained", "stopped", "down"];

    pub fn status(&self) -> &'static str {
        match self.report.state {
            _ if self.is_down() => "down",
            State::Serving => "up",
            State::Draining => "draining",
            State::Drained => "drained",
            State::Starting | State::Stopped => "stopped",
        }
    }

    pub fn is_down(&self) -> bool {
        self.silence > self.lease
    }

    /// Whether what it owns may be taken. Only this host's own clock decides, and only while this
    /// host could see a renewal, so neither the database's clock nor its outage can cause a loss.
    pub fn is_lost(&self) -> bool {
        !self.lease.is_zero() && self.watched > self.lease
    }

    /// Whether it is about to be lost, though another host may know that a heartbeat sooner.
    pub fn is_fading(&self) -> bool {
        self.silence > self.lease / 4 * 3 && !self.is_lost()
    }

    pub fn is_reachable(&self) -> bool {
        !self.is_down() && self.report.state != State::Stopped
    }

    /// Whether a remembered route to it is worth following.
    pub fn may_own(&self) -> bool {
        !self.is_down() && matches!(self.report.state, State::Serving | State::Draining)
    }

    fn takes_work(&self) -> bool {
        self.report.state == State::Serving && self.silence <= self.lease / 2
    }

    fn takes_spill(&self) -> bool {
        self.takes_work() && !self.is_spent.load(Relaxed)
    }

    /// Spills no more to it until it reports again.
    pub fn pass_over(&self) {
        self.is_spent.store(true, Relaxed);
    }
}

/// What a sandbox or a workspace asks of its next host.
#[derive(Default)]
pub struct Need<'a> {
    pub id: &'a str,
    pub fingerprint: Option<&'a str>,
    /// The host that may have its chunks.
    pub last_host: Option<&'a str>,
}

pub struct Roster {
    own_id: String,
    /// The longest-serving first.
    hosts: Vec<Peer>,
}

impl Roster {
    pub(crate) fn new(own_id: &str) -> Self {
        Self { own_id: own_id.into(), hosts: Vec::new() }
    }

    /// `is_unbroken` says that no heartbeat has failed since this roster was read.
    pub(crate) fn next(&self, rows: Vec<HostRow>, now: Instant, is_unbroken: bool) -> Self {
        let peer = |HostRow { id, name, lease, beat, silence, report, .. }| {
            let same = self.get(&id).filter(|before| is_unbroken && before.beat == beat);
            let still_since = same.map_or(now, |before| before.still_since);
            let is_spent = same.is_some_and(|before| before.is_spent.load(Relaxed)).into();
            let (report, watched) =
                (serde_json::from_str(&report).unwrap_or_default(), now - still_since);
            Peer { id, name, report, beat, silence, lease, still_since, watched, is_spent }
        };
        Self { own_id: self.own_id.clone(), hosts: rows.into_iter().map(peer).collect() }
    }

    pub fn all(&self) -> impl Iterator<Item = &Peer> {
        self.hosts.iter()
    }

    pub fn others(&self) -> impl Iterator<Item = &Peer> {
        self.all().filter(|peer| peer.id != self.own_id)
    }

    pub fn get(&self, id: &str) -> Option<&Peer> {
        self.all().find(|peer| peer.id == id)
    }

    pub fn own(&self) -> Option<&Peer> {
        self.get(&self.own_id)
    }

    /// The host that builds templates and changes shared records. Two hosts may differ on it for a
    /// moment, which the store's constraints make harmless.
    pub fn lead(&self) -> &str {
        let able =
            self.all().filter(|peer| peer.is_reachable() && peer.report.state != State::Starting);
        let best =
            able.min_by_key(|peer| (!peer.report.is_building, peer.report.state != State::Serving));
        best.map_or(&self.own_id, |peer| &peer.id)
    }

    /// Every host with the same roster gives the same answer.
    pub fn place(&self, need: &Need) -> Option<&Peer> {
        self.all().filter(|peer| peer.takes_work()).max_by_key(|peer| {
            (
                need.fingerprint.is_none()
                    || need.fingerprint == peer.report.fingerprint.as_deref(),
                peer.report.has_room,
                need.last_host == Some(&peer.id),
                xxh64(format!("{} {}", peer.id, need.id).as_bytes(), 0),
            )
        })
    }

    /// The other host with the most members of a pool ready.
    pub fn warmest(&self, pool: &str) -> Option<&Peer> {
        let ready = |peer: &Peer| peer.report.warm.get(pool).copied().unwrap_or(0);
        self.others()
            .filter(|peer| peer.takes_spill() && ready(peer) > 0)
            .max_by_key(|peer| ready(peer))
    }

    /// The other host with the most memory to spare.
    pub fn roomiest(&self) -> Option<&Peer> {
        let able = self.others().filter(|peer| peer.takes_spill() && peer.report.has_room);
        able.max_by_key(|peer| peer.report.memory_budget.saturating_sub(peer.report.memory_used))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const LEASE: Duration = Duration::from_secs(30);

    fn row(id: &str, beat: i64, report: serde_json::Value) -> HostRow {
        let (id, name, silence) = (id.into(), id.into(), Duration::ZERO);
        HostRow { id, name, lease: LEASE, beat, silence, losses: 0, report: report.to_string() }
    }

    #[test]
    fn a_host_is_lost_only_after_a_whole_lease_of_being_watched() {
        let (mut roster, start) = (Roster::new("a"), Instant::now());
        let steps = [
            (0, 1, true),
            (30, 1, true),
            (31, 2, true),
            (99, 2, false),
            (129, 2, true),
            (130, 2, true),
        ];
        let verdicts = steps.map(|(second, beat, is_unbroken)| {
            let silent = HostRow { silence: 99 * LEASE, ..row("b", beat, json!({})) };
            roster = roster.next(vec![silent], start + Duration::from_secs(second), is_unbroken);
            roster.get("b").unwrap().is_lost()
        });
        assert_eq!(verdicts, [false, false, false, false, false, true]);
    }

    #[test]
    fn placement_wants_a_matching_cpu_then_room_then_the_data() {
        let host = |id, state, fingerprint, has_room| {
            row(id, 1, json!({"state": state, "fingerprint": fingerprint, "has_room": has_room}))
        };
        let rows = vec![
            host("draining", "draining", "x", true),
            host("full", "serving", "x", false),
            host("b", "serving", "y", true),
            host("c", "serving", "y", true),
        ];
        let roster = Roster::new("b").next(rows, Instant::now(), true);
        let place = |fingerprint, last_host| {
            &*roster.place(&Need { id: "s", fingerprint, last_host: Some(last_host) }).unwrap().id
        };
        assert_eq!(
            [place(Some("x"), "b"), place(None, "b"), place(Some("z"), "c")],
            ["full", "b", "c"]
        );
        assert_ne!(place(None, "full"), "full");
        assert_eq!(roster.lead(), "full");
    }
}
