//! What jobs mean: doing each as the call that it stands for, and describing it.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use simmer_judge::jobs::{Callback, Failure, JobRow, JobStatus, Work};
use simmer_pool::Owner;
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use crate::App;
use crate::call::{Call, parse_large, timestamp};
use crate::error::{ApiError, Code, ErrorDetail, Result};
use crate::exec::{self, ExecRequest, How};
use crate::judging::JudgeRequest;
use crate::runners::judge0;

/// The kind of the jobs that `POST /jobs` makes.
pub const NATIVE: &str = "native";

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"run": {"command": "echo hello"}}))]
pub struct JobRequest {
    /// The body of a call to `/run`.
    pub run: Option<ExecRequest>,
    /// The body of a call to `/judge`. Give this in place of `run`.
    pub judge: Option<JudgeRequest>,
    /// The job is posted here, signed, once it is done or has failed.
    pub callback_url: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Job)]
pub struct JobReply {
    id: String,
    /// `queued`, `running`, `done`, `failed` or `cancelled`.
    status: &'static str,
    /// What its call would have answered, once it is done.
    #[schema(value_type = Option<Object>)]
    result: Option<Box<RawValue>>,
    /// Why it has failed.
    error: Option<ErrorDetail>,
    /// How often it has been started.
    attempts: i64,
    created_at: String,
    finished_at: Option<String>,
}

impl JobReply {
    pub fn new(job: &JobRow) -> Self {
        let result_if = |status| job.result.as_deref().filter(|_| job.status == status);
        Self {
            id: job.id.clone(),
            status: job.status.name(),
            result: result_if(JobStatus::Done)
                .and_then(|text| RawValue::from_string(text.into()).ok()),
            error: result_if(JobStatus::Failed).and_then(|text| serde_json::from_str(text).ok()),
            attempts: job.attempts,
            created_at: timestamp(job.created_us as u64 / 1000),
            finished_at: job.finished_ms.map(|ms| timestamp(ms as u64)),
        }
    }
}

pub struct JobWork {
    pub app: Arc<App>,
    /// This is cancelled when the gateway begins to stop.
    pub stop: CancellationToken,
}

impl JobWork {
    async fn perform(&self, job: &JobRow, request: &str) -> Result<String> {
        let owner = Owner {
            team_id: job.team_id.clone(),
            quotas: self.app.access.team(&job.team_id)?.quotas(),
        };
        let (call, body) = (Call::of_job(self.app.clone(), owner), request.to_owned().into());
        let result = match &*job.kind {
            judge0::KIND => {
                serde_json::to_string(&judge0::perform(&call, parse_large(body).await?).await?)
            }
            _ => match parse_large(body).await? {
                JobRequest { run: Some(run), .. } => serde_json::to_string(
                    &exec::to_the_end(&call, run, How { is_job: true, ..How::default() }).await?,
                ),
                JobRequest { judge: Some(judge), .. } => {
                    serde_json::to_string(&judge.start(&call).await?.finish().await?)
                }
                _ => return Err(ApiError::internal("a job asks for nothing")),
            },
        };
        result.map_err(|error| ApiError::internal(error.to_string()))
    }
}

#[async_trait]
impl Work for JobWork {
    fn is_open(&self) -> bool {
        !self.stop.is_cancelled()
            && !self.app.cluster.as_ref().is_some_and(|it| it.membership.is_draining())
    }

    async fn run(&self, job: &JobRow, request: &str) -> std::result::Result<String, Failure> {
        self.perform(job, request).await.map_err(|error| {
            if error.code.is_fault() {
                tracing::error!(
                    job = job.id,
                    cause = error.cause.as_ref().unwrap_or(&error.message),
                    "a job failed"
                );
            }
            // The host that took the job may not have its team or its template yet.
            let is_early = error.code == Code::NotFound && self.app.cluster.is_some();
            Failure {
                error: json!(error.detail()).to_string(),
                may_pass: error.may_pass() || is_early,
            }
        })
    }

    fn abandoned(&self) -> String {
        json!(ApiError::new(Code::Internal, "no attempt at this job came to an end").detail())
            .to_string()
    }

    fn keeps_request(&self, kind: &str) -> bool {
        kind == judge0::KIND
    }

    fn callback(&self, job: &JobRow) -> Callback {
        let is_put = job.kind == judge0::KIND;
        let body = if is_put {
            judge0::callback(job).to_string()
        } else {
            serde_json::to_string(&JobReply::new(job)).unwrap_or_default()
        };
        Callback { is_put, body, secret: self.app.access.callback_secret(&job.team_id) }
    }
}
