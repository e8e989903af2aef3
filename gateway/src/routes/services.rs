//! Named processes that a sandbox keeps running.

use std::collections::BTreeMap;
use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use simmer_egress::secrets::Variables;
use simmer_protocol::supervision::{self, State};
use simmer_sandboxes::{Invocation, ServiceView};
use simmer_snapshotter::{check_env, check_path};
use utoipa::ToSchema;

use super::LASTING;
use crate::call::{Call, timestamp};
use crate::error::{Result, require};
use crate::exec::signal_name;
use crate::ops::check_source;
use crate::table::{Table, Who};

/// A record holds many of these, and is read with every listing.
const MAX_DEFINITION: usize = 16 << 10;

pub fn routes(table: &mut Table) {
    for prefix in LASTING {
        let one = format!("{prefix}/services/{{name}}");
        table
            .add(&format!("GET {prefix}/services"), Who::Key, "List services", list)
            .gives_list::<ServiceReply>("200");
        table
            .add(&format!("PUT {one}"), Who::Key, "Start or replace a service", put)
            .takes::<PutService>()
            .gives::<ServiceReply>("200");
        table
            .add(&format!("GET {one}"), Who::Key, "Get a service", get)
            .gives::<ServiceReply>("200");
        table
            .add(&format!("DELETE {one}"), Who::Key, "Stop and delete a service", delete)
            .gives_nothing("204");
        table
            .add(&format!("GET {one}/logs"), Who::Key, "Read a service's latest output", logs)
            .query(&["follow"])
            .gives_media("text/plain");
    }
}

#[derive(Clone, Copy, Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Restart {
    Always,
    #[default]
    #[serde(alias = "on-failure")]
    OnFailure,
    #[serde(alias = "no")]
    Never,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"command": "sleep 86400", "restart": "always"}))]
struct PutService {
    /// A script for `sh -c`, of up to 16 KiB. The service `start_cmd` has the template's by default.
    command: Option<String>,
    /// Variables beyond the sandbox's own, up to 16 KiB.
    env: Option<BTreeMap<String, String>>,
    /// The default is the template's.
    working_dir: Option<String>,
    /// The default is the template's.
    user: Option<String>,
    /// When it is started again after it ends. The default is `on_failure`.
    restart: Option<Restart>,
    /// Whether it holds off the idle pause while it runs. The default is false.
    keep_awake: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Service)]
struct ServiceReply {
    name: String,
    command: String,
    working_dir: Option<String>,
    user: Option<String>,
    restart: Restart,
    keep_awake: bool,
    /// `starting`, `running`, `restarting`, `exited`, `failed`, `stopped`, or `paused` with its sandbox.
    status: &'static str,
    pid: Option<u32>,
    started_at: Option<String>,
    /// It counts from when the service was put, or its sandbox last started from its files.
    restarts: u64,
    last_exit: Option<LastExit>,
}

#[derive(Serialize, ToSchema)]
struct LastExit {
    exit_code: i32,
    signal: Option<String>,
    out_of_memory: bool,
    at: String,
}

impl From<ServiceView> for ServiceReply {
    fn from(ServiceView { name, own, command, status, is_paused }: ServiceView) -> Self {
        let invocation = own.as_ref().map(|it| &it.invocation);
        Self {
            name,
            command,
            working_dir: invocation.and_then(|it| it.working_dir.clone()),
            user: invocation.and_then(|it| it.user.clone()),
            restart: match own.as_ref().map(|it| it.restart).unwrap_or_default() {
                supervision::Restart::Always => Restart::Always,
                supervision::Restart::OnFailure => Restart::OnFailure,
                supervision::Restart::Never => Restart::Never,
            },
            keep_awake: own.is_some_and(|it| it.keep_awake),
            status: match status.state {
                _ if is_paused => "paused",
                State::Starting => "starting",
                State::Running => "running",
                State::Restarting => "restarting",
                State::Exited => "exited",
                State::Failed => "failed",
                State::Stopped => "stopped",
            },
            pid: status.pid.filter(|_| !is_paused),
            started_at: status.started_ms.map(timestamp),
            restarts: status.restarts,
            last_exit: status.last_exit.map(|exit| LastExit {
                exit_code: exit.code,
                signal: exit.signal.map(signal_name),
                out_of_memory: exit.out_of_memory,
                at: timestamp(exit.at_ms),
            }),
        }
    }
}

pub fn invocation(
    command: String,
    env: Option<BTreeMap<String, String>>,
    working_dir: Option<String>,
    user: Option<String>,
) -> Result<Invocation> {
    let env = env.unwrap_or_default();
    check_source("command", &command, MAX_DEFINITION, "16 KiB")?;
    check_env("env", &env)?;
    let size: usize = env.iter().map(|(name, value)| name.len() + value.len()).sum();
    require(
        size <= MAX_DEFINITION,
        "env is larger than 16 KiB: put large values in the sandbox's env_vars",
    )?;
    working_dir.iter().try_for_each(|path| check_path("working_dir", path))?;
    user.iter().try_for_each(|user| check_source("user", user, 256, "256 bytes"))?;
    Ok(Invocation { command, env: Variables::Plain(env), working_dir, user })
}

async fn put(mut call: Call) -> Result<Json<ServiceReply>> {
    let sandbox = call.sandbox()?;
    let PutService { command, env, working_dir, user, restart, keep_awake } = call.json().await?;
    let (name, command) = (call.params[1].clone(), command.unwrap_or_default());
    let invocation = invocation(command, env, working_dir, user)?;
    let restart = match restart.unwrap_or_default() {
        Restart::Always => supervision::Restart::Always,
        Restart::OnFailure => supervision::Restart::OnFailure,
        Restart::Never => supervision::Restart::Never,
    };
    call.app.services.put(&sandbox, name, invocation, (restart, keep_awake == Some(true))).await?;
    get(call).await
}

async fn list(call: Call) -> Result<Json<Vec<ServiceReply>>> {
    Ok(Json(call.app.services.list(&*call.sandbox()?).await?.into_iter().map(Into::into).collect()))
}

async fn get(call: Call) -> Result<Json<ServiceReply>> {
    Ok(Json(call.app.services.get(&*call.sandbox()?, &call.params[1]).await?.into()))
}

async fn delete(call: Call) -> Result<StatusCode> {
    call.app.services.delete(&call.sandbox()?, call.params[1].clone()).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn logs(call: Call) -> Result<impl IntoResponse> {
    let (sandbox, name, services) = (call.sandbox()?, call.params[1].clone(), &call.app.services);
    let body = match call.query("follow")? {
        Some(true) => Body::from_stream(services.follow(sandbox, name)?.map(Ok::<_, Infallible>)),
        _ => services.log(&sandbox, &name).await?.into(),
    };
    let headers = [
        (header::CONTENT_TYPE, "text/plain; charset=utf-8"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, body))
}
