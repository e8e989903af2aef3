//! Making lasting sandboxes, from a pool or from a snapshot.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use serde_json::json;
use simmer_common::{Error, KeyedLocks, Result, Subject, Tasks, new_id};
use simmer_egress::secrets::Variables;
use simmer_pool::{Activation, Amount, Owner, Pools, Session, Source, Wants};
use simmer_runtime::{Lifetime, Volume};
use simmer_snapshotter::shown_name;
use simmer_store::{Key, Refusal};

use crate::clock::unix_ms;
use crate::launcher::Launcher;
use crate::lifecycle::Phase;
use crate::mounter::{Mounter, attach};
use crate::quotas::QuotaKeeper;
use crate::record::{Changes, EventKind, Record, Stored, TemplateRef};
use crate::records::Records;
use crate::registry::Registry;
use crate::request::{Created, NewSandbox, Origin};
use crate::sandbox::{Keep, Sandbox};
use crate::sandboxes::Sandboxes;
use crate::snapshots::Snapshots;

const MAX_FORKS: usize = 32;

pub struct Creator {
    /// A tenant's key, or an idempotency key, is locked while its sandbox is made.
    pub(crate) names: KeyedLocks,
    pub(crate) registry: Arc<Registry>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) mounter: Arc<Mounter>,
    pub(crate) pools: Arc<Pools>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) records: Arc<Records>,
    pub(crate) quotas: Arc<QuotaKeeper>,
    pub(crate) tasks: Tasks,
}

fn note_creation(record: &mut Record) {
    let TemplateRef { key, version, .. } = &record.template;
    let data =
        json!({"template": shown_name(key), "version": version, "metadata": record.metadata});
    record.add_event(EventKind::Created, data);
}

impl Creator {
    pub async fn create(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        arrived: Instant,
    ) -> Result<Created> {
        let (this, owner) = (self.clone(), owner.clone());
        let create = async move {
            let _name = match new.tenant.as_ref().or(new.idempotency.as_ref().map(|(key, _)| key)) {
                Some(name) => Some(this.names.lock(&format!("{} {name}", owner.team_id)).await),
                None => None,
            };
            if let Some(sandbox) = this.existing(&owner.team_id, &new).await? {
                return Ok(Created { sandbox, activation: None });
            }
            this.records.ownership.check_lease().await?;
            match &new.origin {
                Origin::Template(name) => {
                    this.create_fresh(&owner, &new, name.as_deref(), arrived).await
                }
                Origin::Snapshot(id) => this.create_from_snapshot(&owner, &new, id, arrived).await,
            }
        };
        self.tasks.finish(create).await
    }

    /// Creates or wakes the one sandbox of `new.tenant`, and lets a call in.
    pub async fn enter_tenant(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        arrived: Instant,
    ) -> Result<Session> {
        let key = new.tenant.as_deref().unwrap_or_default();
        // Each further round means that another caller deleted the tenant in between.
        for _ in 0..16 {
            let Created { sandbox, activation } = match self.registry.tenant(&owner.team_id, key) {
                Ok(sandbox) => Created { sandbox, activation: None },
                Err(_) => self.create(owner, new.clone(), arrived).await?,
            };
            let entered = match activation {
                None => self.sandboxes.enter(&sandbox, arrived).await,
                Some(activation) => self
                    .sandboxes
                    .enter_unmeasured(&sandbox, arrived)
                    .await
                    .map(|it| Session { activation, ..it }),
            };
            if !matches!(entered, Err(Error::NotFound(_))) {
                return entered;
            }
        }
        Err(Error::Interrupted)
    }

    async fn existing(&self, team_id: &str, new: &NewSandbox) -> Result<Option<Arc<Sandbox>>> {
        loop {
            let found = match (&new.tenant, &new.idempotency) {
                (Some(key), _) => self.registry.holder_of_key(team_id, key),
                (_, Some((key, _))) => self.registry.made_with(team_id, key),
                _ => None,
            };
            let Some(sandbox) = found else { return Ok(None) };
            if sandbox.check_exists().is_err() {
                // Its delete is in the queue, and frees the name.
                drop(sandbox.lifecycle.lock().await);
                tokio::task::yield_now().await;
            } else if new.idempotency.is_some()
                && sandbox.read(|it| it.idempotency != new.idempotency)
            {
                return Err(Error::Conflict(
                    "this Idempotency-Key was used with another body".into(),
                ));
            } else {
                return Ok(Some(sandbox));
            }
        }
    }

    async fn create_fresh(
        &self,
        owner: &Owner,
        new: &NewSandbox,
        template: Option<&str>,
        arrived: Instant,
    ) -> Result<Created> {
        let (slot, Records { store, egress, ownership, .. }) =
            (self.quotas.take_slot(owner)?, &*self.records);
        self.launcher.check_size(new.size)?;
        let plan = self.mounter.plan(&owner.team_id, &new.mounts).await?;
        let workspace = match &plan.workspace {
            Some(name) => Some(self.registry.lock_free_workspace(&owner.team_id, name).await?),
            None => None,
        };
        if let Some(workspace) = &workspace {
            workspace.fetch_image().await?;
        }
        let (language, secrets) = (new.language, new.settings.secrets.is_some());
        let wants =
            Wants { language, network: true, secrets, lifetime: Lifetime::Lasting, durable: true };
        let template = self.launcher.builder.ready(&owner.team_id, template).await?;
        let size = new.size.over(template.image.resources);
        let _reserved = self.quotas.reserve(owner, Amount::of_sandbox(&size)).await?;
        let (member, source, warning) =
            self.pools.claim_sized(&owner.team_id, &template, size, wants).await?;
        let machine = member.machine.clone();
        let mut record =
            new.record(machine.id().into(), owner, TemplateRef::from(&*member.template));
        if size != template.image.resources {
            record.template.resources = size;
        }
        (record.workspace, record.mounts, record.warning) =
            (plan.workspace.clone(), plan.mounts.clone(), warning);
        note_creation(&mut record);
        record.stored =
            self.launcher.objects.storage.as_ref().map(|_| Stored::from_template(unix_ms()));
        record.check(egress)?;
        self.records.seal(&owner.team_id, &mut record.env_vars).await?;
        let _transit = self.registry.transit.try_begin(&record.id);
        let make_lasting = async {
            if let Some(workspace) = &workspace {
                let path = plan.mounts.workspace_path().into();
                attach(&*machine, &Volume { image: workspace.image(), path, slot: None }).await?;
            }
            plan.attach_versions(&*machine).await?;
            if workspace.is_some() || !member.extras.durable {
                machine.make_durable().await?;
            }
            ownership.register(&record.id)?;
            match store.insert(std::slice::from_ref(&record), owner.quotas.sandboxes).await {
                Ok(()) => Ok(()),
                Err(error) => Err(self.explain_refusal(error, &record, owner).await),
            }
        };
        if let Err(error) = make_lasting.await {
            // The workspace must be unmounted before anyone else may have it.
            machine.stop().await?;
            ownership.unregister(&record.id);
            return Err(error);
        }
        let _ticket = member.keep().unwrap_or_else(|| {
            self.launcher.admission.admit_anyway(&record.template.resources, &record.team_id)
        });
        let attached = workspace.as_ref().map(|locked| locked.workspace.clone());
        let sandbox =
            self.registry.add_new(record, Phase::Active { machine, _ticket }, slot, attached).await;
        Ok(Created {
            sandbox,
            activation: Some(Activation::new(source).finish(&template.tagged_key(), arrived)),
        })
    }

    async fn create_from_snapshot(
        &self,
        owner: &Owner,
        new: &NewSandbox,
        id: &str,
        arrived: Instant,
    ) -> Result<Created> {
        if new.mounts.iter().any(|mount| mount.version.is_none()) {
            return Err(Error::Invalid(
                "a sandbox made from a snapshot cannot take a workspace".into(),
            ));
        }
        self.launcher.check_size(new.size)?;
        let plan = self.mounter.plan(&owner.team_id, &new.mounts).await?;
        let (snapshot, _reading) = self.snapshots.read(&owner.team_id, id).await?;
        let dir = self.snapshots.verified_folder(&snapshot).await?;
        let mut record = new.record(String::new(), owner, snapshot.template);
        let mut env = self.records.egress.vault.open_variables(&snapshot.env_vars)?;
        env.extend(new.settings.env_vars.clone().unwrap_or_default());
        (record.env_vars, record.network) = (Variables::Plain(env), snapshot.network);
        if let Some(policy) = &new.settings.policy {
            record.network.policy.clone_from(policy);
        }
        record.network.headers = new.settings.headers.clone().unwrap_or(record.network.headers);
        for (name, binding) in new.settings.secrets.clone().unwrap_or_default() {
            Changes { secret: Some((name, Some(binding))), ..Changes::default() }
                .apply(&mut record);
        }
        record.check(&self.records.egress)?;
        (record.mounts, record.services) = (snapshot.mounts, snapshot.services);
        record.source_snapshot_id = Some(snapshot.id);
        let created = self.start_clones(owner, &dir, record, 1, arrived).await?.pop();
        let created = created.ok_or_else(|| Error::Internal("no clone was made".into()))?;
        // It exists by now, so what it could not be given is only a warning.
        let fit = async {
            created.sandbox.lock().await?.resize(None).await?;
            if plan.is_empty() { Ok(()) } else { self.mounter.set(&created.sandbox, plan).await }
        };
        if let Err(error) = fit.await {
            created.sandbox.warn(error.to_string());
        }
        Ok(created)
    }

    pub async fn fork(
        self: &Arc<Self>,
        owner: &Owner,
        parent: &Arc<Sandbox>,
        count: usize,
        changes: Changes,
        arrived: Instant,
    ) -> Result<Vec<Created>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!("count must be 1 to {MAX_FORKS}")));
        }
        let (this, owner, parent) = (self.clone(), owner.clone(), parent.clone());
        let fork = async move {
            let draft = this.snapshots.capture(&parent, Keep::All).await?;
            let original = parent.record();
            let Record { template, name, metadata, env_vars, network, mut timers, .. } = original;
            let Record { size, mounts, next_mounts, services, hiding, .. } = original;
            if let Some(expiry) = &mut timers.expiry {
                expiry.renew();
            }
            let blank =
                NewSandbox::new(Origin::Template(None)).record(String::new(), &owner, template);
            let mut record = Record {
                name,
                metadata,
                env_vars,
                network,
                timers,
                size,
                mounts,
                next_mounts,
                services,
                hiding,
                ..blank
            };
            changes.apply(&mut record);
            this.start_clones(&owner, &draft, record, count, arrived).await
        };
        self.tasks.finish(fork).await
    }

    /// Starts `count` sandboxes like `model` from the snapshot in `dir`: all of them, or none.
    async fn start_clones(
        &self,
        owner: &Owner,
        dir: &Path,
        mut model: Record,
        count: usize,
        arrived: Instant,
    ) -> Result<Vec<Created>> {
        let slots = (0..count).map(|_| self.quotas.take_slot(owner)).collect::<Result<Vec<_>>>()?;
        let amount = (0..count).map(|_| Amount::of_sandbox(&model.resources())).sum();
        let _reserved = self.quotas.reserve(owner, amount).await?;
        self.records.seal(&owner.team_id, &mut model.env_vars).await?;
        let mut records: Vec<_> =
            (0..count).map(|_| Record { id: new_id(), ..model.clone() }).collect();
        records.iter_mut().for_each(note_creation);
        let _transits: Vec<_> =
            records.iter().map(|it| self.registry.transit.try_begin(&it.id)).collect();
        let outcomes =
            join_all(records.iter().map(|record| self.launcher.start_clone(dir, record))).await;
        let (mut clones, mut failure) = (Vec::new(), None);
        for (record, outcome) in records.iter_mut().zip(outcomes) {
            match outcome {
                Ok((started, ticket)) => {
                    record.warning.clone_from(&started.warning);
                    clones.push((started, ticket));
                }
                Err(error) => failure = Some(error),
            }
        }
        if failure.is_none()
            && let Err(error) = self.records.store.insert(&records, owner.quotas.sandboxes).await
        {
            failure = Some(self.explain_refusal(error, &model, owner).await);
        }
        if let Some(failure) = failure {
            for (started, _) in &clones {
                started.machine.stop().await?;
            }
            for record in &records {
                self.launcher.backend.destroy(&record.id).await?;
                self.records.ownership.unregister(&record.id);
            }
            return Err(failure);
        }
        let created = records.into_iter().zip(clones).zip(slots).map(
            |((record, (started, _ticket)), slot)| async move {
                let activation = Activation {
                    memory_preserved: Some(started.memory_preserved),
                    ..Activation::new(Source::Cold)
                };
                let activation = Some(activation.finish(&record.template.key, arrived));
                let phase = Phase::Active { machine: started.machine, _ticket };
                Created {
                    sandbox: self.registry.add_new(record, phase, slot, None).await,
                    activation,
                }
            },
        );
        Ok(join_all(created).await)
    }

    /// Says what a refused insert of `record` means to its caller.
    async fn explain_refusal(&self, error: anyhow::Error, record: &Record, owner: &Owner) -> Error {
        let winner = match (error.downcast_ref(), &record.tenant, &record.idempotency) {
            (Some(Refusal::Quota), ..) => {
                return Error::Quota(owner.quotas.sandboxes.unwrap_or(0)).refused("quota");
            }
            (Some(Refusal::Taken), Some(key), _) => {
                Some(Subject::Tenant(record.team_id.clone(), key.clone()))
            }
            (Some(Refusal::Taken), _, Some((key, _))) => {
                let earlier =
                    self.records.store.locate::<Record>(Key::Once(&record.team_id, key)).await;
                earlier.ok().flatten().map(|earlier| Subject::Sandbox(earlier.document.id))
            }
            _ => None,
        };
        match winner {
            Some(subject) => self.records.ownership.not_here(subject, error.into()),
            None => error.into(),
        }
    }
}
