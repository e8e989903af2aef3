//! Running one program on many cases, each in a sandbox of its own, and giving verdicts.
//!
//! An expected answer stays in the gateway, or goes to the checker's sandbox.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use simmer_common::{Error, Result};
use simmer_protocol::{Limit, Limits, Manner};
use simmer_runtime::agent::File;
use simmer_runtime::blocking;
use tokio_util::task::AbortOnDropHandle;

use crate::compare::Compare;
use crate::lender::{Caller, Lender};
use crate::process::Output;
use crate::program::{Invocation, Program, Stdin};
use crate::turns::Turn;

pub const MAX_CASES: usize = 1000;
/// A case may print this much beyond twice what is expected, unless its limits say otherwise.
const SPARE_OUTPUT: usize = 8 << 20;
/// Each stream of each case has an equal part of this in the results.
const SHOWN: usize = 8 << 20;
/// A comparison of more than this would hold up other requests.
const LARGE: usize = 256 << 10;
const CHECKER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MESSAGE: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    Accepted,
    WrongAnswer,
    TimeLimit,
    MemoryLimit,
    OutputLimit,
    RuntimeError,
    CompileError,
    Skipped,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::WrongAnswer => "wrong_answer",
            Self::TimeLimit => "time_limit",
            Self::MemoryLimit => "memory_limit",
            Self::OutputLimit => "output_limit",
            Self::RuntimeError => "runtime_error",
            Self::CompileError => "compile_error",
            Self::Skipped => "skipped",
        }
    }

    /// Gives `None` if it all depends on what the program printed.
    fn of_failure(output: &Output) -> Option<Self> {
        match output.exit.limit {
            Some(Limit::Timeout | Limit::Cpu) => Some(Self::TimeLimit),
            Some(Limit::Memory) => Some(Self::MemoryLimit),
            Some(Limit::Output | Limit::File) => Some(Self::OutputLimit),
            _ => (!output.has_succeeded()).then_some(Self::RuntimeError),
        }
    }
}

pub struct Case {
    pub stdin: Bytes,
    pub args: Vec<String>,
    /// Without this or a checker, any output is accepted.
    pub expected: Option<Bytes>,
}

pub enum Checking {
    Compare(Compare),
    /// It is given the files of the input, the output and the answer, and exits 0, or else 1 or 2.
    Checker(Box<Program>),
}

pub struct Judging {
    pub lender: Arc<Lender>,
    pub caller: Caller,
    pub program: Box<Program>,
    pub checking: Checking,
    pub limits: Limits,
    pub timeout: Duration,
    pub stops_on_failure: bool,
}

pub struct Judged {
    pub index: usize,
    pub verdict: Verdict,
    /// This is `None` for a case that was skipped.
    pub output: Option<Output>,
    /// What the checker printed.
    pub message: Option<Bytes>,
}

impl Judged {
    pub fn skipped(index: usize) -> Self {
        Self { index, verdict: Verdict::Skipped, output: None, message: None }
    }
}

impl Judging {
    /// Gives each case once. Dropping the stream ends those that are running.
    pub fn run(self, cases: Vec<Case>) -> BoxStream<'static, Result<Judged>> {
        let (this, count) = (Arc::new(self), cases.len());
        let (parallel, stops) = (this.lender.parallel, this.stops_on_failure);
        // Each is a task, or a client that reads slowly would block a program's output and cost it its time.
        let start = move |(index, case)| {
            let task = tokio::spawn(this.clone().judge(index, case, SHOWN / count));
            AbortOnDropHandle::new(task)
                .map(|done| done.unwrap_or_else(|panic| Err(Error::Internal(panic.to_string()))))
        };
        let started = stream::iter(cases.into_iter().enumerate()).map(start);
        if !stops {
            return started.buffer_unordered(parallel).boxed();
        }
        // They are taken in order, so that which are skipped does not depend on which were quicker.
        let next = move |(index, mut running): (
            usize,
            Option<BoxStream<'static, Result<Judged>>>,
        )| async move {
            let judged = match &mut running {
                Some(running) => running.next().await?,
                None => Ok((index < count).then(|| Judged::skipped(index))?),
            };
            let goes_on = judged.as_ref().is_ok_and(|it| it.verdict == Verdict::Accepted);
            Some((judged, (index + 1, running.filter(|_| goes_on))))
        };
        stream::unfold((0, Some(started.buffered(parallel).boxed())), next).boxed()
    }

    async fn judge(self: Arc<Self>, index: usize, case: Case, shown: usize) -> Result<Judged> {
        let turn = self.lender.turn(&self.caller).await?;
        let usual = SPARE_OUTPUT + 2 * case.expected.as_ref().map_or(0, Bytes::len);
        let most = self.limits.output_bytes.unwrap_or(usual as u64);
        let invocation = || Invocation {
            args: case.args.clone(),
            stdin: Stdin::Whole(case.stdin.clone()),
            limits: Limits { output_bytes: Some(most), ..self.limits },
            timeout: Some(self.timeout),
            ..Invocation::default()
        };
        let is_read = case.expected.is_some() || matches!(self.checking, Checking::Checker(_));
        let kept = [if is_read { most as usize } else { shown }, shown];
        let output = self.attempt(&turn, &self.program, invocation, kept).await?;
        let (verdict, message) =
            match (Verdict::of_failure(&output), &self.checking, case.expected.clone()) {
                (Some(failure), ..) => (failure, None),
                (None, Checking::Checker(checker), _) => {
                    self.check(&turn, checker, index, &case, &output).await?
                }
                (None, _, None) => (Verdict::Accepted, None),
                (None, &Checking::Compare(compare), Some(expected)) => {
                    let (is_large, given) =
                        (output.stdout.len().max(expected.len()) > LARGE, output.stdout.clone());
                    let accepts = move || Ok(compare.accepts(&given, &expected));
                    let is_right = if is_large { blocking(accepts).await? } else { accepts()? };
                    (if is_right { Verdict::Accepted } else { Verdict::WrongAnswer }, None)
                }
            };
        metrics::counter!("simmer_cases_total", "verdict" => verdict.name()).increment(1);
        Ok(Judged { index, verdict, output: Some(output.cut(shown)), message })
    }

    /// A case has no network, so it does no harm to run it again if its sandbox is lost.
    async fn attempt(
        &self,
        turn: &Arc<Turn>,
        program: &Program,
        invocation: impl Fn() -> Invocation,
        kept: [usize; 2],
    ) -> Result<Output> {
        let once = || async {
            let session = self
                .lender
                .lend_in(turn, &self.caller, program.interpreter(), Default::default())
                .await?;
            let manner = Manner { excuses_waiting: true, ..Manner::default() };
            program
                .start(session, Invocation { manner, ..invocation() })
                .await?
                .output_of_each(kept)
                .await
        };
        match once().await {
            Err(Error::SandboxFailed(_)) => once().await,
            done => done,
        }
    }

    async fn check(
        &self,
        turn: &Arc<Turn>,
        checker: &Program,
        index: usize,
        case: &Case,
        given: &Output,
    ) -> Result<(Verdict, Option<Bytes>)> {
        let expected = case.expected.clone().unwrap_or_default();
        let files =
            [("input.txt", &case.stdin), ("output.txt", &given.stdout), ("answer.txt", &expected)];
        let invocation = || Invocation {
            args: files.map(|(path, _)| path.into()).into(),
            attachments: files
                .map(|(path, content)| File {
                    path: path.into(),
                    mode: None,
                    content: content.clone(),
                })
                .into(),
            timeout: Some(CHECKER_TIMEOUT),
            ..Invocation::default()
        };
        let output = self.attempt(turn, checker, invocation, [MAX_MESSAGE; 2]).await?;
        let message = Bytes::from(output.interleaved());
        match (output.exit.code, output.exit.limit) {
            (0, None) => Ok((Verdict::Accepted, Some(message))),
            (1 | 2, None) => Ok((Verdict::WrongAnswer, Some(message))),
            (code, _) => Err(Error::Invalid(format!(
                "the checker failed on case {index}, with exit code {code}: {}",
                String::from_utf8_lossy(&message)
            ))),
        }
    }
}
