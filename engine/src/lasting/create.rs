//! Making lasting sandboxes, from a pool or from a snapshot.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use simmer_egress::secrets::Variables;
use simmer_protocol::{Env, Language, unix_ms};
use simmer_runtime::{Lifetime, blocking, saved};

use super::{Changes, Phase, Pin, Record, Sandbox};
use crate::admission::Claimant;
use crate::quotas::Amount;
use crate::stored::Stored;
use crate::warm::Wants;
use crate::{Activation, Engine, Error, Owner, Result, Source, Spill, new_id, unix_us};

#[derive(Debug, Clone)]
pub enum Origin {
    /// `None` is the default template.
    Template(Option<String>),
    Snapshot(String),
}

#[derive(Debug, Clone)]
pub struct NewSandbox {
    pub origin: Origin,
    pub settings: Changes,
    pub tenant: Option<String>,
    pub workspace: Option<String>,
    /// A key, and a digest of the request that used it.
    pub idempotency: Option<(String, String)>,
    /// What its first exec will run.
    pub language: Option<Language>,
}

impl NewSandbox {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            settings: Changes::default(),
            tenant: None,
            workspace: None,
            idempotency: None,
            language: None,
        }
    }

    fn record(&self, id: String, owner: &Owner, pin: Pin) -> Record {
        let mut record = Record {
            id,
            team_id: owner.team_id.clone(),
            created_us: unix_us(),
            pin,
            name: String::new(),
            tenant: self.tenant.clone(),
            metadata: Default::default(),
            env_vars: Variables::Plain(Env::new()),
            network: Default::default(),
            ports: Default::default(),
            timers: Default::default(),
            workspace: self.workspace.clone(),
            source_snapshot_id: None,
            idempotency: self.idempotency.clone(),
            token_version: 0,
            paused: None,
            warning: None,
            stored: None,
            is_away: false,
            recovered_from_ms: None,
            oom_kills: Default::default(),
            fence: 0,
        };
        self.settings.apply(&mut record);
        record
    }
}

pub struct Created {
    pub sandbox: Arc<Sandbox>,
    /// `None` if the tenant or the idempotency key had a sandbox already.
    pub activation: Option<Activation>,
}

impl Engine {
    pub async fn create(
        self: &Arc<Self>,
        owner: &Owner,
        new: NewSandbox,
        arrived: Instant,
    ) -> Result<Created> {
        let owner = owner.clone();
        self.finish(|engine| async move {
            let _name = match new.tenant.as_ref().or(new.idempotency.as_ref().map(|(key, _)| key)) {
                Some(name) => Some(engine.names.lock(&owner.team_id, name).await),
                None => None,
            };
            if let Some(sandbox) = engine.existing(&owner, &new).await? {
                return Ok(Created { sandbox, activation: None });
            }
            engine.check_lease().await?;
            match &new.origin {
                Origin::Template(template) => {
                    engine.create_fresh(&owner, &new, template.as_deref(), arrived).await
                }
                Origin::Snapshot(id) => {
                    engine.create_from_snapshot(&owner, &new, id, arrived).await
                }
            }
        })
        .await
    }

    async fn existing(&self, owner: &Owner, new: &NewSandbox) -> Result<Option<Arc<Sandbox>>> {
        let team = self.team(&owner.team_id);
        loop {
            let found = match (&new.tenant, &new.idempotency) {
                (Some(key), _) => team.index.lock().tenants.get(key).cloned(),
                (_, Some((key, _))) => team.index.lock().by_idempotency_key.get(key).cloned(),
                _ => None,
            };
            let Some(sandbox) = found else { return Ok(None) };
            if sandbox.check_exists().is_err() {
                // Its delete is in the queue, and frees the name.
                drop(sandbox.turn.lock().await);
                tokio::task::yield_now().await;
            } else if new.idempotency.is_some()
                && sandbox.view().record.idempotency != new.idempotency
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
        self: &Arc<Self>,
        owner: &Owner,
        new: &NewSandbox,
        template: Option<&str>,
        arrived: Instant,
    ) -> Result<Created> {
        let slot = self.team(&owner.team_id).take_slot(owner.quotas.sandboxes)?;
        let workspace = match &new.workspace {
            Some(name) => Some(self.hold_free_workspace(&owner.team_id, name).await?),
            None => None,
        };
        if let Some(workspace) = &workspace {
            self.fetch_image(workspace).await?;
        }
        // It must be where its workspace is.
        let spill = if workspace.is_some() { Spill::Never } else { owner.spill };
        let (language, secrets) = (new.language, new.settings.secrets.is_some());
        let wants =
            Wants { language, network: true, secrets, lifetime: Lifetime::Lasting, durable: true };
        let pool = self.pool(&owner.team_id, template).await?;
        let amount = Amount::of_sandbox(&pool.template().image.resources);
        let _reserved = self.reserve(owner, amount).await?;
        let (member, source) = self.claim(&Owner { spill, ..owner.clone() }, pool, wants).await?;
        let mut record =
            new.record(member.machine.id().into(), owner, Pin::from(&*member.template));
        record.stored = self.storage.as_ref().map(|_| Stored::from_template(unix_ms()));
        record.check(&self.egress)?;
        self.seal(&owner.team_id, &mut record.env_vars).await?;
        let _motion = self.moving.try_begin(&record.id);
        let machine = member.machine.clone();
        let make_lasting = async {
            if let Some(workspace) = &workspace {
                machine.attach_workspace(&workspace.image()).await?;
            }
            if workspace.is_some() || !member.extras.durable {
                machine.make_durable().await?;
            }
            self.guard(&record.id)?;
            self.store.insert(std::slice::from_ref(&record), owner.quotas.sandboxes).await
        };
        if let Err(error) = make_lasting.await {
            // The workspace must be unmounted before anyone else may have it.
            machine.stop().await?;
            self.dismiss(&record.id);
            return Err(self.explain_refusal(error, &record, owner.quotas.sandboxes).await);
        }
        let template = record.pin.template.clone();
        let ticket =
            member.keep().unwrap_or_else(|| self.admission.admit_anyway(&record.pin.resources));
        let phase = Phase::active(machine, ticket);
        let sandbox = self.enrol(record, phase, slot, workspace.as_deref(), true).await;
        let activation = Some(Activation::new(source).finish(&template, arrived));

        Ok(Created { sandbox, activation })
    }

    async fn create_from_snapshot(
        self: &Arc<Self>,
        owner: &Owner,
        new: &NewSandbox,
        id: &str,
        arrived: Instant,
    ) -> Result<Created> {
        if new.workspace.is_some() {
            return Err(Error::Invalid(
                "a sandbox made from a snapshot cannot take a workspace".into(),
            ));
        }
        if self.is_draining() {
            self.spill_if_room(owner)?;
        }
        let (snapshot, _reading) = self.read_snapshot(&owner.team_id, id).await?;
        let dir = self.verified_snapshot(&snapshot).await?;
        let mut record = new.record(String::new(), owner, snapshot.pin);
        let mut env = self.egress.vault.open_variables(&snapshot.env_vars)?;
        env.extend(new.settings.env_vars.clone().unwrap_or_default());
        record.env_vars = Variables::Plain(env);
        record.network = snapshot.network;
        new.settings.policy.iter().for_each(|policy| record.network.policy.clone_from(policy));
        for (name, binding) in new.settings.secrets.clone().unwrap_or_default() {
            Changes { secret: Some((name, Some(binding))), ..Changes::default() }
                .apply(&mut record);
        }
        record.check(&self.egress)?;
        record.source_snapshot_id = Some(snapshot.id);
        let mut created = self.clone_snapshot(owner, &dir, record, 1, arrived).await?;
        created.pop().ok_or_else(|| Error::Internal("no clone was made".into()))
    }

    pub async fn fork(
        self: &Arc<Self>,
        owner: &Owner,
        parent: &Arc<Sandbox>,
        count: usize,
        changes: Changes,
        arrived: Instant,
    ) -> Result<Vec<Created>> {
        let (owner, parent) = (owner.clone(), parent.clone());
        self.finish(|engine| async move {
            let draft = engine.capture(&parent).await?;
            let Record { pin, name, metadata, env_vars, network, mut timers, .. } =
                parent.view().record;
            timers.lease.iter_mut().for_each(super::Lease::renew);
            let blank = NewSandbox::new(Origin::Template(None)).record(String::new(), &owner, pin);
            let mut record = Record { name, metadata, env_vars, network, timers, ..blank };
            changes.apply(&mut record);
            engine.clone_snapshot(&owner, &draft, record, count, arrived).await
        })
        .await
    }

    /// Starts `count` sandboxes like `model` from the snapshot in `dir`: all of them, or none.
    async fn clone_snapshot(
        self: &Arc<Self>,
        owner: &Owner,
        dir: &Path,
        mut model: Record,
        count: usize,
        arrived: Instant,
    ) -> Result<Vec<Created>> {
        let team = self.team(&owner.team_id);
        let slots = (0..count)
            .map(|_| team.take_slot(owner.quotas.sandboxes))
            .collect::<Result<Vec<_>>>()?;
        let amount = (0..count).map(|_| Amount::of_sandbox(&model.pin.resources)).sum();
        let _reserved = self.reserve(owner, amount).await?;
        self.seal(&owner.team_id, &mut model.env_vars).await?;
        let mut records: Vec<_> =
            (0..count).map(|_| Record { id: new_id(), ..model.clone() }).collect();
        let _motions: Vec<_> = records.iter().map(|it| self.moving.try_begin(&it.id)).collect();
        let outcomes =
            join_all(records.iter_mut().map(|record| self.start_clone(dir, record))).await;
        let (mut started, mut failure) = (Vec::new(), None);
        for outcome in outcomes {
            outcome.map(|clone| started.push(clone)).unwrap_or_else(|error| failure = Some(error));
        }
        if failure.is_none()
            && let Err(error) = self.store.insert(&records, owner.quotas.sandboxes).await
        {
            failure = Some(self.explain_refusal(error, &model, owner.quotas.sandboxes).await);
        }
        if let Some(failure) = failure {
            for machine in started.iter().filter_map(|(phase, _)| phase.machine()) {
                machine.stop().await?;
            }
            for record in &records {
                self.backend.destroy(&record.id).await?;
                self.dismiss(&record.id);
            }
            return Err(failure);
        }
        let clones = records.into_iter().zip(started).zip(slots);
        let created = clones.map(|((record, (phase, preserved)), slot)| async move {
            let activation =
                Activation { memory_preserved: Some(preserved), ..Activation::new(Source::Cold) };
            let activation = Some(activation.finish(&record.pin.template, arrived));
            Created { sandbox: self.enrol(record, phase, slot, None, true).await, activation }
        });
        Ok(join_all(created).await)
    }

    async fn start_clone(
        self: &Arc<Self>,
        snapshot: &Path,
        record: &mut Record,
    ) -> Result<(Phase, bool)> {
        let _turn = self.admission.turn_to_start(&record.team_id).await?;
        let ticket = self.admit(&record.pin.resources, Claimant::Team(&record.team_id)).await?;
        let (from, to) = (snapshot.to_owned(), self.backend.dir(&record.id));
        blocking(move || saved::instantiate(&from, &to)).await?;
        let image = self.image(&record.pin).await?;
        self.guard(&record.id)?;
        let started = self.backend.restore(&record.id, &image).await.map_err(Error::starting)?;
        record.warning = started.warning;
        Ok((Phase::active(started.machine, ticket), started.memory_preserved))
    }
}
