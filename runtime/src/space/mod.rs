//! Keeping sandboxes from filling the host's disk.
//!
//! Their disks are sparse, and add up to more than the host has. A write that the host refused would
//! be lost long after its program was told that it had succeeded. So each sandbox's own file system
//! is made to refuse it first, by a reserve that is set anew in every round.

mod share;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use self::share::Outlook;
use crate::blocking;
use crate::disk::Room;
use crate::group::Group;
use crate::saved::{DISK, WORKSPACE};

const TICK: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(4);
/// Growth in one round.
const BULK: u64 = 4 << 20;
/// What a sandbox that has been stopped may still add to a disk that is all but full.
const OVERRUN: u64 = 32 << 20;

/// A running sandbox's file systems. Neither call may wait for the sandbox.
pub trait Volumes: Send + Sync {
    /// With what is reserved, or still in a cache.
    fn used(&self) -> u64;

    /// Lets each take this many more bytes, or any.
    fn allow(&self, growth: Option<u64>);
}

pub struct Space {
    data_dir: PathBuf,
    writers: Mutex<Vec<Weak<Writer>>>,
    outlook: Mutex<Outlook>,
    last_full: Mutex<Option<Instant>>,
}

/// A sandbox is watched for as long as this is held.
pub struct Writer {
    dir: PathBuf,
    group: Group,
    volumes: Arc<dyn Volumes>,
    is_frozen: AtomicBool,
    seen: Mutex<Seen>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    /// These are its images' length, and what they take of the host's disk.
    size: u64,
    allocated: u64,
    /// The greater of that and what is used inside them.
    held: u64,
    /// The least that was allocated since it was last allowed anything.
    stopped_at: Option<u64>,
}

impl Space {
    pub fn new(data_dir: &Path) -> Result<Arc<Self>> {
        let outlook = Outlook { room: Room::of(data_dir)?, owed: 0, growers: 0 }.into();
        let (writers, last_full) = Default::default();
        Ok(Arc::new(Self { data_dir: data_dir.into(), writers, outlook, last_full }))
    }

    pub fn admit(&self, dir: &Path, group: Group, volumes: Arc<dyn Volumes>) -> Arc<Writer> {
        let (is_frozen, seen) = (group.is_frozen().into(), Mutex::default());
        let writer = Arc::new(Writer { dir: dir.into(), group, volumes, is_frozen, seen });
        writer.measure();
        self.set_frozen(&writer, writer.is_frozen.load(Relaxed));
        self.writers.lock().push(Arc::downgrade(&writer));
        writer
    }

    /// Whether the host may have refused a sandbox's write since then.
    pub fn was_full_since(&self, then: Instant) -> bool {
        self.look();
        self.last_full.lock().is_some_and(|full| full + TICK >= then)
    }

    fn look(&self) -> Option<Room> {
        let room = Room::of(&self.data_dir).ok()?;
        if room.is_nearly_full() {
            *self.last_full.lock() = Some(Instant::now());
        }
        Some(room)
    }

    pub async fn watch(self: &Arc<Self>) {
        let mut last_round = Instant::now();
        loop {
            crate::ticks::rest(TICK).await;
            let (Some(room), before) = (self.look(), *self.outlook.lock()) else { continue };
            let has_changed = room.free.abs_diff(before.room.free) > before.spare() / 8;
            if has_changed || last_round.elapsed() >= before.holds_for().min(LONGEST_REST) {
                let space = self.clone();
                let _ = blocking(move || space.round()).await;
                last_round = Instant::now();
            }
        }
    }

    fn round(&self) -> Result<()> {
        let mut writers = Vec::new();
        self.writers.lock().retain(|writer| writer.upgrade().map(|it| writers.push(it)).is_some());
        let (mut owed, mut growers) = (0, 0);
        for writer in &writers {
            let before = *writer.seen.lock();
            let now = if writer.is_frozen.load(Relaxed) { before } else { writer.measure() };
            owed += now.held - now.allocated;
            growers += u64::from(now.held > before.held + BULK);
        }
        // The room is read last, so that what was written out meanwhile counts twice rather than
        // not at all.
        let outlook = Outlook { room: Room::of(&self.data_dir)?, owed, growers };
        *self.outlook.lock() = outlook;
        let awake = writers.iter().filter(|writer| !writer.is_frozen.load(Relaxed));
        awake.for_each(|writer| writer.limit(&outlook));
        Ok(())
    }

    /// A frozen sandbox is left out of the rounds, so one that thaws has to catch up.
    pub fn set_frozen(&self, writer: &Writer, frozen: bool) {
        if frozen {
            writer.measure();
        } else {
            let outlook = *self.outlook.lock();
            writer.limit(&outlook);
        }
        writer.is_frozen.store(frozen, Relaxed);
    }
}

impl Writer {
    fn measure(&self) -> Seen {
        let (mut size, mut allocated) = (0, 0);
        for image in [DISK, WORKSPACE].iter().flat_map(|name| fs::metadata(self.dir.join(name))) {
            (size, allocated) = (size + image.len(), allocated + image.blocks() * 512);
        }
        let (held, seen) = (self.volumes.used().min(size).max(allocated), &mut *self.seen.lock());
        *seen = Seen { size, allocated, held, ..*seen };
        *seen
    }

    fn limit(&self, outlook: &Outlook) {
        let seen = &mut *self.seen.lock();
        let growth = outlook.growth(seen.held);
        self.volumes.allow(Some(growth).filter(|growth| seen.held + growth < seen.size));
        let least = seen.stopped_at.map_or(seen.allocated, |then| then.min(seen.allocated));
        seen.stopped_at = (growth == 0).then_some(least);
        // A guest's root can lift its reserve, and blocks that were reserved earlier need no leave.
        if growth == 0 && outlook.room.is_critical() && seen.allocated > least + OVERRUN {
            tracing::warn!(dir = ?self.dir, "ending a sandbox that is about to fill the disk");
            self.group.kill();
            seen.stopped_at = None;
        }
    }
}
