//! Why an operation was refused or failed. The gateway turns these into HTTP statuses.

use serde::{Deserialize, Serialize};
use simmer_egress::secrets;
use simmer_protocol::FailureKind;
use simmer_runtime::CannotSave;
use simmer_runtime::agent::AgentError;
use simmer_runtime::disk::{self, LostWrite};
use simmer_runtime::rootless::NeedsRoot;
use simmer_runtime::saved::Damaged;
use simmer_store::Refusal;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    /// The call was to make something only if it did not exist.
    #[error("{0}")]
    Exists(String),
    #[error("the sandbox was paused, snapshotted, rolled back or deleted during this call")]
    Interrupted,
    #[error("{0}")]
    Exhausted(String),
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Overloaded(&'static str),
    #[error("the team is at its quota of {0} sandboxes")]
    Quota(u32),
    #[error("the team would have {needed} MiB of {what}, and its quota is {quota} MiB")]
    OverQuota { what: &'static str, needed: u64, quota: u64 },
    #[error("a team may have {0} templates")]
    TooManyTemplates(usize),
    #[error("a team may have {0} unfinished builds")]
    TooManyBuilds(usize),
    #[error("{0} needs an admin key")]
    NeedsAdmin(&'static str),
    #[error("{0}")]
    Building(String),
    #[error("{0}")]
    DiskFull(String),
    #[error("{0}")]
    SandboxFailed(String),
    #[error("{0}")]
    Unavailable(String),
    /// The call lost a race with a change of owner, and nothing of it was done.
    #[error("what this call needs is on another host just now; try again")]
    Moved(Subject),
    #[error("the gateway is shutting down")]
    ShuttingDown,
    #[error("{0}")]
    Internal(String),
}

/// Something that one host at a time owns.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Sandbox(String),
    /// These two have a team's id, and a name in that team.
    Tenant(String, String),
    Workspace(String, String),
}

/// A failure that the caller's input caused.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Found with `error.is::<Unreachable>()`.
#[derive(Debug, thiserror::Error)]
#[error("the object storage failed: {0}")]
pub struct Unreachable(pub String);

impl Error {
    pub fn no_such(kind: &str, name: &str) -> Self {
        Self::NotFound(format!("there is no {kind} {:?}", &name[..name.floor_char_boundary(256)]))
    }

    /// Whether the object was deleted, or went to another host, before the work on it began.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::NotFound(_) | Self::Moved(_))
    }

    /// Describes a failure of the backend to start a sandbox.
    pub fn starting(error: anyhow::Error) -> Self {
        match Self::from(error) {
            Self::Internal(cause) => {
                Self::SandboxFailed(format!("cannot start the sandbox: {cause}"))
            }
            other => other,
        }
    }

    /// The cause names the operator's servers, so it goes only to the log.
    fn outage(what: &str, cause: &str) -> Self {
        tracing::warn!(cause, "the {what} is out of reach");
        Self::Unavailable(format!("the {what} is out of reach"))
    }

    /// Counts this refusal in the metrics.
    pub fn refused(self, reason: &'static str) -> Self {
        metrics::counter!("simmer_refused_total", "reason" => reason).increment(1);
        self
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let text = format!("{error:#}");
        // A lost write may have a full disk as its cause, and is the worse news.
        if error.is::<LostWrite>() {
            Self::SandboxFailed(text)
        } else if disk::is_full(&error) {
            tracing::error!(cause = text, "the host's disk is full");
            Self::DiskFull("the host's disk is full".into())
        } else if let Some(refusal) = error.downcast_ref::<Refusal>() {
            match refusal {
                Refusal::Taken | Refusal::Teamless => Self::Conflict(refusal.to_string()),
                Refusal::Unreachable(_) => Self::outage("database", &text),
                Refusal::Quota | Refusal::Fenced => Self::Unavailable(refusal.to_string()),
            }
        } else if error.is::<Unreachable>() {
            Self::outage("object storage", &text)
        } else if error.is::<CannotSave>() {
            Self::Conflict(text)
        } else if error.is::<Damaged>() {
            Self::Damaged(text)
        } else if error.is::<Invalid>() || error.is::<NeedsRoot>() {
            Self::Invalid(text)
        } else {
            Self::Internal(text)
        }
    }
}

impl From<Invalid> for Error {
    fn from(error: Invalid) -> Self {
        Self::Invalid(error.0)
    }
}

impl From<secrets::Error> for Error {
    fn from(error: secrets::Error) -> Self {
        match error {
            secrets::Error::Invalid(message) => Self::Invalid(message),
            secrets::Error::NotFound(_) => Self::NotFound(error.to_string()),
            secrets::Error::Exists(_) => Self::Conflict(error.to_string()),
            secrets::Error::Failed(error) => error.into(),
        }
    }
}

impl From<AgentError> for Error {
    fn from(error: AgentError) -> Self {
        let AgentError::Refused(failure) = error else {
            return Self::SandboxFailed(error.to_string());
        };
        match failure.kind {
            FailureKind::Invalid => Self::Invalid(failure.message),
            FailureKind::NotFound => Self::NotFound(failure.message),
            FailureKind::Exists => Self::Exists(failure.message),
            FailureKind::DiskFull => Self::DiskFull(failure.message),
            FailureKind::DiskFailed => Self::SandboxFailed(failure.message),
            FailureKind::Exhausted => Self::Exhausted(failure.message),
        }
    }
}
