//! Moving a sandbox's files onto another version of a template.
//!
//! Its disk holds only its changes, so they are simply laid over the new version. The record names the old one,
//! and a snapshot to fall back to, until the new one has proved ready. One write then makes it whole.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use serde_json::json;
use simmer_common::{Error, Result, Tasks};
use simmer_pool::{Activation, Amount, Owner};
use simmer_runtime::{Machine, blocking};
use simmer_snapshotter::{HOST, Template, check_path, hiding, shown_name};

use crate::launcher::Launcher;
use crate::lifecycle::{Event, Lifecycle};
use crate::quotas::QuotaKeeper;
use crate::record::{EventKind, Record, Snapshot, TemplateRef, Upgrade};
use crate::registry::Registry;
use crate::sandbox::Sandbox;
use crate::snapshots::Snapshots;
use crate::state::{Stage, Status};

const MAX_DROPPED: usize = 64;
/// A record, which is written often, has this many hiding files. If there are more, a note has them all.
const MAX_LISTED: usize = 1000;
const HIDING_NOTE: &str = "hiding";
/// The agent writes these in every sandbox.
const AGENTS_OWN: [&str; 4] =
    ["/etc/hostname", "/etc/hosts", "/etc/machine-id", "/etc/resolv.conf"];

pub struct Upgrader {
    pub(crate) registry: Arc<Registry>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) quotas: Arc<QuotaKeeper>,
    pub(crate) tasks: Tasks,
}

#[derive(Default)]
pub struct Upgraded {
    pub previous_version: String,
    /// These two are `None` if there was nothing to do.
    pub snapshot_id: Option<String>,
    pub activation: Option<Activation>,
    /// Its own files that hide changed ones of the template. These are the first of `hiding_count`.
    pub hiding: Vec<String>,
    pub hiding_count: usize,
    pub dropped_count: usize,
}

fn is_under(path: &str, folders: &[String]) -> bool {
    folders.iter().any(|folder| Path::new(path).starts_with(folder))
}

/// Gives the template as the sandbox would have it.
fn fitted(record: &Record, template: &Template) -> TemplateRef {
    let resources = record.size.over_disk(template.image.resources, record.resources().disk_mib);
    TemplateRef { resources, ..template.into() }
}

fn is_current(record: &Record, new: &TemplateRef) -> bool {
    let own = &record.template;
    (own.tagged_key(), &own.version, &own.context, record.resources())
        == (new.tagged_key(), &new.version, &new.context, new.resources)
}

/// After one failure, a team's sandboxes stop moving to a version as they wake. This setting names that version.
fn halt_setting(sandbox: &Sandbox, template: &Template) -> String {
    format!("halted_rollout {} {}", sandbox.team_id, template.tagged_key())
}

async fn is_halted(sandbox: &Sandbox, template: &Template) -> anyhow::Result<bool> {
    let halted = sandbox.records.store.setting(&halt_setting(sandbox, template)).await?;
    Ok(halted.as_ref() == Some(&template.version))
}

async fn all_hiding(sandbox: &Sandbox, record: &Record) -> Result<Vec<String>> {
    if record.hiding.len() == MAX_LISTED {
        let (version, all): (String, Vec<String>) =
            sandbox.records.store.note(&sandbox.id, HIDING_NOTE).await?;
        if version == record.template.version {
            return Ok(all);
        }
    }
    Ok(record.hiding.clone())
}

impl Upgrader {
    /// With no name, it is the sandbox's own template.
    pub async fn plan(
        &self,
        sandbox: &Sandbox,
        name: Option<&str>,
        drop: Vec<String>,
    ) -> Result<Upgrade> {
        if drop.len() > MAX_DROPPED {
            return Err(Error::Invalid(format!("drop may have {MAX_DROPPED} paths")));
        }
        drop.iter().try_for_each(|path| check_path("drop: the path", path))?;
        let own = sandbox.read(|record| record.template.tagged_key());
        let template = match name {
            Some(_) => self.launcher.builder.ready(&sandbox.team_id, name).await?.tagged_key(),
            None => own.clone(),
        };
        if (own == HOST) != (template == HOST) {
            let why = "a sandbox cannot move to or from host, which keeps /usr apart: copy its files instead";
            return Err(Error::Conflict(why.into()));
        }
        Ok(Upgrade { template, drop })
    }

    /// Leaves it for the next wake.
    pub async fn put_off(&self, sandbox: &Arc<Sandbox>, upgrade: Upgrade) -> Result<()> {
        let template = self.launcher.builder.newest(&upgrade.template).await?;
        if is_halted(sandbox, &template).await? {
            sandbox.records.store.set_setting(&halt_setting(sandbox, &template), "").await?;
        }
        let is_done =
            sandbox.read(|it| is_current(it, &fitted(it, &template))) && upgrade.drop.is_empty();
        let (sandbox, upgrade) = (sandbox.clone(), Some(upgrade).filter(|_| !is_done));
        self.tasks
            .finish(async move { sandbox.save(|it| it.upgrade_at_wake.clone_from(&upgrade)).await })
            .await
    }

    /// A sandbox that was paused is paused again.
    pub async fn upgrade(
        self: &Arc<Self>,
        owner: &Owner,
        sandbox: &Arc<Sandbox>,
        upgrade: Upgrade,
        arrived: Instant,
    ) -> Result<Upgraded> {
        let template = self.launcher.builder.newest(&upgrade.template).await?;
        self.snapshots.finish_going_back(sandbox).await?;
        let (this, owner, sandbox) = (self.clone(), owner.clone(), sandbox.clone());
        let work = async move {
            sandbox.records.ownership.check_lease().await?;
            let (_uploading, mut lifecycle) =
                (sandbox.uploading.lock().await, sandbox.lock().await?);
            let paused = sandbox.read(|record| record.paused);
            let done = this.run(&owner, &sandbox, &mut lifecycle, &template, &upgrade.drop).await;
            if let Some(paused) = paused.filter(|_| lifecycle.stage() == Stage::Active) {
                lifecycle.apply(Event::Pause(paused.reason)).await?;
                // Its owner has not used it, so the time to its deletion runs on.
                sandbox.state().record.paused = Some(paused);
                sandbox.store_as_it_is().await;
                return done;
            }
            let woke =
                |it: &Upgraded| it.snapshot_id.as_ref().map(|_| sandbox.report_wake(arrived));
            done.map(|it| Upgraded { activation: woke(&it), ..it })
        };
        self.tasks.finish(work).await
    }

    /// Does an upgrade that was put off, if the sandbox is paused. Its failure does not fail the call that wakes it.
    pub(crate) async fn before_wake(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let due = |sandbox: &Sandbox| {
            let state = sandbox.state();
            state.record.upgrade_at_wake.clone().filter(|_| state.stage != Stage::Active)
        };
        let Some(upgrade) = due(sandbox) else { return Ok(()) };
        let Ok(template) = self.launcher.builder.newest(&upgrade.template).await else {
            return Ok(());
        };
        let (this, sandbox) = (self.clone(), sandbox.clone());
        let work = async move {
            let (_uploading, mut lifecycle) =
                (sandbox.uploading.lock().await, sandbox.lock().await?);
            if due(&sandbox).is_none() || is_halted(&sandbox, &template).await.unwrap_or(true) {
                return Ok(());
            }
            // The call knows nothing of the upgrade, so no quota may refuse it for that.
            let owner = Owner { team_id: sandbox.team_id.clone(), quotas: Default::default() };
            if let Err(error) =
                this.run(&owner, &sandbox, &mut lifecycle, &template, &upgrade.drop).await
            {
                if matches!(error, Error::Conflict(_)) {
                    let halt = halt_setting(&sandbox, &template);
                    // If this is lost, the next failure halts it.
                    let _ = sandbox.records.store.set_setting(&halt, &template.version).await;
                }
                sandbox.warn(error.to_string());
            }
            sandbox.state().is_wake_unreported = lifecycle.stage() == Stage::Active;
            Ok(())
        };
        self.tasks.finish(work).await
    }

    async fn run(
        &self,
        owner: &Owner,
        sandbox: &Sandbox,
        lifecycle: &mut Lifecycle,
        template: &Template,
        dropped: &[String],
    ) -> Result<Upgraded> {
        let mut record = sandbox.record();
        record.hiding = all_hiding(sandbox, &record).await?;
        let (new, previous_version) = (fitted(&record, template), record.template.version.clone());
        let has_drops = record.hiding.iter().any(|path| is_under(path, dropped));
        if is_current(&record, &new) && !has_drops {
            if record.upgrade_at_wake.is_some() {
                sandbox.save(|record| record.upgrade_at_wake = None).await?;
            }
            let (hiding_count, mut hiding) = (record.hiding.len(), record.hiding);
            hiding.truncate(MAX_LISTED);
            return Ok(Upgraded { previous_version, hiding, hiding_count, ..Upgraded::default() });
        }
        lifecycle.apply(Event::NeedFiles).await?;
        let wanted = Amount::of_growth(&record.resources(), &new.resources)
            + self.snapshots.estimate(&sandbox.id);
        let _reserved = self.quotas.reserve(owner, wanted).await?;

        let (_closed, was_active) =
            (lifecycle.close_as(Status::Resuming), lifecycle.stage() == Stage::Active);
        lifecycle.apply(Event::EndProcesses).await?;
        let prepare = async {
            let held = self.snapshots.take_automatic(sandbox).await?;
            sandbox
                .save(|record| record.falls_back_to = Some(held.0.id.clone()))
                .await
                .map(|()| held)
        };
        let (snapshot, _reading) = match prepare.await {
            Ok(held) => held,
            Err(error) if was_active => return lifecycle.apply(Event::Wake).await.and(Err(error)),
            Err(error) => return Err(error),
        };
        sandbox.state().trial = Some(new.clone());
        let tried = self.try_out(sandbox, lifecycle, &record, &new, dropped).await;
        sandbox.state().trial = None;
        let upgraded = match tried {
            Ok(upgraded) => upgraded,
            Err(cause) => {
                return Err(self.go_back(sandbox, lifecycle, &snapshot, &new, cause).await);
            }
        };
        self.registry.recount(sandbox);
        self.snapshots.delete_automatic(sandbox, Some(&snapshot.id));
        Ok(Upgraded { previous_version, snapshot_id: Some(snapshot.id), ..upgraded })
    }

    async fn hiding(
        &self,
        machine: &dyn Machine,
        before: &Record,
        new: &TemplateRef,
    ) -> Result<Vec<String>> {
        let (old, new) =
            (self.launcher.image(&before.template).await?, self.launcher.image(new).await?);
        let (mut own, known) = (machine.review_files(Vec::new()).await?, before.hiding.clone());
        own.retain(|path| !AGENTS_OWN.contains(&&**path));
        Ok(blocking(move || Ok(hiding(own, &known, &old, &new))).await?)
    }

    async fn try_out(
        &self,
        sandbox: &Sandbox,
        lifecycle: &mut Lifecycle,
        before: &Record,
        new: &TemplateRef,
        dropped: &[String],
    ) -> Result<Upgraded> {
        let mut dropped_count = 0;
        if !dropped.is_empty() {
            let machine = self.launcher.start_for_files(sandbox, new).await?;
            let work = async {
                let mut paths = self.hiding(&*machine, before, new).await?;
                paths.retain(|path| is_under(path, dropped));
                dropped_count = paths.len();
                machine.review_files(paths).await?;
                Result::Ok(machine.flush().await?)
            };
            let done = work.await;
            machine.stop().await?;
            done?;
        }
        sandbox.state().record.warning = None;
        let began = Instant::now();
        lifecycle.apply(Event::Wake).await?;
        let machine = lifecycle.machine().ok_or(Error::Interrupted)?;
        if let Some(warning) = sandbox.state().record.warning.take() {
            return Err(match machine.was_host_full_since(began) {
                true => Error::DiskFull(format!("the host's disk is full, and {warning}")),
                false => Error::Conflict(warning),
            });
        }
        let mut hiding = self.hiding(&*machine, before, new).await?;
        let hiding_count = hiding.len();
        if hiding_count >= MAX_LISTED {
            sandbox
                .records
                .store
                .set_note(&sandbox.id, HIDING_NOTE, &(&new.version, &hiding))
                .await?;
        }
        hiding.truncate(MAX_LISTED);
        let data = json!({"template": shown_name(&new.key), "version": new.version, "previous_version": before.template.version});
        let event = before.event(EventKind::Upgraded, data);
        let commit = |record: &mut Record| {
            (record.template, record.hiding) = (new.clone(), hiding.clone());
            (record.falls_back_to, record.upgrade_at_wake) = (None, None);
            record.generation += 1;
            record.events.push(event.clone());
        };
        sandbox.save(commit).await?;
        Ok(Upgraded { hiding, hiding_count, dropped_count, ..Upgraded::default() })
    }

    /// Gives the error for the caller.
    async fn go_back(
        &self,
        sandbox: &Sandbox,
        lifecycle: &mut Lifecycle,
        snapshot: &Snapshot,
        new: &TemplateRef,
        cause: Error,
    ) -> Error {
        let data = json!({"template": shown_name(&new.key), "version": new.version, "error": cause.to_string()});
        sandbox.add_event(EventKind::UpgradeFailed, data);
        let is_versions_fault = matches!(cause, Error::Conflict(_));
        if is_versions_fault {
            sandbox.state().record.upgrade_at_wake = None;
        }
        let restore = async {
            self.snapshots.go_back(sandbox, lifecycle, snapshot).await?;
            self.snapshots.delete_automatic(sandbox, Some(&snapshot.id));
            lifecycle.apply(Event::Wake).await
        };
        match restore.await {
            Ok(_) if is_versions_fault => Error::Conflict(format!(
                "the upgrade failed, and the sandbox is as it was: {cause}"
            )),
            Ok(_) => cause,
            Err(error) => error,
        }
    }
}
