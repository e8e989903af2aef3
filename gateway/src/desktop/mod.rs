//! A sandbox's desktop, as the native routes, Superserve's and MCP all use it.

pub mod input;
mod keys;
mod routes;
mod superserve;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use simmer_common::Error;
use simmer_pool::{Overrides, Session};
use simmer_protocol::Program;
use simmer_protocol::desktop::{Action, Outcome, Report, Task};
use simmer_runtime::agent::{Command, Event};

pub use self::superserve::PREFIX as SUPERSERVE;
use crate::error::{ApiError, Result};
use crate::table::Table;

const WITHIN: Duration = Duration::from_secs(120);
/// A character that the layout lacks waits for a spare key, which can take this long.
const FOR_A_CHARACTER: Duration = Duration::from_millis(25);
/// As base64, this is as much as Superserve's SDK reads.
const MAX_IMAGE: usize = 35 << 20;

pub fn routes(table: &mut Table) {
    routes::routes(table);
    superserve::routes(table);
}

pub struct Done {
    pub report: Report,
    pub image: Bytes,
}

impl Done {
    /// Fails if an action or the capture did.
    pub fn whole(self) -> Result<Self> {
        let Report { executed, action_error, capture_error, .. } = &self.report;
        let action = action_error.as_ref().map(|why| format!("actions[{executed}] failed: {why}"));
        match action.or(capture_error.clone()) {
            Some(message) => Err(Error::Conflict(message).into()),
            None => Ok(self),
        }
    }
}

pub async fn perform(session: Session, task: Task) -> Result<Done> {
    let (program, context) =
        (Program::Desktop(task.clone()), session.context(Overrides::default()));
    let foreign = |action: &Action| match action {
        Action::Text(text) => text.chars().filter(|it| !it.is_ascii()).count() as u32,
        _ => 0,
    };
    let timeout = Some(WITHIN + FOR_A_CHARACTER * task.actions.iter().map(foreign).sum());
    let command = Command { timeout, is_internal: true, ..Command::new(program, context) };
    let (mut execution, mut output) = (Arc::new(session).exec(command, None).await?, Vec::new());
    while output.len() <= MAX_IMAGE {
        match execution.next().await? {
            Event::Stdout(data) => output.extend_from_slice(&data),
            Event::Stderr(_) => {}
            Event::Exit(_) => return read(output.into(), &task),
        }
    }
    // The actions have been done, which a step must still report.
    let capture_error = Some("the screenshot is larger than 35 MiB: ask for a JPEG".into());
    let report = Report { capture_error, ..read(output.into(), &task)?.report };
    Ok(Done { report, image: Bytes::new() })
}

fn read(output: Bytes, task: &Task) -> Result<Done> {
    let lost = || Error::SandboxFailed("the desktop stopped answering".into());
    let end = output.iter().position(|byte| *byte == b'\n').ok_or_else(lost)?;
    match serde_json::from_slice(&output[..end]).map_err(|_| lost())? {
        Outcome::Done(report) => Ok(Done { report, image: output.slice(end + 1..) }),
        Outcome::NoDisplay(why) => Err(Error::Conflict(format!(
            "the sandbox has no desktop, as those of the template desktop do: {why}"
        ))
        .into()),
        Outcome::OffScreen { index, screen: (width, height) } => {
            let Some(Action::Pointer { to: Some((x, y)), .. }) = task.actions.get(index) else {
                return Err(lost().into());
            };
            Err(ApiError::bad_request(format!(
                "actions[{index}]: ({x}, {y}) is off the screen, which is {width}x{height}"
            )))
        }
    }
}
