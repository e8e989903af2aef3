//! Whether this process is the host's root, or only a user namespace's.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static ENTERED: AtomicBool = AtomicBool::new(false);

/// Whether this process only seems to be root.
pub fn is_entered() -> bool {
    ENTERED.load(Relaxed)
}

pub fn note_entered() {
    ENTERED.store(true, Relaxed);
}
