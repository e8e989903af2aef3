//! Limits on what a call asks a sandbox to run.

use std::time::Duration;

use crate::error::{ApiError, Result, require};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub fn check_timeout(seconds: Option<f64>) -> Result<Duration> {
    let fits = seconds.is_none_or(|seconds| seconds > 0.0 && seconds <= 86_400.0);
    require(fits, "timeout_s must be above 0 and at most 86400")?;
    Ok(seconds.map_or(DEFAULT_TIMEOUT, Duration::from_secs_f64))
}

pub fn check_source(field: &str, text: &str, limit: usize, in_words: &str) -> Result<()> {
    if text.len() > limit {
        return Err(ApiError::too_large(field, in_words));
    }
    require(!text.contains('\0'), &format!("{field} contains a NUL byte"))
}

pub fn check_code(field: &str, code: &str) -> Result<()> {
    check_source(field, code, 1 << 20, "1 MiB")
}

/// The kernel takes no argument of 128 KiB or more.
pub fn check_argument(field: &str, text: &str) -> Result<()> {
    check_source(field, text, 127 << 10, "127 KiB")
}

/// Makes a path that may be relative to `folder` absolute.
pub fn resolve(folder: &str, path: &str) -> String {
    if path.starts_with('/') { path.into() } else { format!("{folder}/{path}") }
}
