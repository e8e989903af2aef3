//! Judging a submission, as the native API asks for it and answers.

mod reply;
mod request;

pub use self::reply::{JudgeResult, Trial};
pub use self::request::JudgeRequest;
