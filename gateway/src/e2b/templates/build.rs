//! Starting a build. The SDKs first ask for its id, then upload its files, then send its steps.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use axum::Json;
use axum::http::StatusCode;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use simmer_pool::{BuildRequest, Error};
use simmer_snapshotter::{Settings, check_name};

use super::recipe::Plan;
use crate::call::Call;
use crate::e2b::refuse;
use crate::e2b::sandboxes::template_name;
use crate::error::{ApiError, Result, require};
use crate::preview;
use crate::table::{Table, Who};

const TICKET_LIFE: Duration = Duration::from_secs(3600);
const TICKETS_PER_TEAM: usize = 1024;

pub fn routes(table: &mut Table) {
    table.add("POST /e2b/v3/templates", Who::Key, "", announce);
    table.add("GET /e2b/templates/{id}/files/{hash}", Who::Key, "", offer_upload);
    table.add("PUT /e2b/uploads/{ticket}", Who::Anyone, "", upload);
    table.add("POST /e2b/v2/templates/{id}/builds/{build}", Who::Key, "", start);
}

enum Promise {
    Build { name: String, sizes: Box<Settings> },
    Upload { hash: String },
}

/// What has been promised and not yet done. Each is good once, for an hour, and not past a restart.
#[derive(Default)]
pub struct Tickets(Mutex<HashMap<String, (Instant, String, Promise)>>);

impl Tickets {
    fn issue(&self, team_id: String, promise: Promise) -> Result<String> {
        let mut all = self.0.lock();
        all.retain(|_, (issued, ..)| issued.elapsed() < TICKET_LIFE);
        if all.values().filter(|(_, team, _)| *team == team_id).count() >= TICKETS_PER_TEAM {
            return Err(Error::Overloaded("too many builds and uploads were never started").into());
        }
        let id = uuid::Uuid::new_v4().to_string();
        all.insert(id.clone(), (Instant::now(), team_id, promise));
        Ok(id)
    }

    fn redeem(&self, id: &str) -> Option<(String, Promise)> {
        let (issued, team_id, promise) = self.0.lock().remove(id)?;
        (issued.elapsed() < TICKET_LIFE).then_some((team_id, promise))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Announcement {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
}

async fn announce(mut call: Call) -> Result<(StatusCode, Json<Value>)> {
    let new: Announcement = call.json().await?;
    let name = template_name(&new.name).to_owned();
    let is_tagged = name.contains(':') || new.tags.iter().flatten().any(|tag| tag != "default");
    refuse(is_tagged, "template tags")?;
    refuse(new.max_cpu_count.or(new.max_memory_mb).is_some(), "sandboxes that change size")?;
    refuse(new.min_free_disk_mb.is_some(), "a minimum of free disk")?;
    check_name(&name)?;
    let sizes = call.app.engine.sized(Settings {
        vcpu: new.cpu_count,
        memory_mib: new.memory_mb,
        ..Settings::default()
    })?;
    let promise = Promise::Build { name: name.clone(), sizes: sizes.into() };
    let id = call.app.tickets.issue(call.team_id(), promise)?;
    let reply = json!({
        "templateID": name, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": [],
    });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

async fn offer_upload(call: Call) -> Result<(StatusCode, Json<Value>)> {
    let hash = call.params[1].clone();
    require(hash.len() <= 128, "the hash is longer than 128 bytes")?;
    let ticket = call.app.tickets.issue(call.team_id(), Promise::Upload { hash })?;
    let url = format!("{}/e2b/uploads/{ticket}", preview::origin(&call.app, &call.head.headers));
    // Never taken as present: what is there could be collected before the build starts.
    Ok((StatusCode::CREATED, Json(json!({"present": false, "url": url}))))
}

async fn upload(mut call: Call) -> Result<StatusCode> {
    let Some((team_id, Promise::Upload { hash })) = call.app.tickets.redeem(call.subject()) else {
        let message = "this upload URL is unknown, used or expired";
        return Err(ApiError::auth_failed(message));
    };
    let archive = call.upload()?;
    call.app.engine.store_context(&team_id, Some(hash), archive).await?;
    Ok(StatusCode::OK)
}

async fn start(mut call: Call) -> Result<(StatusCode, Json<Value>)> {
    let (plan, id) = (call.json::<Plan>().await?, call.params[1].clone());
    let (engine, team_id) = (&call.app.engine, &call.owner.team_id);
    let (name, sizes) = match call.app.tickets.redeem(&id) {
        Some((team, Promise::Build { name, sizes })) if team == *team_id => (name, sizes),
        _ => return Err(Error::no_such("build that is yet to start,", &id).into()),
    };
    let request = BuildRequest { id: Some(id), ..plan.request(&call, *sizes)? };
    if !engine.template(team_id, &name).is_ok_and(|template| template.team_id.is_some()) {
        engine.create_template(team_id, &name, request).await?;
    } else if !engine.build_template(team_id, &name, request).await?.1 {
        return Err(Error::Conflict("the same build of the template is running".into()).into());
    }
    Ok((StatusCode::ACCEPTED, Json(json!({}))))
}
