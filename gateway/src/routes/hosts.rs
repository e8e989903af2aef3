//! The hosts of a cluster, and draining one.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use simmer_cluster::{Cluster, Report};
use simmer_common::Error;
use utoipa::ToSchema;

use super::to_the_end;
use crate::call::Call;
use crate::error::Result;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table.add("GET /hosts", Who::Admin, "List hosts", list).gives_list::<Host>("200");
    table
        .add("POST /hosts/{name}/drain", Who::Admin, "Move all off a host", drain)
        .gives_nothing("202");
    table
        .add("DELETE /hosts/{name}/drain", Who::Admin, "End a drain", undrain)
        .gives_nothing("204");
    table
        .add("DELETE /hosts/{name}", Who::Admin, "Forget a host that is down", remove)
        .gives_nothing("204");
}

#[derive(Serialize, ToSchema)]
struct Host {
    id: String,
    name: String,
    /// Where other hosts reach it.
    address: String,
    /// `up`, `draining`, `drained`, `stopped` or `down`.
    status: &'static str,
    is_lead: bool,
    is_self: bool,
    version: String,
    backend: &'static str,
    /// The lasting ones that it owns.
    sandboxes: usize,
    warm: usize,
    /// These two are in bytes.
    memory_used: u64,
    memory_budget: u64,
    seen_ms_ago: u64,
}

impl Host {
    /// Describes a host as if it were the only one.
    fn new(call: &Call, id: &str, name: &str, report: &Report) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            address: report.address.clone(),
            status: "up",
            is_lead: true,
            is_self: true,
            version: report.version.clone(),
            backend: call.app.backend.name(),
            sandboxes: report.sandboxes,
            warm: report.warm.values().sum(),
            memory_used: report.memory_used,
            memory_budget: report.memory_budget,
            seen_ms_ago: 0,
        }
    }
}

async fn list(call: Call) -> Result<Json<Vec<Host>>> {
    let (app, name) = (&call.app, &call.app.host_name);
    let Some(cluster) = app.cluster.as_ref().map(|cluster| &cluster.membership) else {
        let mut report = Report { version: env!("CARGO_PKG_VERSION").into(), ..Report::default() };
        app.reporter.describe(&mut report);
        return Ok(Json(vec![Host::new(&call, name, name, &report)]));
    };
    let roster = cluster.roster();
    let hosts = roster.all().map(|peer| Host {
        status: peer.status(),
        is_lead: peer.id == roster.lead(),
        is_self: peer.id == cluster.id(),
        seen_ms_ago: peer.silence.as_millis() as u64,
        ..Host::new(&call, &peer.id, &peer.name, &peer.report)
    });
    let mut hosts: Vec<_> = hosts.collect();
    hosts.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Json(hosts))
}

/// Also gives the id of the host that the call names, by that or by its name.
fn named(call: &Call) -> Result<(Arc<Cluster>, String)> {
    let alone = || Error::Conflict("this host is in no cluster".into());
    let (cluster, name) = (call.app.cluster.as_ref().ok_or_else(alone)?, call.subject());
    let id = cluster
        .membership
        .roster()
        .all()
        .find(|it| it.name == name || it.id == name)
        .map(|it| it.id.clone());
    Ok((cluster.clone(), id.ok_or_else(|| Error::no_such("host", name))?))
}

async fn set_draining(call: Call, drain: bool) -> Result<()> {
    let (cluster, id) = named(&call)?;
    to_the_end(async move { cluster.drain.set(&id, drain).await }).await
}

async fn drain(call: Call) -> Result<StatusCode> {
    set_draining(call, true).await.map(|()| StatusCode::ACCEPTED)
}

async fn undrain(call: Call) -> Result<StatusCode> {
    set_draining(call, false).await.map(|()| StatusCode::NO_CONTENT)
}

async fn remove(call: Call) -> Result<StatusCode> {
    let (cluster, id) = named(&call)?;
    cluster.remove_host(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}
