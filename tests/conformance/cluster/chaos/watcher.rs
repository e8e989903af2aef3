//! A thread that looks, many times a second, at where each sandbox runs.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, SystemTime};

use crate::cluster::site::{Places, State};

#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub moves: usize,
    pub freezes: usize,
    overlap: Option<String>,
}

/// Dropping it ends the thread.
pub struct Watcher(Arc<Mutex<Seen>>);

impl Watcher {
    pub fn start(places: Places, ids: Vec<String>) -> Self {
        let seen = Arc::<Mutex<Seen>>::default();
        let shared = Arc::downgrade(&seen);
        let mut trails: Vec<_> =
            ids.into_iter().map(|id| Trail { id, ..Trail::default() }).collect();
        thread::spawn(move || {
            while let Some(seen) = shared.upgrade() {
                trails.iter_mut().for_each(|trail| trail.look(&places, &mut seen.lock().unwrap()));
                thread::sleep(Duration::from_millis(20));
            }
        });
        Self(seen)
    }

    #[track_caller]
    pub fn assert_no_overlap(&self) {
        assert_eq!(self.0.lock().unwrap().overlap.clone(), None);
    }

    pub fn finish(self) -> Seen {
        self.assert_no_overlap();
        self.0.lock().unwrap().clone()
    }
}

#[derive(Default)]
struct Trail {
    id: String,
    host: Option<usize>,
    is_frozen: bool,
}

impl Trail {
    fn look(&mut self, places: &Places, seen: &mut Seen) {
        match places.hosts_where(&self.id, State::Running)[..] {
            [] => {
                let is_frozen = !places.hosts_where(&self.id, State::Frozen).is_empty();
                seen.freezes += usize::from(is_frozen && !self.is_frozen);
                self.is_frozen = is_frozen;
            }
            [host] => {
                seen.moves += usize::from(self.host.is_some_and(|last| last != host));
                (self.host, self.is_frozen) = (Some(host), false);
            }
            // The hosts are read in turn, so the first must still be running after the second.
            [first, second, ..] if places.state(first, &self.id) == State::Running => {
                let now = humantime::format_rfc3339_millis(SystemTime::now());
                let overlap = format!("{} ran on hosts {first} and {second} at {now}", self.id);
                seen.overlap.get_or_insert(overlap);
            }
            _ => {}
        }
    }
}
