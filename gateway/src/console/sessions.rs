//! Who is signed in. A single host holds sessions only in memory, so its restart ends them all.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use crate::access::Key;

pub const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const MAX_PER_KEY: usize = 64;

/// A session opens only to both halves.
///
/// The cookie is hidden from scripts, but a browser sends it to every port of the host, and a
/// sibling domain can plant one. The proof is in the page's storage, which is the origin's alone.
pub struct Halves<T> {
    pub cookie: T,
    pub proof: T,
}

impl<T: AsRef<str>> Halves<T> {
    pub fn id(&self) -> String {
        hex::encode(Sha256::digest(format!("{};{}", self.cookie.as_ref(), self.proof.as_ref())))
    }
}

/// Each session is kept with its key, and when it ends.
#[derive(Default)]
pub struct Sessions(HashMap<String, (Key, Instant)>);

impl Sessions {
    pub fn open(&mut self, key: Key, now: Instant) -> Halves<String> {
        let [cookie, proof] = rand::random::<[[u8; 24]; 2]>().map(hex::encode);
        let halves = Halves { cookie, proof };
        self.insert(halves.id(), key, now, now + LIFETIME);
        halves
    }

    pub fn insert(&mut self, id: String, key: Key, now: Instant, ends: Instant) {
        self.0.retain(|_, (_, ends)| *ends > now);
        let key_id = key.id.clone();
        self.0.insert(id, (key, ends));
        let own = || self.0.iter().filter(|(_, (other, _))| other.id == key_id);
        if own().count() > MAX_PER_KEY
            && let Some(oldest) = own().min_by_key(|(_, (_, ends))| *ends).map(|(id, _)| id.clone())
        {
            self.0.remove(&oldest);
        }
    }

    /// The key as it was at sign-in.
    pub fn key(&self, halves: &Halves<impl AsRef<str>>, now: Instant) -> Option<&Key> {
        self.0.get(&halves.id()).filter(|(_, ends)| *ends > now).map(|(key, _)| key)
    }

    pub fn close(&mut self, id: &str) {
        self.0.remove(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(id: &str) -> Key {
        let key = serde_json::json!({
            "id": id, "team_id": "", "name": "", "admin": false, "revoked": false,
            "created_ms": 0, "hash": "",
        });
        serde_json::from_value(key).unwrap()
    }

    #[test]
    fn a_session_expires() {
        let (mut sessions, now) = (Sessions::default(), Instant::now());
        let halves = sessions.open(key("a"), now);
        assert_eq!(sessions.key(&halves, now + LIFETIME / 2).unwrap().id, "a");
        assert!(sessions.key(&halves, now + LIFETIME).is_none());
        sessions.open(key("b"), now + LIFETIME);
        assert_eq!(sessions.0.len(), 1);
    }

    #[test]
    fn a_key_with_too_many_sessions_loses_its_own_oldest() {
        let (mut sessions, now) = (Sessions::default(), Instant::now());
        let other = sessions.open(key("b"), now);
        let own: Vec<_> = (1..=MAX_PER_KEY as u64 + 1)
            .map(|second| sessions.open(key("a"), now + Duration::from_secs(second)))
            .collect();
        let is_open = [&other, &own[0], &own[1]].map(|halves| sessions.key(halves, now).is_some());
        assert_eq!(is_open, [true, false, true]);
    }
}
