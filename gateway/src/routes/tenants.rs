//! Tenants: sandboxes that are called by their owner's own keys.

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use simmer_common::Error;
use simmer_sandboxes::{Found, NewSandbox, Origin};
use utoipa::ToSchema;

use super::sandboxes::SandboxReply;
use super::settings::PutTenant;
use crate::call::{Call, check_key};
use crate::error::Result;
use crate::mounts::{Mount, reshape};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("GET /tenants", Who::Key, "List tenants", list)
        .query(&["limit", "after"])
        .gives::<TenantPage>("200");
    table
        .add("PUT /tenants/{key}", Who::Key, "Create or change a tenant", put)
        .headers(&["If-None-Match"])
        .takes::<PutTenant>()
        .gives::<Tenant>("200");
    table.add("GET /tenants/{key}", Who::Key, "Get a tenant", get).gives::<Tenant>("200");
    table
        .add("DELETE /tenants/{key}", Who::Key, "Delete a tenant", delete)
        .deletes_subject()
        .gives_nothing("204");
}

#[derive(Serialize, ToSchema)]
struct Tenant {
    key: String,
    sandbox_id: String,
    #[serde(flatten)]
    sandbox: SandboxReply,
    /// The fields of a `PUT` that apply only at creation, and that differ from what it has.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    not_applied: Vec<&'static str>,
}

impl From<SandboxReply> for Tenant {
    fn from(sandbox: SandboxReply) -> Self {
        Self {
            key: sandbox.tenant.clone().unwrap_or_default(),
            sandbox_id: sandbox.id.clone(),
            sandbox,
            not_applied: Vec::new(),
        }
    }
}

#[derive(Serialize, ToSchema)]
struct TenantPage {
    tenants: Vec<Tenant>,
    /// The `after` of the next page, if there is one.
    next: Option<String>,
}

async fn list(call: Call) -> Result<Json<TenantPage>> {
    let (limit, after) = (call.limit(100)?, call.query::<String>("after")?);
    let views =
        call.app.directory.tenants(&call.owner.team_id, after.as_deref(), limit + 1).await?;
    let views: Vec<_> = views.iter().map(Found::view).collect();
    let next = views.get(limit).and_then(|_| views[limit - 1].record.tenant.clone());
    let tenants =
        views.into_iter().take(limit).map(|view| SandboxReply::new(&call.app, view).into());
    Ok(Json(TenantPage { tenants: tenants.collect(), next }))
}

async fn put(mut call: Call) -> Result<Json<Tenant>> {
    check_key("a tenant's key", call.subject())?;
    let (only_new, request) = (call.is_only_for_new()?, call.json::<PutTenant>().await?);
    let (settings, tenant) = (request.changes(&call)?, Some(call.subject().to_owned()));
    let new = NewSandbox {
        settings,
        tenant,
        size: request.size()?,
        mounts: Mount::all(request.workspace.as_ref(), request.mounts.as_ref()),
        ..NewSandbox::new(Origin::Template(request.template.clone()))
    };
    let made = call.app.creator.create(&call.owner, new.clone(), call.arrived).await?;
    let mut not_applied = Vec::new();
    if made.activation.is_none() {
        if only_new {
            return Err(Error::Exists(format!("the tenant {:?} exists", call.subject())).into());
        }
        let own = made.sandbox.record().template.tagged_key();
        let is_other = |name: &String| !call.app.templates.means(&call.owner.team_id, name, &own);
        not_applied.extend(request.template.filter(is_other).map(|_| "template"));
        // The short form says nothing of the other mounts, nor of the path of a workspace that it has.
        let record = made.sandbox.record();
        let mounts = match (request.mounts, request.workspace) {
            (Some(_), _) => Some(new.mounts),
            (None, Some(name)) if record.workspace.as_ref() != Some(&name) => {
                let versions = Mount::of(&record).into_iter().filter(|it| it.version.is_some());
                Some(Mount::all(Some(&name), Some(&versions.collect())))
            }
            (None, _) => None,
        };
        reshape(&call, &made.sandbox, new.size, mounts).await?;
        made.sandbox.update(new.settings).await.map_err(|error| match error {
            Error::NotFound(_) => Error::Interrupted,
            other => other,
        })?;
    }
    let tenant = SandboxReply::opened(&call.app, &made.sandbox, made.activation).into();
    Ok(Json(Tenant { not_applied, ..tenant }))
}

async fn get(call: Call) -> Result<Json<Tenant>> {
    let sandbox = call.sandbox()?;
    Ok(Json(SandboxReply::new(&call.app, sandbox.view()).into()))
}

async fn delete(call: Call) -> Result<StatusCode> {
    let sandbox = call.sandbox()?;
    call.app.sandboxes.delete(&sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}
