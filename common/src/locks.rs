//! One lock for each name that is in use.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockWriteGuard, RwLock};

#[derive(Default)]
pub struct KeyedLocks(Mutex<HashMap<String, Weak<RwLock<()>>>>);

impl KeyedLocks {
    pub fn of(&self, key: &str) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        if let Some(lock) = locks.get(key).and_then(Weak::upgrade) {
            return lock;
        }
        // Unused locks are dropped only when the map would otherwise grow, which keeps this cheap.
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
            let in_use = locks.len();
            locks.reserve(in_use);
        }
        let lock = Arc::default();
        locks.insert(key.into(), Arc::downgrade(&lock));
        lock
    }

    pub async fn lock(&self, key: &str) -> OwnedRwLockWriteGuard<()> {
        self.of(key).write_owned().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_blocks_only_its_own_key_and_unused_keys_do_not_pile_up() {
        let locks = KeyedLocks::default();
        let reading = locks.of("a").try_read_owned().unwrap();
        assert!((0..10_000).all(|key| locks.of(&key.to_string()).try_write().is_ok()));
        assert!(locks.of("a").try_write().is_err() && locks.0.lock().len() < 100);
        drop(reading);
        assert!(locks.of("a").try_write().is_ok());
    }
}
