//! Turning system errors into replies.

use std::fmt::Display;
use std::io;

use simmer_protocol::{Failure, FailureKind};

use crate::disks;

pub type Result<T> = std::result::Result<T, Failure>;

pub trait Explain<T> {
    /// Fails with "cannot {action}: {cause}".
    fn or_cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Explain<T> for std::result::Result<T, E> {
    fn or_cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let text = error.to_string();
            let cause = text.split(" (os error").next().unwrap_or(&text);
            let (kind, cause) = match error.raw_os_error() {
                Some(libc::ENOENT) => (FailureKind::NotFound, cause),
                Some(libc::ENOSPC | libc::EDQUOT) => (FailureKind::DiskFull, cause),
                Some(libc::EIO) => (FailureKind::DiskFailed, cause),
                Some(libc::EROFS) if disks::probe().is_err() => {
                    (FailureKind::DiskFailed, "the sandbox's disk has lost a write")
                }
                Some(libc::EAGAIN) => {
                    (FailureKind::Exhausted, "the sandbox is at its limit of processes")
                }
                Some(libc::ENOMEM | libc::EMFILE) => (FailureKind::Exhausted, cause),
                _ => (FailureKind::Invalid, cause),
            };
            Failure { kind, message: format!("cannot {action}: {cause}") }
        })
    }
}

pub fn missing(message: String) -> Failure {
    Failure { kind: FailureKind::NotFound, message }
}

pub fn exhausted(message: String) -> Failure {
    Failure { kind: FailureKind::Exhausted, message }
}
