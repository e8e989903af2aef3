//! What the engine does only in a cluster: owning, finding, taking and handing over.
//!
//! A host indexes only what it owns. For the rest it asks the store.

mod drain;
mod locate;
mod ownership;
mod rescue;
mod search;
mod spill;

use std::sync::Arc;
use std::time::Duration;

use simmer_cluster::{Answer, Ask, Cluster, State, Subject};
use simmer_store::{Change, Document};

pub use self::locate::{Errand, Visit, Whereabouts};
pub use self::ownership::Moving;
pub use self::search::{Found, tag};
pub use self::spill::Spill;
use crate::templates::{BuildRecord, TemplateRecord, VersionRecord};
use crate::{Engine, Error, Result, Snapshot};

/// Where a call must go instead. Nothing of it has been done.
#[derive(Debug, Clone)]
pub enum Destination {
    Owner(Subject),
    /// A host with a warm member, or else with room.
    Peer {
        id: String,
        warm_only: bool,
    },
    /// To the host that spilled it here.
    Back,
}

pub async fn keep_in_touch(engine: Arc<Engine>, cluster: Arc<Cluster>) {
    let reports = async {
        loop {
            engine.update_report(&cluster);
            if !cluster.holds_lease() {
                // They would hang in frozen sandboxes.
                engine.interrupt_calls();
            }
            tokio::time::sleep(cluster.period() / 2).await;
        }
    };
    let alarms = async {
        loop {
            let alarm = cluster.alarm().await;
            match engine.drop_what_was_lost().await {
                Ok(()) => cluster.answer(alarm),
                Err(error) => {
                    tracing::error!(%error, "cannot tell which sandboxes are ours, so all stay frozen");
                    tokio::time::sleep(cluster.period()).await;
                }
            }
        }
    };
    let chores = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            engine.keep_templates_current();
            let chores = async {
                engine.take_what_is_due(&cluster).await?;
                engine.end_abandoned_builds(&cluster).await
            };
            if cluster.holds_lease()
                && let Err(error) = chores.await
            {
                tracing::warn!(%error, "cannot look after what has no host");
            }
        }
    };
    let rescues = async {
        loop {
            let rescued = engine.snapshot_what_was_rescued().await;
            let rescued = rescued.inspect_err(
                |error| tracing::error!(%error, "cannot keep a lost sandbox's files yet"),
            );
            tokio::time::sleep(Duration::from_secs(if rescued.is_ok() { 1 } else { 10 })).await;
        }
    };
    let all = async {
        tokio::join!(reports, alarms, chores, rescues, drain::keep_draining(&engine, &cluster))
    };
    engine.closing.run_until_cancelled(all).await;
}

impl Engine {
    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.cluster.as_ref()
    }

    /// A single host is its own lead.
    pub fn is_lead(&self) -> bool {
        self.cluster().is_none_or(|cluster| cluster.roster().lead() == cluster.id())
    }

    /// What this host would say about itself, in a cluster or not.
    pub fn describe_host(&self, report: &mut simmer_cluster::Report) {
        let warm = self.pools().into_iter().filter(|pool| pool.ready > 0);
        report.warm = warm.map(|pool| (pool.template.image.name.clone(), pool.ready)).collect();
        (report.memory_used, report.memory_budget) = self.admission.memory();
        (report.has_room, report.sandboxes) = (self.admission.has_room(), self.sandboxes.len());
        report.fingerprint = self.backend.fingerprint().map(Into::into);
        (report.is_building, report.opens_variables) = (self.is_building(), true);
    }

    pub fn update_report(&self, cluster: &Cluster) {
        cluster.report(|report| self.describe_host(report));
    }

    pub(crate) async fn check_lease(&self) -> Result<()> {
        match self.cluster() {
            Some(cluster) if !cluster.holds_lease() && !cluster.regains_lease().await => {
                Err(Error::Unavailable(
                    "this host cannot renew its lease, so its lasting sandboxes are frozen".into(),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Reads again a shared record that some host has changed. Other kinds are the caller's.
    pub async fn refresh(self: &Arc<Self>, Change { kind, id, .. }: &Change) -> anyhow::Result<()> {
        match &**kind {
            Snapshot::TABLE => self.refresh_snapshot(id).await,
            TemplateRecord::TABLE => self.refresh_template(id).await,
            BuildRecord::TABLE => self.refresh_build(id).await,
            VersionRecord::TABLE => self.refresh_version(id).await,
            simmer_egress::secrets::Record::TABLE => self.egress.vault.refresh(id).await,
            "settings" if id == crate::stored::KEYRING => self.refresh_keyring().await,
            _ => Ok(()),
        }
    }

    /// For all but [`Ask::CatchUp`], which concerns the caller's records too.
    pub async fn answer(self: &Arc<Self>, cluster: &Cluster, ask: Ask) -> Answer {
        let done = match ask {
            Ask::Owns(subject) => return Ok(cluster.holds_lease() && self.holds(&subject)),
            Ask::Build(key) => self.build_first(&key).await,
            Ask::Drain(drain) => self.set_draining(cluster, drain).await,
            Ask::Look | Ask::CatchUp => {
                cluster.beat_now().await;
                Ok(())
            }
        };
        done.map(|()| true).map_err(|error| error.to_string())
    }

    pub fn is_draining(&self) -> bool {
        self.cluster().is_some_and(|it| matches!(it.state(), State::Draining | State::Drained))
    }
}
