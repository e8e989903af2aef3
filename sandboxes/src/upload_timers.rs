//! Deciding when a sandbox or a workspace is uploaded, and when it leaves the local disk.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::clock::instant_of;
use crate::ownership::Ownership;
use crate::record::Reason;
use crate::sandbox::Sandbox;
use crate::state::{Presence, Stage, State};
use crate::uploader::{UploadSettings, Uploader, upload_lanes};
use crate::workspace::Workspace;

/// Work that is due and cannot start is looked at again after this long.
const AGAIN: Duration = Duration::from_millis(250);

fn eviction(state: &State, settings: &UploadSettings, now: Instant) -> Option<Instant> {
    let paused = state.record.paused.filter(|it| it.reason != Reason::Moved)?;
    match state.stage {
        Stage::Active => None,
        Stage::Archived if state.record.is_bound() => None,
        Stage::Archived => Some(state.last_active + settings.release_after?),
        _ => Some(instant_of(
            paused.since_ms.saturating_add(settings.evict_after?.as_millis() as u64),
            now,
        )),
    }
}

fn next_for_sandbox(state: &State, settings: &UploadSettings, now: Instant) -> Option<Instant> {
    // Nothing stands in for a copy of a snapshot until it has been uploaded.
    let wait = state.record.stored.as_ref().map_or(Duration::ZERO, |_| settings.every);
    let upload = state.backlog.since.map(|since| since + wait);
    let first = upload.into_iter().chain(eviction(state, settings, now)).min()?;
    (state.presence == Presence::Here).then(|| state.backlog.not_too_soon(first, settings.every))
}

fn is_long_idle(sandbox: &Sandbox, settings: &UploadSettings) -> bool {
    let now = Instant::now();
    eviction(&sandbox.state(), settings, now).is_some_and(|at| at <= now)
}

pub async fn upload_sandboxes(uploader: Arc<Uploader>, ownership: Arc<dyn Ownership>) {
    let (lanes, schedule) = (Arc::new(Semaphore::new(upload_lanes())), &uploader.registry.schedule);
    while let Ok(lane) = lanes.clone().acquire_owned().await {
        let (id, now) = (schedule.uploads.next().await, Instant::now());
        let Some(sandbox) = uploader.registry.get(&id) else { continue };
        let Some(at) = next_for_sandbox(&sandbox.state(), &uploader.settings, now) else {
            continue;
        };
        let may_start = at <= now && ownership.holds_lease();
        let Some(Ok(uploading)) = may_start.then(|| sandbox.uploading.clone().try_lock_owned())
        else {
            schedule.uploads.set(&id, at.max(now + AGAIN));
            continue;
        };
        let this = uploader.clone();
        uploader.tasks.spawn(async move {
            let is_idle = || is_long_idle(&sandbox, &this.settings);
            let outcome = if is_idle() {
                this.evict(&sandbox, is_idle).await
            } else {
                this.upload(&sandbox).await
            };
            sandbox.state().backlog.note(&id, &outcome);
            drop((uploading, lane));
            this.registry.schedule.uploads.set(&id, Instant::now());
        });
    }
}

/// Also returns whether the work that is due then is an eviction.
fn next_for_workspace(
    workspace: &Workspace,
    settings: &UploadSettings,
    now: Instant,
) -> Option<(Instant, bool)> {
    let (is_free, lacks_uploads) = (workspace.attached_to().is_none(), workspace.lacks_uploads());
    let after = if workspace.dir.exists() { settings.evict_after } else { settings.release_after };
    let eviction =
        after.filter(|_| is_free).and_then(|after| workspace.last_used.lock().checked_add(after));
    let backlog = workspace.backlog.lock();
    let upload = backlog.since.filter(|_| is_free).map(|since| since + settings.every);
    let first = [eviction, upload, lacks_uploads.then_some(now)].into_iter().flatten().min()?;
    Some((backlog.not_too_soon(first, settings.every), eviction.is_some_and(|at| at <= now)))
}

pub async fn upload_workspaces(uploader: Arc<Uploader>) {
    let deadlines = &uploader.registry.schedule.workspaces;
    loop {
        let (key, now) = (deadlines.next().await, Instant::now());
        let Some(workspace) = uploader.registry.workspace(&key.0, &key.1) else { continue };
        let Some((at, evicts)) = next_for_workspace(&workspace, &uploader.settings, now) else {
            continue;
        };
        let Some(locked) = (at <= now).then(|| workspace.try_lock()).flatten() else {
            deadlines.set(&key, at.max(now + AGAIN));
            continue;
        };
        let this = uploader.clone();
        let work = async move {
            if evicts { this.evict_workspace(locked).await } else { locked.upload().await }
        };
        let outcome = uploader.tasks.finish(work).await;
        workspace.backlog.lock().note(&workspace.record().id, &outcome);
    }
}
