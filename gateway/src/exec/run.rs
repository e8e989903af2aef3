//! An exec that has begun, as pieces of output and then an outcome.

use base64::prelude::*;
use bytes::Bytes;
use simmer_judge::{Compile, Process, collect};
use simmer_protocol::Exit;
use simmer_runtime::agent::{Event, File, Signaller};

use super::outcome::{ActivationReply, Collected, Outcome};
use super::output::Capture;
use crate::error::Result;

pub struct Run {
    /// This is `None` if the build failed.
    process: Option<Process>,
    compile: Option<Compile>,
    /// These are the working directory, and the globs to collect from it.
    collecting: Option<(String, Vec<String>)>,
    exit: Option<Exit>,
}

pub enum Piece {
    Stdout(Bytes),
    Stderr(Bytes),
}

impl Run {
    pub fn new(
        process: Process,
        compile: Option<Compile>,
        collecting: Option<(String, Vec<String>)>,
    ) -> Self {
        Self { process: Some(process), compile, collecting, exit: None }
    }

    pub fn not_built(compile: Compile) -> Self {
        Self { process: None, compile: Some(compile), collecting: None, exit: None }
    }

    pub fn signaller(&self) -> Option<Signaller> {
        self.process.as_ref().map(|process| process.execution.signaller())
    }

    /// Gives `None` once the program has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        if self.exit.is_some() {
            return Ok(None);
        }
        let (exit, last_words) = match &mut self.process {
            Some(process) => match process.next().await? {
                Event::Stdout(data) => return Ok(Some(Piece::Stdout(data))),
                Event::Stderr(data) => return Ok(Some(Piece::Stderr(data))),
                Event::Exit(exit) => (exit, oom_message(process, exit)),
            },
            // A client that knows nothing of builds must still see the failure and its cause.
            None => self
                .compile
                .as_ref()
                .map(|it| (it.output.exit, it.output.interleaved()))
                .unwrap_or_default(),
        };
        self.exit = Some(exit);
        Ok((!last_words.is_empty()).then(|| Piece::Stderr(last_words.into())))
    }

    pub async fn capture(&mut self) -> Result<(Capture, Exit)> {
        let mut capture = Capture::default();
        while let Some(piece) = self.next().await? {
            match piece {
                Piece::Stdout(data) => capture.stdout(&data),
                Piece::Stderr(data) => capture.stderr(&data),
            }
        }
        Ok((capture, self.exit.unwrap_or_default()))
    }

    /// Call this once the program has ended.
    pub async fn outcome(self) -> Result<Outcome> {
        let exit = self.exit.unwrap_or_default();
        let Exit { code: exit_code, timed_out, out_of_memory, .. } = exit;
        let compile = self.compile.as_ref().map(Into::into);
        let mut outcome =
            Outcome { exit_code, timed_out, out_of_memory, compile, ..Outcome::default() };
        let Some(Process { execution, .. }) = &self.process else { return Ok(outcome) };
        let mut activation = ActivationReply::from(execution.session.activation);
        activation.prestarted = Some(execution.prestarted());
        (outcome.activation, outcome.measures, outcome.oom_kills) =
            (Some(activation), exit.into(), exit.killed_for_memory());
        if let Some((folder, patterns)) = &self.collecting {
            let (files, is_cut) = collect(&execution.session, folder, patterns).await?;
            let encode = |File { path, content, .. }| {
                (path, Collected { base64: BASE64_STANDARD.encode(content) })
            };
            (outcome.files, outcome.files_truncated) =
                (Some(files.into_iter().map(encode).collect()), Some(is_cut));
        }
        Ok(outcome)
    }
}

/// Gives what to add to standard error, since a killed program cannot say why itself.
fn oom_message(process: &Process, exit: Exit) -> Vec<u8> {
    let limit = process.execution.session.resources.memory_mib;
    let victims = match exit.killed_for_memory() {
        0 => return Vec::new(),
        _ if exit.oom_kills.0 == exit.oom_kills.1 => {
            return b"simmer: out of memory: killed at limits.memory_mib\n".into();
        }
        _ if exit.out_of_memory && exit.code == 137 => "killed".into(),
        _ if exit.out_of_memory => "a process of the program was killed".into(),
        1 => "another process was killed".into(),
        count => format!("{count} other processes were killed"),
    };
    format!("simmer: out of memory: {victims} at the sandbox's limit of {limit} MiB\n").into()
}
