//! Commands that run in a sandbox at the times of a cron line.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_sandboxes::cron::{self, ScheduledRun};
use simmer_sandboxes::{Sandbox, Schedule};
use utoipa::ToSchema;

use super::LASTING;
use super::services::invocation;
use crate::call::{Call, timestamp};
use crate::error::{Result, require};
use crate::ops::{check_source, check_timeout};
use crate::table::{Table, Who};

const DEFAULT_TIMEOUT_S: f64 = 3600.0;

pub fn routes(table: &mut Table) {
    for prefix in LASTING {
        let one = format!("{prefix}/schedules/{{name}}");
        table
            .add(&format!("GET {prefix}/schedules"), Who::Key, "List schedules", list)
            .gives_list::<ScheduleReply>("200");
        table
            .add(&format!("PUT {one}"), Who::Key, "Set a schedule", put)
            .headers(&["If-None-Match"])
            .takes::<PutSchedule>()
            .gives::<ScheduleReply>("200");
        table
            .add(&format!("GET {one}"), Who::Key, "Get a schedule, with its last runs", get)
            .gives::<ScheduleReply>("200");
        table
            .add(&format!("DELETE {one}"), Who::Key, "Delete a schedule", delete)
            .gives_nothing("204");
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"cron": "0 3 * * *", "command": "date >>/tmp/nights"}))]
struct PutSchedule {
    /// Five fields as in a crontab, six if the first is the second, or a word such as `@daily`.
    cron: String,
    /// A name such as `Europe/Paris`. The default is `UTC`.
    timezone: Option<String>,
    /// A script for `sh -c`, of up to 16 KiB.
    command: String,
    /// Variables beyond the sandbox's own, up to 16 KiB.
    env: Option<BTreeMap<String, String>>,
    /// The default is the template's.
    working_dir: Option<String>,
    /// The default is the template's.
    user: Option<String>,
    /// The seconds that a run may take, up to 86,400. The default is 3,600.
    timeout_s: Option<f64>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Schedule)]
struct ScheduleReply {
    name: String,
    cron: String,
    timezone: String,
    command: String,
    working_dir: Option<String>,
    user: Option<String>,
    timeout_s: f64,
    next_at: Option<String>,
    /// The last ten, newest first.
    runs: Vec<RunReply>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ScheduledRun)]
struct RunReply {
    due_at: String,
    started_at: String,
    finished_at: String,
    /// This is null if the run was cut off, and `error` says why.
    exit_code: Option<i32>,
    timed_out: bool,
    /// The last 4 KiB.
    stdout: String,
    stderr: String,
    error: Option<String>,
}

async fn describe(sandbox: &Sandbox, name: &str) -> Result<ScheduleReply> {
    let Schedule { cron, timezone, invocation, timeout_s, next_ms } = cron::get(sandbox, name)?;
    let show = |ScheduledRun {
                    due_ms,
                    started_ms,
                    finished_ms,
                    exit_code,
                    timed_out,
                    stdout,
                    stderr,
                    error,
                }| {
        let [due_at, started_at, finished_at] = [due_ms, started_ms, finished_ms].map(timestamp);
        RunReply { due_at, started_at, finished_at, exit_code, timed_out, stdout, stderr, error }
    };
    Ok(ScheduleReply {
        runs: cron::runs(sandbox, name).await?.into_iter().map(show).collect(),
        name: name.into(),
        command: invocation.command,
        working_dir: invocation.working_dir,
        user: invocation.user,
        next_at: next_ms.map(timestamp),
        cron,
        timezone,
        timeout_s,
    })
}

async fn put(mut call: Call) -> Result<Json<ScheduleReply>> {
    let (sandbox, name) = (call.sandbox()?, call.params[1].clone());
    let only_new = call.is_only_for_new()?;
    let PutSchedule { cron, timezone, command, env, working_dir, user, timeout_s } =
        call.json().await?;
    let (timezone, timeout_s) =
        (timezone.unwrap_or_else(|| "UTC".into()), timeout_s.unwrap_or(DEFAULT_TIMEOUT_S));
    check_source("cron", &cron, 256, "256 bytes")?;
    check_source("timezone", &timezone, 256, "256 bytes")?;
    check_timeout(Some(timeout_s))?;
    require(!command.trim().is_empty(), "give a command")?;
    let invocation = invocation(command, env, working_dir, user)?;
    let schedule = Schedule { cron, timezone, invocation, timeout_s, next_ms: None };
    cron::put(&sandbox, name, schedule, only_new).await?;
    get(call).await
}

async fn list(call: Call) -> Result<Json<Vec<ScheduleReply>>> {
    let (sandbox, mut all) = (call.sandbox()?, Vec::new());
    for name in sandbox.record().schedules.keys() {
        all.push(describe(&sandbox, name).await?);
    }
    Ok(Json(all))
}

async fn get(call: Call) -> Result<Json<ScheduleReply>> {
    describe(&*call.sandbox()?, &call.params[1]).await.map(Json)
}

async fn delete(call: Call) -> Result<StatusCode> {
    cron::delete(&call.sandbox()?, call.params[1].clone()).await?;
    Ok(StatusCode::NO_CONTENT)
}
