//! The one place where failures become HTTP statuses.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use simmer_pool::{Destination, Error};
use simmer_runtime::agent::AgentError;
use simmer_snapshotter::Invalid;
use utoipa::ToSchema;

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// For the log only.
    pub cause: Option<String>,
    /// Where the call should be tried instead.
    pub elsewhere: Option<Box<Destination>>,
}

#[derive(Serialize, ToSchema)]
pub struct ErrorReply {
    error: ErrorDetail,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetail {
    code: &'static str,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        // Some messages quote the input, which can be large.
        message.truncate(message.floor_char_boundary(8192));
        Self { status, code, message, cause: None, elsewhere: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", message)
    }

    pub fn auth_failed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "auth_failed", message)
    }

    pub fn too_large(what: &str, limit: &str) -> Self {
        Self::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "too_large",
            format!("{what} is larger than {limit}"),
        )
    }

    pub fn not_offered(feature: &str) -> Self {
        let message = format!("Simmer does not offer {feature}");
        Self::new(StatusCode::NOT_IMPLEMENTED, "not_implemented", message)
    }

    pub fn internal(cause: impl Into<String>) -> Self {
        let message = "an internal error; the gateway's log has the cause";
        Self {
            cause: Some(cause.into()),
            ..Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", message)
        }
    }
}

/// Fails with a 400 unless `holds`.
pub fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(ApiError::bad_request(message)) }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match &error {
            Error::Invalid(_) => (StatusCode::BAD_REQUEST, "bad_request"),
            Error::NotFound(_) => (StatusCode::NOT_FOUND, "not_found"),
            Error::Conflict(_) => (StatusCode::CONFLICT, "conflict"),
            Error::Exists(_) => (StatusCode::PRECONDITION_FAILED, "exists"),
            Error::Interrupted => (StatusCode::CONFLICT, "interrupted"),
            Error::Exhausted(_) => (StatusCode::CONFLICT, "sandbox_exhausted"),
            Error::Damaged(_) => (StatusCode::CONFLICT, "snapshot_damaged"),
            Error::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Error::Quota(_) => (StatusCode::TOO_MANY_REQUESTS, "too_many_sandboxes"),
            Error::OverQuota { .. } => (StatusCode::TOO_MANY_REQUESTS, "over_quota"),
            Error::TooMany(code, _) => (StatusCode::TOO_MANY_REQUESTS, *code),
            Error::NeedsAdmin(_) => (StatusCode::FORBIDDEN, "forbidden"),
            Error::Building(_) => (StatusCode::CONFLICT, "template_building"),
            Error::DiskFull(_) => (StatusCode::INSUFFICIENT_STORAGE, "disk_full"),
            Error::SandboxFailed(_) => (StatusCode::BAD_GATEWAY, "sandbox_failed"),
            Error::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "not_ready"),
            Error::Unavailable(_) | Error::Elsewhere(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
            }
            Error::Internal(cause) => return Self::internal(cause),
        };
        let refusal = Self::new(status, code, error.to_string());
        if let Error::Elsewhere(to) = error {
            Self { elsewhere: Some(to.into()), ..refusal }
        } else {
            refusal
        }
    }
}

macro_rules! through_pool_error {
    ($($source:ty),*) => {$(
        impl From<$source> for ApiError {
            fn from(error: $source) -> Self {
                Error::from(error).into()
            }
        }
    )*};
}

through_pool_error!(AgentError, Invalid, simmer_egress::secrets::Error, anyhow::Error);

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let error = ErrorDetail { code: self.code, message: self.message.clone() };
        let mut response = (self.status, Json(ErrorReply { error })).into_response();
        if self.status == StatusCode::TOO_MANY_REQUESTS || self.code == "unavailable" {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        // For a dialect whose errors have another shape.
        response.extensions_mut().insert(self);
        response
    }
}
