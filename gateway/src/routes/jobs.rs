//! Submitting a run or a judging as a job, and asking after it.

use std::time::Duration;

use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Serialize;
use simmer_egress::outbox::show_secret;
use simmer_judge::jobs::NewJob;
use utoipa::ToSchema;

use super::Created;
use crate::call::{Call, parse_large};
use crate::error::{ApiError, Result, require};
use crate::guard::Made;
use crate::job_work::{JobReply, JobRequest, NATIVE};
use crate::table::{Table, Who};

const MAX_WAIT_S: f64 = 300.0;

pub fn routes(table: &mut Table) {
    table
        .add("POST /jobs", Who::Key, "Queue a run or a judging", submit)
        .audited_soon()
        .takes::<JobRequest>()
        .gives::<JobReply>("202");
    table
        .add("GET /jobs/{id}", Who::Key, "Show a job, or wait for its end", get)
        .query(&["wait"])
        .gives::<JobReply>("200");
    table.add("DELETE /jobs/{id}", Who::Key, "Cancel a job", cancel).gives::<JobReply>("200");
    table
        .add(
            "GET /jobs/callback-secret",
            Who::Key,
            "Show the key that signs the team's callbacks",
            callback_secret,
        )
        .audited_soon()
        .gives::<CallbackSecret>("200");
}

async fn submit(mut call: Call) -> Result<Created<JobReply>> {
    let (body, _share) = call.submission(32 << 20, "32 MiB").await?;
    let JobRequest { run, judge, callback_url } = parse_large(body.clone()).await?;
    match (run, judge) {
        (Some(run), None) => drop(run.check_fresh(&call, false).await?),
        (None, Some(judge)) => drop(judge.check(&call).await?),
        _ => return Err(ApiError::bad_request("give either run or judge")),
    }
    let jobs = &call.app.runner.jobs;
    if let Some(url) = &callback_url {
        jobs.check_callback(url).await?;
    }
    let new = NewJob { kind: NATIVE, request: String::from_utf8_lossy(&body).into(), callback_url };
    let job = jobs.submit(&call.owner.team_id, vec![new]).await?.remove(0);
    Ok((StatusCode::ACCEPTED, Extension(Made(job.id.clone())), Json(JobReply::new(&job))))
}

async fn find(call: &Call, wait: Duration) -> Result<simmer_judge::jobs::JobRow> {
    let job = call.app.runner.jobs.get(&call.owner.team_id, call.subject(), wait).await?;
    if job.kind == NATIVE {
        Ok(job)
    } else {
        Err(simmer_common::Error::no_such("job", &job.id).into())
    }
}

async fn get(call: Call) -> Result<Json<JobReply>> {
    let wait = call.query("wait")?.unwrap_or(0.0);
    require((0.0..=MAX_WAIT_S).contains(&wait), "wait must be 0 to 300 seconds")?;
    Ok(Json(JobReply::new(&find(&call, Duration::from_secs_f64(wait)).await?)))
}

async fn cancel(call: Call) -> Result<Json<JobReply>> {
    let job = find(&call, Duration::ZERO).await?;
    Ok(Json(JobReply::new(&call.app.runner.jobs.cancel(&job.team_id, &job.id).await?)))
}

#[derive(Serialize, ToSchema)]
struct CallbackSecret {
    /// It is in the form that libraries for Standard Webhooks take.
    secret: String,
}

async fn callback_secret(call: Call) -> Result<Json<CallbackSecret>> {
    let secret = show_secret(&call.app.access.callback_secret(&call.owner.team_id));
    Ok(Json(CallbackSecret { secret }))
}
