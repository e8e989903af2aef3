//! Making a template of a root file system on the gateway's host.

use std::collections::BTreeMap;

use serde::Deserialize;
use simmer_snapshotter::Settings;
use utoipa::ToSchema;

use super::TemplateReply;
use crate::call::Call;
use crate::error::{Result, require};
use crate::routes::{Created, created};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    name: String,
    /// A folder or a tar archive on the gateway's host.
    path: String,
    vcpu: Option<u32>,
    memory_mib: Option<u32>,
    disk_mib: Option<u32>,
    pids: Option<u32>,
    user: Option<String>,
    workdir: Option<String>,
    env: Option<BTreeMap<String, String>>,
    preload: Option<Vec<String>>,
}

pub async fn import(mut call: Call) -> Result<Created<TemplateReply>> {
    let Import { name, path, vcpu, memory_mib, disk_mib, pids, user, workdir, env, preload } =
        call.json().await?;
    require(path.starts_with('/'), "path must be absolute")?;
    let env = env.unwrap_or_default();
    let settings = Settings {
        vcpu,
        memory_mib,
        disk_mib,
        pids,
        user,
        workdir,
        env,
        preload,
        ..Settings::default()
    };
    let template = call.app.builder.import(name.clone(), path.into(), settings).await?;
    Ok(created(name, TemplateReply::new(template)))
}
