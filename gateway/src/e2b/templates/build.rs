//! Starting a build. The SDKs first ask for its id, then upload its files, then send its steps.
//!
//! Only tags are kept between those calls. The id carries the sizes, and an upload's URL is signed.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_common::Error;
use simmer_protocol::unix_ms;
use simmer_snapshotter::{BuildRequest, DEFAULT_TAG, Settings, check_name, check_tags};
use uuid::Uuid;

use super::recipe::Plan;
use super::{Names, tags};
use crate::call::Call;
use crate::e2b::sandboxes::template_name;
use crate::e2b::{Empty, refuse};
use crate::error::{ApiError, Result, require};
use crate::preview;
use crate::table::{Table, Who};

const UPLOAD_WITHIN_MS: u64 = 3_600_000;
/// This bit of a build's id says that it has announced tags.
const HAS_TAGS: u128 = 1 << 47;

pub fn routes(table: &mut Table) {
    table.add("POST /e2b/v3/templates", Who::Key, "", announce);
    table.add("GET /e2b/templates/{id}/files/{hash}", Who::Key, "", offer_upload);
    table.add("PUT /e2b/uploads/{ticket}", Who::Anyone, "", upload);
    table.add("POST /e2b/v2/templates/{id}/builds/{build}", Who::Key, "", start);
}

/// Makes a UUID of version 8 whose last six bytes are that bit, the vCPUs and the memory.
fn build_id(vcpu: u32, memory_mib: u32, has_tags: bool) -> Uuid {
    let random = Uuid::new_v4().as_u128() >> 48 << 48;
    let sizes = u128::from(vcpu & 0x7fff) << 32
        | u128::from(memory_mib)
        | if has_tags { HAS_TAGS } else { 0 };
    uuid::Builder::from_u128(random | sizes).with_version(uuid::Version::Custom).into_uuid()
}

fn read_id(id: &str) -> Option<(Settings, bool)> {
    let bits = Uuid::try_parse(id)
        .ok()
        .filter(|it| it.get_version_num() == 8 && it.to_string() == id)?
        .as_u128();
    let (vcpu, memory_mib) = (Some((bits >> 32) as u32 & 0x7fff), Some(bits as u32));
    Some((Settings { vcpu, memory_mib, ..Settings::default() }, bits & HAS_TAGS != 0))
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

#[derive(Serialize)]
struct Announced {
    #[serde(flatten)]
    names: Names,
    tags: Vec<String>,
}

async fn announce(mut call: Call) -> Result<(StatusCode, Json<Announced>)> {
    let new: Announcement = call.json().await?;
    let (name, tag) =
        new.name.split_once(':').map_or((&*new.name, None), |(name, tag)| (name, Some(tag.into())));
    let (name, mut tags) = (template_name(name).to_owned(), Vec::from_iter(tag));
    tags.extend(new.tags.unwrap_or_default());
    check_tags(&tags)?;
    refuse(new.max_cpu_count.or(new.max_memory_mb).is_some(), "sandboxes that change size")?;
    refuse(new.min_free_disk_mb.is_some(), "a minimum of free disk")?;
    check_name(&name)?;
    let sizes = call.app.builder.settings().sized(Settings {
        vcpu: new.cpu_count,
        memory_mib: new.memory_mb,
        ..Settings::default()
    })?;
    let has_tags = tags.iter().any(|tag| tag != DEFAULT_TAG);
    let id = build_id(sizes.resources().vcpu, sizes.resources().memory_mib, has_tags).to_string();
    if has_tags {
        tags::announce(&call, &id, &tags).await?;
    }
    Ok((StatusCode::ACCEPTED, Json(Announced { names: Names::new(&name, &id, false), tags })))
}

#[derive(Serialize)]
struct Offer {
    present: bool,
    url: String,
}

async fn offer_upload(call: Call) -> Result<(StatusCode, Json<Offer>)> {
    require(call.params[1].len() <= 128, "the hash is longer than 128 bytes")?;
    let upload = hex::encode(format!("{} {}", call.owner.team_id, call.params[1]));
    let token = call
        .app
        .access
        .signer
        .sign_until(&format!("upload:{upload}"), Some(unix_ms() + UPLOAD_WITHIN_MS));
    let url =
        format!("{}/e2b/uploads/{upload}.{token}", preview::origin(&call.app, &call.head.headers));
    // An earlier upload is never taken as present, since it could be collected before the build starts.
    Ok((StatusCode::CREATED, Json(Offer { present: false, url })))
}

async fn upload(mut call: Call) -> Result<StatusCode> {
    let signed = || {
        let (upload, token) = call.subject().split_once('.')?;
        let is_good =
            call.app.access.signer.verifies_at(token, &format!("upload:{upload}"), unix_ms());
        let text = String::from_utf8(hex::decode(upload).ok().filter(|_| is_good)?).ok()?;
        text.split_once(' ').map(|(team_id, hash)| (team_id.to_owned(), hash.to_owned()))
    };
    let (team_id, hash) =
        signed().ok_or_else(|| ApiError::auth_failed("this upload URL is wrong or expired"))?;
    let archive = call.upload()?;
    call.app.builder.store_context(&team_id, Some(hash), archive).await?;
    Ok(StatusCode::OK)
}

async fn start(mut call: Call) -> Result<(StatusCode, Json<Empty>)> {
    let (plan, id) = (call.json::<Plan>().await?, call.params[1].clone());
    let (app, team_id, name) = (&call.app, &call.owner.team_id, template_name(call.subject()));
    let (sizes, has_tags) =
        read_id(&id).ok_or_else(|| Error::no_such("build that is yet to start,", &id))?;
    let sizes = app.builder.settings().sized(sizes)?;
    let tags = if has_tags { tags::announced(&call, &id).await? } else { Vec::new() };
    let request = BuildRequest { id: Some(id), tags, ..plan.request(&call, sizes)? };
    if !app.templates.get(team_id, name).is_ok_and(|template| template.team_id.is_some()) {
        app.builder.create(team_id, name, request).await?;
    } else if !app.builder.build(team_id, name, request).await?.1 {
        return Err(Error::Conflict("the same build of the template is running".into()).into());
    }
    Ok((StatusCode::ACCEPTED, Json(Empty {})))
}
