//! Pools.

use axum::Json;
use serde::{Deserialize, Serialize};
use simmer_pool::PoolStatus;
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::Result;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table.add("GET /pools", Who::Admin, "List pools", pools).gives_list::<Pool>("200");
    table
        .add("PUT /pools/{template}", Who::Admin, "Set a pool's bounds", resize)
        .takes::<Bounds>()
        .gives::<Pool>("200");
}

#[derive(Serialize, ToSchema)]
pub struct Pool {
    template: String,
    ready: usize,
    starting: usize,
    target: usize,
    min: usize,
    max: usize,
    /// Why the last refill failed.
    error: Option<String>,
    /// Why each sandbox starts its own Python, and is not forked one that has done its imports.
    no_zygote: Option<String>,
}

impl From<PoolStatus> for Pool {
    fn from(status: PoolStatus) -> Self {
        let PoolStatus { template, ready, starting, target, min, max, error, zygote_obstacle } =
            status;
        let template = template.tagged_key();
        Self { template, ready, starting, target, min, max, error, no_zygote: zygote_obstacle }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"min": 1, "max": 4}))]
struct Bounds {
    /// The fewest sandboxes to keep ready. The default is what it has.
    min: Option<u32>,
    /// The most that demand may grow it to. The default is what it has.
    max: Option<u32>,
}

async fn pools(call: Call) -> Result<Json<Vec<Pool>>> {
    Ok(Json(call.app.pools.list().into_iter().map(Into::into).collect()))
}

async fn resize(mut call: Call) -> Result<Json<Pool>> {
    let template = call.app.builder.ready_for_admin(&call.owner.team_id, call.subject()).await?;
    let pool = call.app.pools.of(&template)?;
    let Bounds { min, max } = call.json().await?;
    call.app.pools.resize(pool.clone(), simmer_pool::Bounds { min, max }).await?;
    Ok(Json(pool.status().into()))
}
