//! The one place where failures become HTTP statuses.

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use simmer_common::{Error, Subject};
use simmer_runtime::agent::AgentError;
use simmer_snapshotter::Invalid;
use utoipa::ToSchema;

pub type Result<T> = std::result::Result<T, ApiError>;

/// What went wrong, as clients match on it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Code {
    BadRequest,
    AuthFailed,
    Forbidden,
    NotFound,
    MethodNotAllowed,
    Timeout,
    Conflict,
    AlreadyExists,
    Interrupted,
    SandboxExhausted,
    SnapshotDamaged,
    TemplateBuilding,
    Exists,
    TooLarge,
    RateLimited,
    Overloaded,
    OverQuota,
    TooManySandboxes,
    TooManyTemplates,
    TooManyBuilds,
    Internal,
    NotImplemented,
    SandboxFailed,
    SandboxGone,
    PreviewFailed,
    HostUnreachable,
    NotReady,
    Unavailable,
    DiskFull,
}

impl Code {
    fn describe(self) -> (u16, &'static str) {
        match self {
            Self::BadRequest => (400, "bad_request"),
            Self::AuthFailed => (401, "auth_failed"),
            Self::Forbidden => (403, "forbidden"),
            Self::NotFound => (404, "not_found"),
            Self::MethodNotAllowed => (405, "method_not_allowed"),
            Self::Timeout => (408, "timeout"),
            Self::Conflict => (409, "conflict"),
            Self::AlreadyExists => (409, "already_exists"),
            Self::Interrupted => (409, "interrupted"),
            Self::SandboxExhausted => (409, "sandbox_exhausted"),
            Self::SnapshotDamaged => (409, "snapshot_damaged"),
            Self::TemplateBuilding => (409, "template_building"),
            Self::Exists => (412, "exists"),
            Self::TooLarge => (413, "too_large"),
            Self::RateLimited => (429, "rate_limited"),
            Self::Overloaded => (429, "overloaded"),
            Self::OverQuota => (429, "over_quota"),
            Self::TooManySandboxes => (429, "too_many_sandboxes"),
            Self::TooManyTemplates => (429, "too_many_templates"),
            Self::TooManyBuilds => (429, "too_many_builds"),
            Self::Internal => (500, "internal"),
            Self::NotImplemented => (501, "not_implemented"),
            Self::SandboxFailed => (502, "sandbox_failed"),
            Self::SandboxGone => (502, "sandbox_gone"),
            Self::PreviewFailed => (502, "preview_failed"),
            Self::HostUnreachable => (502, "host_unreachable"),
            Self::NotReady => (503, "not_ready"),
            Self::Unavailable => (503, "unavailable"),
            Self::DiskFull => (507, "disk_full"),
        }
    }

    pub fn name(self) -> &'static str {
        self.describe().1
    }

    /// Whether an operator should look into it.
    pub fn is_fault(self) -> bool {
        let is_expected = matches!(
            self,
            Self::NotReady | Self::Unavailable | Self::NotImplemented | Self::SandboxGone
        );
        self.describe().0 >= 500 && !is_expected
    }
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    pub code: Code,
    pub message: String,
    /// This goes only to the log.
    pub cause: Option<String>,
    /// If the call lost a race with a change of owner, this is what changed hands.
    pub moved: Option<Box<Subject>>,
    /// The methods that the route does take.
    pub allowed: Option<Box<HeaderValue>>,
}

#[derive(Serialize, ToSchema)]
pub struct ErrorReply {
    error: ErrorDetail,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ErrorDetail {
    code: String,
    pub message: String,
}

impl ApiError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let mut message = message.into();
        // Some messages quote the input, which can be large.
        message.truncate(message.floor_char_boundary(8192));
        let status = StatusCode::from_u16(code.describe().0).expect("every code has a status");
        Self { status, code, message, cause: None, moved: None, allowed: None }
    }

    /// Gives the headers of a reply with this error, in any dialect.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if self.status == StatusCode::TOO_MANY_REQUESTS || self.code == Code::Unavailable {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        headers.extend(self.allowed.clone().map(|methods| (header::ALLOW, *methods)));
        headers
    }

    /// Whether the cause is not the request, so that the same request may succeed later.
    pub fn may_pass(&self) -> bool {
        self.status.is_server_error()
            || self.status == StatusCode::TOO_MANY_REQUESTS
            || self.code == Code::TemplateBuilding
    }

    pub fn detail(&self) -> ErrorDetail {
        ErrorDetail { code: self.code.name().into(), message: self.message.clone() }
    }

    pub fn forbidden() -> Self {
        Self::new(Code::Forbidden, "this needs an admin key")
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(Code::BadRequest, message)
    }

    pub fn auth_failed(message: impl Into<String>) -> Self {
        Self::new(Code::AuthFailed, message)
    }

    pub fn too_large(what: &str, limit: &str) -> Self {
        Self::new(Code::TooLarge, format!("{what} is larger than {limit}"))
    }

    pub fn not_offered(feature: &str) -> Self {
        let message = format!("Simmer does not offer {feature}");
        Self::new(Code::NotImplemented, message)
    }

    pub fn internal(cause: impl Into<String>) -> Self {
        let message = "an internal error; the gateway's log has the cause";
        Self { cause: Some(cause.into()), ..Self::new(Code::Internal, message) }
    }
}

/// Fails with a 400 unless `holds`.
pub fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(ApiError::bad_request(message)) }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Invalid(_) => Code::BadRequest,
            Error::NotFound(_) => Code::NotFound,
            Error::Conflict(_) => Code::Conflict,
            Error::Exists(_) => Code::Exists,
            Error::Interrupted => Code::Interrupted,
            Error::Exhausted(_) => Code::SandboxExhausted,
            Error::Damaged(_) => Code::SnapshotDamaged,
            Error::Overloaded(_) => Code::Overloaded,
            Error::Quota(_) => Code::TooManySandboxes,
            Error::OverQuota { .. } => Code::OverQuota,
            Error::TooManyTemplates(_) => Code::TooManyTemplates,
            Error::TooManyBuilds(_) => Code::TooManyBuilds,
            Error::NeedsAdmin(_) => Code::Forbidden,
            Error::Building(_) => Code::TemplateBuilding,
            Error::DiskFull(_) => Code::DiskFull,
            Error::SandboxFailed(_) => Code::SandboxFailed,
            Error::ShuttingDown => Code::NotReady,
            Error::Unavailable(_) | Error::Moved(_) => Code::Unavailable,
            Error::Internal(cause) => return Self::internal(cause),
        };
        let mut refusal = Self::new(code, error.to_string());
        if let Error::Moved(subject) = error {
            refusal.moved = Some(subject.into());
        }
        refusal
    }
}

macro_rules! through_common_error {
    ($($source:ty),*) => {$(
        impl From<$source> for ApiError {
            fn from(error: $source) -> Self {
                Error::from(error).into()
            }
        }
    )*};
}

through_common_error!(AgentError, Invalid, simmer_egress::secrets::Error, anyhow::Error);

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let error = self.detail();
        (self.status, self.headers(), Json(ErrorReply { error })).into_response()
    }
}
