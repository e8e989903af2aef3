//! Finding the host that a call is for, and making it this one if that is best.

use std::sync::Arc;
use std::time::Duration;

use simmer_common::{Error, Result, Subject, Tasks};
use simmer_protocol::unix_ms;
use simmer_sandboxes::{Ownership, Record, Registry, Sandbox, WorkspaceRecord, tags};
use simmer_store::{Key, Placed, Refusal, Search, Store};
use tokio::sync::OwnedRwLockReadGuard;

use crate::fencing::Fencing;
use crate::membership::Membership;
use crate::message::Ask;
use crate::roster::{Need, State};
use crate::transfers::Transfers;

/// Keeps a sandbox on this host.
#[derive(Clone, Default)]
pub struct LocalGuard(
    #[expect(dead_code, reason = "held for its drop")] Option<Arc<OwnedRwLockReadGuard<()>>>,
);

pub enum Location {
    Here(LocalGuard),
    /// It is on the host with this id.
    At(String),
    Nowhere,
    /// It has just changed hands, or is about to. Look again.
    Moving,
}

/// What a host knows of the call for which it looks.
#[derive(Clone, Copy, Default)]
pub struct Lookup<'a> {
    /// Whether another host has picked this one for it.
    pub was_chosen: bool,
    /// The caller's team, if the call deletes its subject.
    pub deleted_by: Option<&'a str>,
}

enum Step {
    GoTo(String),
    /// This has the last heartbeat of the host that has lost it.
    Take(Option<i64>),
}

fn need(record: &Record) -> Need<'_> {
    let stored = record.stored.as_ref();
    let fingerprint = stored.and_then(|stored| stored.fingerprint.as_deref());
    Need { id: &record.id, fingerprint, last_host: stored.map(|stored| &*stored.host) }
}

/// A host that another has chosen does not choose again, so a call cannot go round in circles.
fn decide(
    membership: &Membership,
    owner: Option<&str>,
    need: &Need,
    is_bound: bool,
    was_chosen: bool,
) -> Result<Step> {
    let roster = membership.roster();
    let beat = match owner.map(|id| (id, roster.get(id))) {
        None => None,
        Some((id, _)) if id == membership.id() => return Ok(Step::Take(None)),
        Some((_, Some(peer))) if peer.is_lost() && is_bound => {
            return Err(Error::Unavailable(format!(
                "its host {:?} is down, and it cannot move",
                peer.name
            )));
        }
        Some((_, Some(peer))) if peer.is_lost() => Some(peer.beat),
        Some((id, _)) => return Ok(Step::GoTo(id.into())),
    };
    let best = roster.place(need).filter(|_| !was_chosen || membership.state() != State::Serving);
    Ok(best
        .filter(|peer| peer.id != membership.id())
        .map_or(Step::Take(beat), |peer| Step::GoTo(peer.id.clone())))
}

pub struct Locator {
    pub(crate) fencing: Arc<Fencing>,
    pub(crate) transfers: Arc<Transfers>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) store: Store,
    pub(crate) tasks: Tasks,
}

impl Locator {
    fn own_sandbox(&self, subject: &Subject) -> Option<Arc<Sandbox>> {
        match subject {
            Subject::Sandbox(id) => self.registry.any_sandbox(id),
            Subject::Tenant(team_id, key) => self.registry.tenant(team_id, key).ok(),
            Subject::Workspace(..) => None,
        }
    }

    pub fn holds(&self, subject: &Subject) -> bool {
        match subject {
            Subject::Workspace(team_id, name) => self.registry.workspace(team_id, name).is_some(),
            _ => self.own_sandbox(subject).is_some(),
        }
    }

    /// This asks the store only about what this host does not hold.
    pub async fn locate(&self, subject: &Subject, lookup: Lookup<'_>) -> Result<Location> {
        let membership = &self.fencing.membership;
        let ask_around = || async {
            membership.ask_all(&Ask::Owns(subject.clone())).await.pop().map(Location::At)
        };
        if !self.holds(subject) {
            return match self.look_up(subject, lookup).await {
                Err(error) if Refusal::is_outage(&error) => {
                    ask_around().await.ok_or_else(|| error.into())
                }
                found => found?,
            };
        }
        if !membership.holds_lease()
            && let Some(new_owner) = ask_around().await
        {
            return Ok(new_owner);
        }
        let Some(sandbox) = self.own_sandbox(subject) else {
            let is_workspace = matches!(subject, Subject::Workspace(..));
            return Ok(if is_workspace {
                Location::Here(LocalGuard::default())
            } else {
                Location::Moving
            });
        };
        let guard = LocalGuard(Some(sandbox.residence.clone().read_owned().await.into()));
        Ok(sandbox.check_exists().map_or(Location::Moving, |()| Location::Here(guard)))
    }

    /// The outer error is the store's.
    async fn look_up(
        &self,
        subject: &Subject,
        lookup: Lookup<'_>,
    ) -> anyhow::Result<Result<Location>> {
        let sandbox: Option<Placed<Record>> = match subject {
            Subject::Sandbox(id) => self.store.locate(Key::Id(id)).await?,
            Subject::Tenant(team_id, key) => self.store.locate(Key::Name(team_id, key)).await?,
            Subject::Workspace(team_id, name) => {
                // This is read first, since attaching it afterwards would change its fence.
                let Some(workspace) = self.store.locate(Key::Name(team_id, name)).await? else {
                    return Ok(Ok(Location::Nowhere));
                };
                let search = Search {
                    team_id: Some(team_id),
                    tags: vec![tags::workspace(name)],
                    ..Search::default()
                };
                match self.store.search(search).await?.pop() {
                    None => return Ok(self.follow_workspace(workspace, lookup.was_chosen).await),
                    attached_to => attached_to,
                }
            }
        };
        let Some(sandbox) = sandbox else { return Ok(Ok(Location::Nowhere)) };
        Ok(self.follow(sandbox, lookup).await)
    }

    async fn follow(&self, seen: Placed<Record>, lookup: Lookup<'_>) -> Result<Location> {
        let (record, transfers) = (&seen.document, self.transfers.clone());
        // A delete needs none of its files.
        let is_bound = !record.can_move() && lookup.deleted_by != Some(&record.team_id);
        match decide(
            &self.fencing.membership,
            seen.owner.as_deref(),
            &need(record),
            is_bound,
            lookup.was_chosen,
        )? {
            Step::GoTo(host) => Ok(Location::At(host)),
            Step::Take(beat) => self.take(async move { transfers.take(seen, beat).await }).await,
        }
    }

    async fn follow_workspace(
        &self,
        seen: Placed<WorkspaceRecord>,
        was_chosen: bool,
    ) -> Result<Location> {
        let (record, transfers) = (&seen.document, self.transfers.clone());
        let need = Need { id: &record.id, ..Need::default() };
        match decide(
            &self.fencing.membership,
            seen.owner.as_deref(),
            &need,
            record.image.is_none(),
            was_chosen,
        )? {
            Step::GoTo(host) => Ok(Location::At(host)),
            Step::Take(beat) => {
                self.take(async move { transfers.take_workspace(seen, beat).await }).await
            }
        }
    }

    async fn take(
        &self,
        taking: impl Future<Output = Result<bool>> + Send + 'static,
    ) -> Result<Location> {
        self.fencing.check_lease().await?;
        if !self.tasks.finish(taking).await? {
            // This lets whoever was quicker finish.
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(Location::Moving)
    }

    /// Timers run, and moved sandboxes wake, only on an owner.
    pub(crate) async fn take_what_is_due(&self) -> Result<()> {
        let membership = &self.fencing.membership;
        let lost: Vec<_> = membership
            .roster()
            .others()
            .filter(|it| it.is_lost())
            .map(|it| it.id.clone())
            .collect();
        if membership.state() == State::Serving {
            for seen in self.store.due::<Record>(unix_ms(), &lost).await? {
                self.follow(seen, Lookup::default()).await?;
            }
        }
        Ok(())
    }
}
