//! What the queue needs of those who know what its jobs mean.

use async_trait::async_trait;
use simmer_store::JobRow;

pub struct Failure {
    /// This is kept as the job's result.
    pub error: String,
    /// Whether the cause is ours, so that another attempt may not meet it.
    pub may_pass: bool,
}

pub struct Callback {
    pub is_put: bool,
    pub body: String,
    pub secret: Vec<u8>,
}

#[async_trait]
pub trait Work: Send + Sync {
    /// Whether this host takes new jobs.
    fn is_open(&self) -> bool;

    /// Gives the result.
    async fn run(&self, job: &JobRow, request: &str) -> Result<String, Failure>;

    /// Gives the error for a job whose every attempt was cut short.
    fn abandoned(&self) -> String;

    /// Whether a job of this kind still needs its request once it has ended.
    fn keeps_request(&self, kind: &str) -> bool;

    fn callback(&self, job: &JobRow) -> Callback;
}
