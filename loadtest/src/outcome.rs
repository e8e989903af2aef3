//! What one request came to.

use std::time::{Duration, Instant};

pub type Outcome = Result<Answer, Failure>;

/// A request that was answered correctly.
#[derive(Debug, Default)]
pub struct Answer {
    /// The first one decides which source the request's latency is filed under.
    pub activations: Vec<Activation>,
    pub steps: Vec<Step>,
}

impl Answer {
    /// Awaits one call of a request that makes several, and notes its time.
    pub async fn step<T>(
        &mut self,
        name: &'static str,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let start = Instant::now();
        let value = call.await?;
        self.steps.push(Step { name, time: start.elapsed() });
        Ok(value)
    }
}

impl From<Activation> for Answer {
    fn from(activation: Activation) -> Self {
        Self { activations: vec![activation], steps: Vec::new() }
    }
}

#[derive(Debug)]
pub struct Step {
    pub name: &'static str,
    pub time: Duration,
}

/// The gateway's own account of how it got a sandbox ready.
#[derive(Debug, Clone, Default, serde::Deserialize)]
pub struct Activation {
    pub source: String,
    pub ms: f64,
    pub woken_from: Option<String>,
    pub memory_preserved: Option<bool>,
    pub prestarted: Option<bool>,
}

impl Activation {
    /// The source, with wakes told apart: `resume (memory)` and `resume (disk)`.
    pub fn label(&self) -> String {
        match &self.woken_from {
            Some(from) => format!("{} ({from})", self.source),
            None => self.source.clone(),
        }
    }
}

/// A request that was not answered correctly. Failures are counted by `kind`.
#[derive(Debug, Clone)]
pub struct Failure {
    pub kind: String,
    pub detail: String,
}

impl Failure {
    pub const WRONG_ANSWER: &str = "wrong answer";
    pub const TIMEOUT: &str = "timeout";
    pub const NOT_SENT: &str = "not sent";
    pub const CONNECTION: &str = "connection";

    const DETAIL_CHARS: usize = 300;

    pub fn new(kind: impl Into<String>, detail: impl AsRef<str>) -> Self {
        let detail = detail.as_ref().chars().take(Self::DETAIL_CHARS).collect();
        Self { kind: kind.into(), detail }
    }

    pub fn wrong_answer(detail: impl AsRef<str>) -> Self {
        Self::new(Self::WRONG_ANSWER, detail)
    }

    pub fn http(status: u16, detail: impl AsRef<str>) -> Self {
        Self::new(format!("HTTP {status}"), detail)
    }

    pub fn has_status(&self, status: u16) -> bool {
        self.kind.strip_prefix("HTTP ").and_then(|code| code.parse().ok()) == Some(status)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.kind, crate::table::printable(&self.detail))
    }
}

impl std::error::Error for Failure {}
