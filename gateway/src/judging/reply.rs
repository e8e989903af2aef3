//! Verdicts, all at once or as they come.

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Serialize;
use serde_json::json;
use simmer_judge::{Compile, Judged, Verdict};
use utoipa::ToSchema;

use crate::error::Result;
use crate::exec::{CompileReply, Encoding, Measures, finished};

/// A submission that is being judged.
pub struct Trial {
    compile: Option<Compile>,
    cases: BoxStream<'static, simmer_common::Result<Judged>>,
    encoding: Encoding,
    first_failure: Option<(usize, Verdict)>,
}

#[derive(Serialize, ToSchema)]
pub struct JudgeResult {
    /// `accepted`, `compile_error`, or that of the first case that failed.
    verdict: &'static str,
    /// This is null for a language that needs no build.
    compile: Option<CompileReply>,
    cases: Vec<CaseResult>,
}

#[derive(Serialize, ToSchema)]
struct CaseResult {
    /// Its place among the cases, from 0.
    index: usize,
    /// `accepted`, `wrong_answer`, `time_limit`, `memory_limit`, `output_limit`, `runtime_error` or `skipped`.
    verdict: &'static str,
    stdout: String,
    stderr: String,
    /// Whether either is cut here. The comparison saw all of it.
    truncated: bool,
    /// This is null if it was skipped.
    exit_code: Option<i32>,
    #[serde(flatten)]
    measures: Measures,
    /// What the checker printed.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
}

impl Trial {
    pub fn new(
        compile: Option<Compile>,
        cases: BoxStream<'static, simmer_common::Result<Judged>>,
        encoding: Encoding,
    ) -> Self {
        Self { compile, cases, encoding, first_failure: None }
    }

    async fn next(&mut self) -> Result<Option<CaseResult>> {
        let Some(Judged { index, verdict, output, message }) = self.cases.try_next().await? else {
            return Ok(None);
        };
        if ![Verdict::Accepted, Verdict::Skipped].contains(&verdict)
            && self.first_failure.is_none_or(|(first, _)| index < first)
        {
            self.first_failure = Some((index, verdict));
        }
        let (exit_code, output) =
            (output.as_ref().map(|it| it.exit.code), output.unwrap_or_default());
        Ok(Some(CaseResult {
            index,
            verdict: verdict.name(),
            stdout: self.encoding.whole(&output.stdout),
            stderr: self.encoding.whole(&output.stderr),
            truncated: output.is_cut,
            exit_code,
            measures: output.exit.into(),
            message: message.map(|it| Encoding::Utf8.whole(&it)),
        }))
    }

    fn verdict(&self) -> &'static str {
        match self.compile.as_ref().is_some_and(|it| !it.output.has_succeeded()) {
            true => Verdict::CompileError.name(),
            false => self.first_failure.map_or(Verdict::Accepted, |(_, verdict)| verdict).name(),
        }
    }

    pub async fn finish(mut self) -> Result<JudgeResult> {
        let mut cases = Vec::new();
        while let Some(case) = self.next().await? {
            cases.push(case);
        }
        cases.sort_by_key(|case| case.index);
        Ok(JudgeResult {
            verdict: self.verdict(),
            compile: self.compile.as_ref().map(Into::into),
            cases,
        })
    }

    /// Gives the build, each case and the whole verdict, as JSON. `kept` lives until the last of them.
    pub fn events(self, kept: impl Send + 'static) -> impl Stream<Item = String> + Send {
        let compile =
            self.compile.as_ref().map(|it| json!({"compile": CompileReply::from(it)}).to_string());
        let rest = stream::unfold(Some((self, kept)), |state| async {
            let (mut trial, kept) = state?;
            Some(match trial.next().await {
                Ok(Some(case)) => (json!(case).to_string(), Some((trial, kept))),
                ended => (finished(ended.map(|_| json!({"verdict": trial.verdict()}))), None),
            })
        });
        stream::iter(compile).chain(rest)
    }
}
