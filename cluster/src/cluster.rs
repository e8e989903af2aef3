//! Running a host's part in the cluster: its loops, and its answers to the other hosts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use simmer_common::{Error, Result, Subject, Tasks};
use simmer_egress::{Egress, secrets};
use simmer_sandboxes::{Record, Recovery, Snapshot, Snapshots, Uploader, orphans};
use simmer_snapshotter::{BuildRecord, Builder, Catalog, TemplateRecord};
use simmer_store::{Change, Document, Store};

use crate::drain::Drain;
use crate::fencing::Fencing;
use crate::keyring::{KEYRING, SharedKeyring};
use crate::locator::{Location, Locator, Lookup};
use crate::membership::Membership;
use crate::message::{Answer, Ask};
use crate::reporter::Reporter;
use crate::rescue::Rescue;
use crate::roster::State;
use crate::template_sync::TemplateSync;
use crate::transfers::Transfers;
use crate::versions::VersionRecord;

const ATTACHED: &str = "the workspace is attached to another sandbox";

pub struct ClusterParts {
    pub fencing: Arc<Fencing>,
    pub templates: Arc<TemplateSync>,
    /// This is `None` if the operator gives each host the key file.
    pub keyring: Option<SharedKeyring>,
    pub reporter: Arc<Reporter>,
    pub builder: Arc<Builder>,
    pub catalog: Arc<Catalog>,
    pub snapshots: Arc<Snapshots>,
    pub uploader: Arc<Uploader>,
    pub egress: Arc<Egress>,
    pub store: Store,
    pub tasks: Tasks,
}

pub struct Cluster {
    pub membership: Arc<Membership>,
    pub locator: Locator,
    pub drain: Arc<Drain>,
    pub templates: Arc<TemplateSync>,
    pub keyring: Option<SharedKeyring>,
    reporter: Arc<Reporter>,
    builder: Arc<Builder>,
    snapshots: Arc<Snapshots>,
    egress: Arc<Egress>,
    store: Store,
}

impl Cluster {
    pub fn new(parts: ClusterParts) -> Arc<Self> {
        let ClusterParts { fencing, templates, keyring, reporter, builder, catalog, .. } = parts;
        let ClusterParts { snapshots, uploader, egress, store, tasks, .. } = parts;
        let (membership, registry) = (fencing.membership.clone(), reporter.registry.clone());
        let transfers = Transfers {
            membership: membership.clone(),
            registry: registry.clone(),
            backend: fencing.backend.clone(),
            catalog,
            store: store.clone(),
        };
        let drain = Drain {
            membership: membership.clone(),
            registry: registry.clone(),
            uploader,
            reporter: reporter.clone(),
            tasks: tasks.clone(),
        };
        let locator =
            Locator { fencing, transfers: transfers.into(), registry, store: store.clone(), tasks };
        Arc::new(Self {
            membership,
            locator,
            drain: drain.into(),
            templates,
            keyring,
            reporter,
            builder,
            snapshots,
            egress,
            store,
        })
    }

    /// Gives the sandboxes that this host still owns.
    pub async fn rejoin(&self, recovery: &Recovery) -> anyhow::Result<Vec<Record>> {
        self.locator.transfers.rejoin(recovery).await
    }

    /// Call this once the sandboxes are adopted.
    pub async fn start(self: &Arc<Self>) -> anyhow::Result<()> {
        let (Locator { fencing, transfers, tasks, .. }, this) = (&self.locator, self.clone());
        let rescue = Rescue {
            fencing: fencing.clone(),
            snapshots: self.snapshots.clone(),
            store: self.store.clone(),
        };
        tasks.spawn_loop(rescue.run());
        tasks.spawn_loop(transfers.clone().answer_alarms());
        tasks.spawn_loop(self.drain.clone().run());
        tasks.spawn_loop(async move {
            let collect = || async {
                this.templates.collect(&this.snapshots).await?;
                this.store.prune_changes().await
            };
            let collecting = orphans::keep_collecting(&*this.locator.fencing, collect);
            tokio::join!(this.keep_reporting(), this.look_after_the_ownerless(), collecting);
        });
        self.templates.exchange().await.context("cannot share this host's templates")
    }

    async fn keep_reporting(&self) {
        loop {
            self.membership.report(|report| self.reporter.describe(report));
            if !self.membership.holds_lease() {
                // They would hang in frozen sandboxes.
                self.locator.registry.interrupt_calls();
            }
            tokio::time::sleep(self.membership.period() / 2).await;
        }
    }

    async fn look_after_the_ownerless(&self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.templates.retry_failures();
            let round = async {
                self.locator.take_what_is_due().await?;
                self.templates.end_abandoned_builds().await
            };
            if self.membership.holds_lease()
                && let Err(error) = round.await
            {
                tracing::warn!(%error, "cannot look after what has no host");
            }
        }
    }

    /// Tells the other hosts that this one takes calls, or that it no longer does.
    pub async fn announce(&self, is_serving: bool) {
        self.membership.report(|report| self.reporter.describe(report));
        self.membership.announce(if is_serving { State::Serving } else { State::Stopped }).await;
    }

    /// Reads again a shared record that some host has changed. Other kinds are the caller's.
    pub async fn refresh(&self, Change { kind, id, .. }: &Change) -> anyhow::Result<()> {
        match (&**kind, &self.keyring) {
            (Snapshot::TABLE, _) => self.snapshots.refresh(id).await,
            (TemplateRecord::TABLE, _) => self.reporter.templates.refresh_template(id).await,
            (BuildRecord::TABLE, _) => self.reporter.templates.refresh_build(id).await,
            (VersionRecord::TABLE, _) => self.templates.refresh(id).await,
            (secrets::Record::TABLE, _) => self.egress.vault.refresh(id).await,
            ("settings", Some(keyring)) if id == KEYRING => {
                keyring.refresh(&self.egress.vault).await
            }
            _ => Ok(()),
        }
    }

    /// The caller answers [`Ask::CatchUp`] itself, since that concerns its records too.
    pub async fn answer(&self, ask: Ask) -> Answer {
        let done = match ask {
            Ask::Owns(subject) => {
                return Ok(self.membership.holds_lease() && self.locator.holds(&subject));
            }
            Ask::Build(key) => self.builder.build_first(&key).await,
            Ask::Drain(drains) => self.drain.set(self.membership.id(), drains).await,
            Ask::Release(team_id, name) => self.release_workspace(&team_id, &name).await,
            Ask::Look | Ask::CatchUp => {
                self.membership.beat_now().await;
                Ok(())
            }
        };
        done.map(|()| true).map_err(|error| error.to_string())
    }

    async fn release_workspace(&self, team_id: &str, name: &str) -> Result<()> {
        let Some(workspace) = self.locator.registry.workspace(team_id, name) else { return Ok(()) };
        let uploader = self.drain.uploader.clone();
        let release = async move {
            match workspace.lock().await {
                Some(locked) if locked.attached_to().is_some() => {
                    Err(Error::Conflict(ATTACHED.into()))
                }
                Some(locked) => uploader.evict_workspace(locked).await,
                None => Ok(()),
            }
        };
        self.locator.tasks.finish(release).await
    }

    /// Makes a workspace this host's, so that one of its sandboxes can have it.
    pub async fn fetch_workspace(&self, team_id: &str, name: &str) -> Result<()> {
        let (subject, lookup) = (
            Subject::Workspace(team_id.into(), name.into()),
            Lookup { was_chosen: true, deleted_by: None },
        );
        for _ in 0..16 {
            let host = match self.locator.locate(&subject, lookup).await? {
                Location::Here(_) => return Ok(()),
                Location::Nowhere => return Err(Error::no_such("workspace", name)),
                Location::Moving => continue,
                Location::At(host) => host,
            };
            let roster = self.membership.roster();
            let Some(peer) = roster.get(&host) else { continue };
            match self.membership.link.ask(peer, &Ask::Release(team_id.into(), name.into())).await {
                Ok(Err(why)) if why == ATTACHED => return Err(Error::Conflict(why)),
                Ok(Ok(_)) => {}
                _ => break,
            }
        }
        Err(Error::Unavailable(format!("the workspace {name:?} cannot come to this host just now")))
    }

    /// Forgets a host that is gone for good, and leaves what it owned for the others to take.
    pub async fn remove_host(&self, id: &str) -> Result<()> {
        let membership = &self.membership;
        // It is listed as down a heartbeat before this host has itself watched a whole lease pass.
        if membership.roster().get(id).is_some_and(|peer| peer.is_down()) {
            let _ = tokio::time::timeout(membership.settings.lease, membership.loses(id)).await;
        }
        let beat = membership.roster().get(id).filter(|peer| peer.is_lost()).map(|peer| peer.beat);
        match beat {
            Some(beat) if self.store.remove_host(id, beat).await? => {
                membership.announce(membership.state()).await;
                Ok(())
            }
            _ => Err(Error::Conflict(
                "only a host that has been down for a whole lease can be removed".into(),
            )),
        }
    }
}
