//! Slots whose user namespaces are nested in one, so that a zygote in that one can reach them.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use simmer_protocol::launch::{ID_RANGE, Job, Users};
use tokio::sync::{OnceCell, SetOnce};

use super::resident::{Resident, Residents};
use super::zygote::{self, Obstacle, Refusal};
use crate::{Host, Image, Sandboxes, blocking, helper};

/// The kernel gives nested user namespaces one quota of inotify instances between them, 128 by
/// default. This also bounds how many sandboxes can queue for one zygote.
const SLOTS: u32 = 16;
/// A zygote's children share its address layout and hash seed, so none serves for long.
const MAX_AGE: Duration = Duration::from_secs(600);
/// After a zygote has died as it started.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct Group {
    pub image: Arc<Image>,
    /// Holds the leases on all the group's ids, and runs its zygote.
    pub resident: Resident,
    obstacle: Arc<Obstacle>,
    /// The numbers of the seats that have no slot, from 1 up. Range 0 is the zygote's.
    vacant: Mutex<Vec<u32>>,
    expires: Mutex<Instant>,
    ids: OnceCell<Ids>,
    is_zygote_wanted: AtomicBool,
    zygote_settled: SetOnce<()>,
    zygote: OnceLock<OwnedFd>,
}

struct Ids {
    users: OwnedFd,
    /// The first host id of each range.
    bases: Vec<u32>,
}

/// A slot's place in a group, and so its range of ids.
pub struct Seat {
    pub group: Arc<Group>,
    number: u32,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.group.vacant.lock().push(self.number);
    }
}

impl Group {
    /// Gives the first seat of a new group.
    pub fn open(residents: &Residents, image: Arc<Image>, obstacle: Arc<Obstacle>) -> Seat {
        let group = Self {
            image,
            resident: Resident::new(residents, None),
            obstacle,
            vacant: Mutex::new((2..=SLOTS).collect()),
            expires: Mutex::new(Instant::now() + MAX_AGE),
            ids: OnceCell::new(),
            is_zygote_wanted: AtomicBool::new(false),
            zygote_settled: SetOnce::new(),
            zygote: OnceLock::new(),
        };
        Seat { group: Arc::new(group), number: 1 }
    }

    pub fn take_seat(self: &Arc<Self>) -> Option<Seat> {
        if self.has_expired() {
            return None;
        }
        let number = self.vacant.lock().pop()?;
        Some(Seat { group: self.clone(), number })
    }

    /// Whether it has no slot, and no zygote on its way.
    pub fn is_empty(&self) -> bool {
        let is_starting = self.is_zygote_wanted.load(Relaxed) && !self.zygote_settled.initialized();
        self.vacant.lock().len() == SLOTS as usize && !is_starting
    }

    pub fn has_expired(&self) -> bool {
        Instant::now() >= *self.expires.lock()
            || (self.zygote().is_some() && self.resident.has_died())
    }

    async fn ids(&self) -> Result<&Ids> {
        let (host, id) = (self.resident.host().clone(), self.resident.id.clone());
        let make = move || {
            fs::create_dir_all(host.dir(&id))?;
            let bases = host.lease_ids(&id, SLOTS as usize + 1)?;
            // Slots' ids stay as they are on the host, and the zygote's start from 0 as a sandbox's do.
            let inside = [&0].into_iter().chain(&bases[1..]);
            let lines =
                inside.zip(&bases).map(|(first, base)| format!("{first} {base} {ID_RANGE}\n"));
            let users = Users { owner: bases[0], map: lines.collect(), shared_by: 1 };
            Ok(Ids { users: create_users(&host, users, None)?, bases })
        };
        // What a failure has left cannot be built on.
        let ids = self.ids.get_or_try_init(|| blocking(make)).await;
        ids.inspect_err(|_| *self.expires.lock() = Instant::now())
    }

    /// The socket on which the zygote takes orders, if it is ready for them.
    pub fn zygote(&self) -> Option<&OwnedFd> {
        self.zygote.get()
    }

    /// Only the first call does anything.
    pub fn start_zygote(self: &Arc<Self>) {
        if self.is_zygote_wanted.swap(true, Relaxed) {
            return;
        }
        let group = self.clone();
        self.resident.residents.spawn(async move {
            if !group.obstacle.is_in_force() {
                let started = group.launch_zygote().await;
                group.obstacle.note(&group.image.name, started.as_ref().err());
                match started {
                    Ok(socket) => drop(group.zygote.set(socket)),
                    Err(error) if error.is::<Refusal>() => {}
                    Err(_) => *group.expires.lock() = Instant::now() + RETRY_AFTER,
                }
            }
            let _ = group.zygote_settled.set(());
        });
    }

    async fn launch_zygote(&self) -> Result<OwnedFd> {
        let Ids { users, bases } = self.ids().await?;
        zygote::launch(&self.resident, &self.image, bases[0], users.try_clone()?).await
    }

    /// Waits until the zygote that was asked for is ready, or has failed.
    pub async fn await_zygote(&self) {
        self.zygote_settled.wait().await;
    }
}

impl Seat {
    /// A new user namespace for the seat's range, and the first host id of that.
    pub async fn create_users(&self) -> Result<(OwnedFd, u32)> {
        let Ids { users: parent, bases } = self.group.ids().await?;
        let (host, parent) = (self.group.resident.host().clone(), parent.try_clone()?);
        let owner = bases[self.number as usize];
        let users = Users { owner, map: format!("0 {owner} {ID_RANGE}"), shared_by: SLOTS };
        let made = blocking(move || create_users(&host, users, Some(parent))).await?;
        Ok((made, owner))
    }
}

fn create_users(host: &Host, users: Users, parent: Option<OwnedFd>) -> Result<OwnedFd> {
    let outcome = helper::run(&host.agent, &Job::Users(users), parent.as_slice())?;
    outcome.failure.map_or(outcome.descriptor.context("no user namespace was made"), Err)
}
