//! A queue of keys, each of which comes due at a time of its own.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub struct Deadlines<K> {
    queue: Mutex<Queue<K>>,
    first_changed: Notify,
}

struct Queue<K> {
    by_time: BTreeSet<(Instant, K)>,
    by_key: HashMap<K, Instant>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        let queue = Queue { by_time: BTreeSet::new(), by_key: HashMap::new() };
        Self { queue: queue.into(), first_changed: Notify::new() }
    }
}

impl<K: Clone + Ord + Hash> Deadlines<K> {
    /// A key that is due sooner already keeps that deadline.
    pub fn set(&self, key: &K, at: Instant) {
        let Queue { by_time, by_key } = &mut *self.queue.lock();
        if by_key.get(key).is_some_and(|earlier| *earlier <= at) {
            return;
        }
        if let Some(later) = by_key.insert(key.clone(), at) {
            by_time.remove(&(later, key.clone()));
        }
        if by_time.first().is_none_or(|(first, _)| at < *first) {
            self.first_changed.notify_one();
        }
        by_time.insert((at, key.clone()));
    }

    pub fn remove(&self, key: &K) {
        let Queue { by_time, by_key } = &mut *self.queue.lock();
        if let Some(at) = by_key.remove(key) {
            by_time.remove(&(at, key.clone()));
        }
    }

    pub fn first(&self) -> Option<Instant> {
        self.queue.lock().by_time.first().map(|(at, _)| *at)
    }

    /// Waits until a key is due, and takes it out. Only one task may call this.
    pub async fn next(&self) -> K {
        loop {
            if let Some(key) = self.take_due() {
                return key;
            }
            match self.first() {
                Some(at) => drop(timeout_at(at, self.first_changed.notified()).await),
                None => self.first_changed.notified().await,
            }
        }
    }

    fn take_due(&self) -> Option<K> {
        let Queue { by_time, by_key } = &mut *self.queue.lock();
        by_time.first().filter(|(at, _)| *at <= Instant::now())?;
        let (_, key) = by_time.pop_first()?;
        by_key.remove(&key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_key_comes_once_at_its_earliest_deadline() {
        let (deadlines, start) = (Deadlines::default(), Instant::now());
        for (key, seconds) in [("a", 30), ("b", 20), ("a", 10), ("b", 40), ("c", 5)] {
            deadlines.set(&key, start + Duration::from_secs(seconds));
        }
        deadlines.remove(&"c");
        assert_eq!((deadlines.next().await, start.elapsed().as_secs()), ("a", 10));
        assert_eq!((deadlines.next().await, start.elapsed().as_secs()), ("b", 20));
        assert_eq!(deadlines.first(), None);
    }
}
