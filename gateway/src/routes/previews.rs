//! Publishing ports, and their tokens.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_common::Error;
use simmer_protocol::unix_ms;
use simmer_sandboxes::{Changes, Port, PortChange, Record};
use utoipa::ToSchema;

use super::LASTING;
use crate::call::{Call, timestamp};
use crate::error::{Result, require};
use crate::preview::{self, TOKEN_HEADER, TOKEN_PARAMETER};
use crate::table::{Table, Who};

/// Hosted sandboxes keep their agent there, and clients take it for ours.
const RESERVED: u16 = 49983;

pub fn routes(table: &mut Table) {
    for prefix in LASTING {
        let line = |method, rest| format!("{method} {prefix}/preview-ports{rest}");
        table
            .add(&line("GET", ""), Who::Key, "List published ports", list)
            .gives::<PortList>("200");
        table
            .add(&line("POST", ""), Who::Key, "Publish a port", publish)
            .takes::<Publish>()
            .gives::<PortReply>("200");
        table
            .add(&line("DELETE", "/{port}"), Who::Key, "Unpublish a port", unpublish)
            .gives_nothing("204");
        table
            .add(&line("POST", "/{port}/token"), Who::Key, "Make a token", token)
            .takes::<Lifetime>()
            .gives::<PortToken>("200");
        table
            .add(&line("POST", "/{port}/token/rotate"), Who::Key, "Revoke its tokens", rotate)
            .gives::<PortToken>("200");
    }
}

#[derive(Clone, Copy, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = PreviewAccess)]
pub enum Access {
    Public,
    Private,
}

impl Access {
    pub fn is_private(self) -> bool {
        matches!(self, Self::Private)
    }
}

impl From<bool> for Access {
    fn from(is_private: bool) -> Self {
        if is_private { Self::Private } else { Self::Public }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"port": 8080, "access": "private"}))]
struct Publish {
    /// From 1024 to 65535, except 49983. A sandbox may publish 64.
    port: u16,
    /// A private port needs a token. The default is the sandbox's `preview_access`.
    access: Option<Access>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"expires_in_seconds": 3600}))]
struct Lifetime {
    /// Up to 604,800. By default it lasts until the port's tokens are rotated.
    expires_in_seconds: Option<u64>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Port)]
struct PortReply {
    port: u16,
    access: Access,
    token_version: u32,
    url: String,
    tenant_url: Option<String>,
    /// The access at `tenant_url`, which is private unless `public` was asked for.
    tenant_access: Option<Access>,
}

impl PortReply {
    fn new(call: &Call, record: &Record, number: u16, port: Port) -> Self {
        let url = |label: String| preview::url(&call.app, &call.head.headers, number, &label);
        let tenant_url = preview::tenant_label(record).map(url);
        Self {
            port: number,
            access: port.is_private.into(),
            token_version: port.token_version,
            url: url(record.id.clone()),
            tenant_access: tenant_url.as_ref().map(|_| port.at_tenants_address().is_private.into()),
            tenant_url,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct PortList {
    preview_access: Access,
    ports: Vec<PortReply>,
}

#[derive(Serialize, ToSchema)]
struct PortToken {
    #[serde(flatten)]
    port: PortReply,
    token: String,
    header: &'static str,
    query_param: &'static str,
    preview_access: Access,
    expires_at: Option<String>,
}

fn published(call: &Call, number: &str) -> Result<(u16, Port)> {
    let sandbox = call.sandbox()?;
    let found = number.parse().ok().and_then(|number| Some((number, sandbox.port(number)?)));
    Ok(found.ok_or_else(|| Error::no_such("published port", number))?)
}

async fn change(call: &Call, number: u16, change: PortChange) -> Result<()> {
    let (sandbox, changes) =
        (call.sandbox()?, Changes { port: Some((number, change)), ..Changes::default() });
    Ok(sandbox.update(changes).await?)
}

async fn list(call: Call) -> Result<Json<PortList>> {
    let record = call.sandbox()?.record();
    let ports = record
        .ports
        .published
        .iter()
        .map(|(number, port)| PortReply::new(&call, &record, *number, *port));
    Ok(Json(PortList {
        preview_access: record.ports.private_by_default.into(),
        ports: ports.collect(),
    }))
}

pub async fn publish_port(call: &Call, number: u16, is_private: Option<bool>) -> Result<Port> {
    let is_new_viewer =
        |it: &Record| it.is_viewer(number) && !it.ports.published.contains_key(&number);
    let is_private = is_private.or(call.sandbox()?.read(is_new_viewer).then_some(true));
    change(call, number, PortChange::Publish { is_private }).await?;
    Ok(published(call, &number.to_string())?.1)
}

async fn publish(mut call: Call) -> Result<Json<PortReply>> {
    let Publish { port: number, access } = call.json().await?;
    require(number >= 1024 && number != RESERVED, "port must be 1024 to 65535, and not 49983")?;
    let port = publish_port(&call, number, access.map(Access::is_private)).await?;
    Ok(Json(PortReply::new(&call, &call.sandbox()?.record(), number, port)))
}

async fn unpublish(call: Call) -> Result<StatusCode> {
    let (number, port) = published(&call, &call.params[1])?;
    let is_open_anyway = |it: &Record| {
        it.ports.others.is_some_and(|others| !others.is_private) && !it.is_viewer(number)
    };
    if port.is_private && call.sandbox()?.read(is_open_anyway) {
        let why = "that would make the port public, as all others of this sandbox are: rotate its tokens instead";
        return Err(Error::Conflict(why.into()).into());
    }
    change(&call, number, PortChange::Unpublish).await.map(|()| StatusCode::NO_CONTENT)
}

fn issue(call: &Call, expires_ms: Option<u64>) -> Result<Json<PortToken>> {
    let (sandbox, (number, port)) = (call.sandbox()?, published(call, &call.params[1])?);
    let record = sandbox.record();
    Ok(Json(PortToken {
        port: PortReply::new(call, &record, number, port),
        token: call.app.access.preview_token(&sandbox, number, port, expires_ms),
        header: TOKEN_HEADER,
        query_param: TOKEN_PARAMETER,
        preview_access: record.ports.private_by_default.into(),
        expires_at: expires_ms.map(timestamp),
    }))
}

async fn token(mut call: Call) -> Result<Json<PortToken>> {
    let seconds = call.json::<Lifetime>().await?.expires_in_seconds;
    require(
        seconds.is_none_or(|seconds| (1..=604_800).contains(&seconds)),
        "expires_in_seconds must be 1 to 604800",
    )?;
    issue(&call, seconds.map(|seconds| unix_ms() + seconds * 1000))
}

async fn rotate(call: Call) -> Result<Json<PortToken>> {
    let (number, port) = published(&call, &call.params[1])?;
    // One that is open with all the others has no tokens of its own until it is published.
    if !call.sandbox()?.read(|it| it.ports.published.contains_key(&number)) {
        publish_port(&call, number, Some(port.is_private)).await?;
    }
    change(&call, number, PortChange::RevokeTokens).await?;
    issue(&call, None)
}
