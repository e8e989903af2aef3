//! Finding the host that a call is for, and making it this one if that is best.

use std::sync::Arc;
use std::time::Duration;

use simmer_cluster::{Ask, Cluster, Need, State, Subject};
use simmer_protocol::unix_ms;
use simmer_store::{Key, Placed, Refusal, Search};
use tokio::sync::OwnedRwLockReadGuard;

use super::tag;
use crate::{Engine, Error, Record, Result, Sandbox, workspaces};

/// Keeps a sandbox on this host.
#[derive(Clone, Default)]
pub struct Visit(
    #[expect(dead_code, reason = "held for its drop")] Option<Arc<OwnedRwLockReadGuard<()>>>,
);

pub enum Whereabouts {
    Here(Visit),
    /// With that host's id.
    At(String),
    Nowhere,
    /// It has just changed hands, or is about to. Look again.
    Moving,
}

/// What a host knows of the call for which it looks.
#[derive(Clone, Copy, Default)]
pub struct Errand<'a> {
    /// Whether another host has picked this one for it.
    pub was_chosen: bool,
    /// The caller's team, if the call deletes its subject.
    pub deleted_by: Option<&'a str>,
}

enum Step {
    GoTo(String),
    /// With the last beat of the host that has lost it.
    Take(Option<i64>),
}

fn need(record: &Record) -> Need<'_> {
    let stored = record.stored.as_ref();
    let fingerprint = stored.and_then(|stored| stored.fingerprint.as_deref());
    Need { id: &record.id, fingerprint, last_host: stored.map(|stored| &*stored.host) }
}

/// A host that another has chosen does not choose again, so a call cannot go round in circles.
fn decide(
    cluster: &Cluster,
    owner: Option<&str>,
    need: &Need,
    is_bound: bool,
    was_chosen: bool,
) -> Result<Step> {
    let roster = cluster.roster();
    let beat = match owner.map(|id| (id, roster.get(id))) {
        None => None,
        Some((id, _)) if id == cluster.id() => return Ok(Step::Take(None)),
        Some((_, Some(peer))) if peer.is_lost() && is_bound => {
            return Err(Error::Unavailable(format!(
                "its host {:?} is down, and it cannot move",
                peer.name
            )));
        }
        Some((_, Some(peer))) if peer.is_lost() => Some(peer.beat),
        Some((id, _)) => return Ok(Step::GoTo(id.into())),
    };
    let best = roster.place(need).filter(|_| !was_chosen || cluster.state() != State::Serving);
    Ok(best
        .filter(|peer| peer.id != cluster.id())
        .map_or(Step::Take(beat), |peer| Step::GoTo(peer.id.clone())))
}

impl Engine {
    fn own_sandbox(&self, subject: &Subject) -> Option<Arc<Sandbox>> {
        match subject {
            Subject::Sandbox(id) => self.any_sandbox(id),
            Subject::Tenant(team_id, key) => self.tenant(team_id, key).ok(),
            Subject::Workspace(..) => None,
        }
    }

    pub fn holds(&self, subject: &Subject) -> bool {
        match subject {
            Subject::Workspace(team_id, name) => self.workspace(team_id, name).is_ok(),
            _ => self.own_sandbox(subject).is_some(),
        }
    }

    /// Asks the store only about what this host does not hold.
    pub async fn locate(
        self: &Arc<Self>,
        cluster: &Cluster,
        subject: &Subject,
        errand: Errand<'_>,
    ) -> Result<Whereabouts> {
        let ask_around = || async {
            cluster.ask_all(&Ask::Owns(subject.clone())).await.pop().map(Whereabouts::At)
        };
        if self.holds(subject) {
            if !cluster.holds_lease()
                && let Some(new_owner) = ask_around().await
            {
                return Ok(new_owner);
            }
            let Some(sandbox) = self.own_sandbox(subject) else {
                return Ok(if self.holds(subject) {
                    Whereabouts::Here(Visit::default())
                } else {
                    Whereabouts::Moving
                });
            };
            let visit = Visit(Some(sandbox.presence.clone().read_owned().await.into()));
            return Ok(sandbox
                .check_exists()
                .map_or(Whereabouts::Moving, |()| Whereabouts::Here(visit)));
        }
        match self.look_up(cluster, subject, errand).await {
            Err(error) if Refusal::is_outage(&error) => {
                ask_around().await.ok_or_else(|| error.into())
            }
            found => found?,
        }
    }

    /// The outer error is the store's.
    async fn look_up(
        self: &Arc<Self>,
        cluster: &Cluster,
        subject: &Subject,
        errand: Errand<'_>,
    ) -> anyhow::Result<Result<Whereabouts>> {
        let sandbox: Option<Placed<Record>> = match subject {
            Subject::Sandbox(id) => self.store.locate(Key::Id(id)).await?,
            Subject::Tenant(team_id, key) => self.store.locate(Key::Name(team_id, key)).await?,
            Subject::Workspace(team_id, name) => {
                // Read first: attaching it afterwards would change its fence.
                let Some(workspace) = self.store.locate(Key::Name(team_id, name)).await? else {
                    return Ok(Ok(Whereabouts::Nowhere));
                };
                let tags = vec![tag("workspace", name)];
                let search = Search { team_id: Some(team_id), tags, ..Search::default() };
                match self.store.search(search).await?.pop() {
                    None => {
                        return Ok(self
                            .follow_workspace(cluster, workspace, errand.was_chosen)
                            .await);
                    }
                    attached_to => attached_to,
                }
            }
        };
        let Some(sandbox) = sandbox else { return Ok(Ok(Whereabouts::Nowhere)) };
        Ok(self.follow(cluster, sandbox, errand).await)
    }

    async fn follow(
        self: &Arc<Self>,
        cluster: &Cluster,
        seen: Placed<Record>,
        errand: Errand<'_>,
    ) -> Result<Whereabouts> {
        let record = &seen.document;
        // A delete needs none of its files.
        let is_bound = !record.can_move() && errand.deleted_by != Some(&record.team_id);
        match decide(cluster, seen.owner.as_deref(), &need(record), is_bound, errand.was_chosen)? {
            Step::GoTo(host) => Ok(Whereabouts::At(host)),
            Step::Take(beat) => {
                self.check_lease().await?;
                let is_ours =
                    self.finish(|engine| async move { engine.take(seen, beat).await }).await?;
                Ok(moving(is_ours).await)
            }
        }
    }

    async fn follow_workspace(
        self: &Arc<Self>,
        cluster: &Cluster,
        seen: Placed<workspaces::Record>,
        was_chosen: bool,
    ) -> Result<Whereabouts> {
        let record = &seen.document;
        let need = Need { id: &record.id, ..Need::default() };
        match decide(cluster, seen.owner.as_deref(), &need, record.image.is_none(), was_chosen)? {
            Step::GoTo(host) => Ok(Whereabouts::At(host)),
            Step::Take(beat) => {
                self.check_lease().await?;
                let is_ours = self
                    .finish(|engine| async move { engine.take_workspace(seen, beat).await })
                    .await?;
                Ok(moving(is_ours).await)
            }
        }
    }

    /// Timers run, and moved sandboxes wake, only on an owner.
    pub(super) async fn take_what_is_due(self: &Arc<Self>, cluster: &Cluster) -> Result<()> {
        let lost: Vec<_> =
            cluster.roster().others().filter(|it| it.is_lost()).map(|it| it.id.clone()).collect();
        if cluster.state() == State::Serving {
            for seen in self.store.due::<Record>(unix_ms(), &lost).await? {
                self.follow(cluster, seen, Errand::default()).await?;
            }
        }
        Ok(())
    }
}

/// Lets whoever was quicker finish.
async fn moving(is_ours: bool) -> Whereabouts {
    if !is_ours {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Whereabouts::Moving
}
