//! Templates and their pools.

use std::collections::BTreeMap;

use axum::Json;
use serde::{Deserialize, Serialize};
use simmer_pool::PoolStatus;
use simmer_snapshotter::{Settings, Template};
use utoipa::ToSchema;

use super::{Created, created};
use crate::call::Call;
use crate::error::{Result, require};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table.add("GET /pools", Who::Admin, "List pools", pools).gives_list::<Pool>("200");
    table
        .add("PUT /pools/{template}", Who::Admin, "Set a pool's bounds", resize)
        .takes::<Bounds>()
        .gives::<Pool>("200");
    table
        .add("GET /templates", Who::Key, "List templates", templates)
        .gives_list::<TemplateReply>("200");
    table
        .add(
            "POST /templates/import",
            Who::Admin,
            "Import a root file system from the host",
            import,
        )
        .takes::<Import>()
        .gives::<TemplateReply>("201");
}

#[derive(Serialize, ToSchema)]
struct Pool {
    template: String,
    ready: usize,
    starting: usize,
    target: usize,
    min: usize,
    max: usize,
    /// Why the last refill failed.
    error: Option<String>,
}

impl From<PoolStatus> for Pool {
    fn from(PoolStatus { template, ready, starting, target, min, max, error }: PoolStatus) -> Self {
        Self { template: template.image.name.clone(), ready, starting, target, min, max, error }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Bounds {
    min: Option<u32>,
    max: Option<u32>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Template)]
struct TemplateReply {
    name: String,
    version: String,
    vcpu: u32,
    memory_mib: u32,
    disk_mib: u32,
    pids: u32,
}

impl From<&Template> for TemplateReply {
    fn from(Template { version, image }: &Template) -> Self {
        let simmer_runtime::Resources { vcpu, memory_mib, disk_mib, pids } = image.resources;
        Self {
            name: image.name.clone(),
            version: version.clone(),
            vcpu,
            memory_mib,
            disk_mib,
            pids,
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Import {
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

async fn pools(call: Call) -> Result<Json<Vec<Pool>>> {
    Ok(Json(call.app.engine.pools().into_iter().map(Into::into).collect()))
}

async fn resize(mut call: Call) -> Result<Json<Pool>> {
    let (pool, Bounds { min, max }) =
        (call.app.engine.pool(Some(call.subject()))?, call.json().await?);
    pool.set_bounds(min, max)?;
    Ok(Json(pool.status().into()))
}

async fn templates(call: Call) -> Result<Json<Vec<TemplateReply>>> {
    Ok(Json(call.app.engine.pools().iter().map(|pool| (&*pool.template).into()).collect()))
}

async fn import(mut call: Call) -> Result<Created<TemplateReply>> {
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
    let template = call.app.engine.import_template(name.clone(), path.into(), settings).await?;
    Ok(created(name, (&*template).into()))
}
