//! Mounts, as requests and replies have them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use simmer_sandboxes::{NewMount, Record, Sandbox, Size};
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::Result;

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// The workspace's name.
    workspace: String,
    /// An absolute path, which is made if need be. The default is `/workspace`.
    path: Option<String>,
    /// With a version it is read-only, and any number of sandboxes may have it. Without, it is writable.
    pub version: Option<u32>,
}

impl From<&Mount> for NewMount {
    fn from(mount: &Mount) -> Self {
        let Mount { workspace, path, version } = mount.clone();
        Self { workspace, path, version }
    }
}

impl Mount {
    /// The field `workspace` is short for a writable mount at the default path.
    pub fn all(workspace: Option<&String>, mounts: Option<&Vec<Self>>) -> Vec<NewMount> {
        let short =
            workspace.cloned().map(|workspace| NewMount { workspace, path: None, version: None });
        mounts.into_iter().flatten().map(Into::into).chain(short).collect()
    }

    pub fn of(record: &Record) -> Vec<Self> {
        let mounts = record.wanted_mounts();
        let path = || Some(mounts.workspace_path().into());
        let writable = record.workspace.clone().map(|workspace| Self {
            workspace,
            path: path(),
            version: None,
        });
        let versions = mounts.versions.iter().cloned();
        let versions = versions.map(|it| Self {
            workspace: it.workspace,
            path: Some(it.path),
            version: Some(it.version),
        });
        writable.into_iter().chain(versions).collect()
    }
}

/// Gives an existing sandbox a size, and mounts if there are any. The mounts are checked before either is done,
/// as far as that needs no wake.
pub async fn reshape(
    call: &Call,
    sandbox: &Arc<Sandbox>,
    size: Size,
    mounts: Option<Vec<NewMount>>,
) -> Result<()> {
    let (app, team_id) = (&call.app, &call.owner.team_id);
    let Some(mounts) = mounts else {
        return Ok(app.resizer.resize(&call.owner, sandbox, size).await?);
    };
    let plan = app.mounter.plan(team_id, &mounts).await?;
    let writable = mounts.iter().find(|it| it.version.is_none());
    let writable = writable.filter(|_| sandbox.read(|record| record.workspace.is_none()));
    if let Some((cluster, mount)) = app.cluster.as_ref().zip(writable) {
        cluster.fetch_workspace(team_id, &mount.workspace).await?;
    }
    app.mounter.check(sandbox, &plan).await?;
    app.resizer.resize(&call.owner, sandbox, size).await?;
    Ok(app.mounter.set(sandbox, plan).await?)
}
