//! A submission with its cases: checking it, and starting on it.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Deserialize;
use simmer_judge::{
    Build, Caller, Case, Checking, Compare, Judged, Judging, Language, MAX_CASES, Source,
    check_limits,
};
use utoipa::ToSchema;

use super::reply::Trial;
use crate::bounded::List;
use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::exec::Encoding;
use crate::exec::input::{Content, Files, LimitsRequest, files};
use crate::ops::{caller, check_argument, check_code, check_timeout};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_TOLERANCE: f64 = 1e-6;
const MAX_ARGS: usize = 1024;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"language": "bash", "code": "read a b; echo $((a + b))", "cases": [{"stdin": "1 2", "expected": "3"}]}))]
pub struct JudgeRequest {
    /// One of those that `GET /languages` lists.
    language: String,
    /// The submission, of up to 1 MiB.
    code: String,
    /// The default is the gateway's.
    template: Option<String>,
    /// Up to 256 paths and their contents, which the build and every case find.
    #[schema(value_type = Option<std::collections::BTreeMap<String, Content>>)]
    files: Option<Files>,
    /// Limits for each case. By default it has only the sandbox's.
    limits: Option<LimitsRequest>,
    /// The seconds for each case, without any wait for a core. The default is 10.
    timeout_s: Option<f64>,
    /// Up to 1,000. Each runs in a fresh sandbox.
    #[schema(value_type = Vec<CaseRequest>)]
    cases: List<CaseRequest, MAX_CASES>,
    /// How output is compared. The default, `lines`, ignores white space at the end of each line.
    compare: Option<Comparison>,
    /// How far a number may be off, absolutely or relatively. It implies `compare: "float"`, whose default is
    /// 0.000001.
    tolerance: Option<f64>,
    /// A program that judges each output, in place of `compare`.
    checker: Option<Checker>,
    /// Whether the cases after the first that fails are skipped. The default is false.
    stop_on_failure: Option<bool>,
    /// `base64` gives exact bytes. The default is `utf8`.
    output_encoding: Option<Encoding>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Case)]
struct CaseRequest {
    /// The program's input. The default is none.
    stdin: Option<Content>,
    /// Up to 1,024 arguments. The default is none.
    #[schema(value_type = Option<Vec<String>>)]
    args: Option<List<String, MAX_ARGS>>,
    /// The right output. Without this or a checker, any is accepted.
    expected: Option<Content>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Comparison {
    Exact,
    Lines,
    Tokens,
    Float,
}

/// A program that is given the paths of the input, the output and the answer. It exits 0 to accept, and 1 or 2 to reject.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Checker {
    /// One of those that `GET /languages` lists.
    language: String,
    /// It gets the paths of the input, the output and the answer, and 30 s. Exit code 0 accepts, and 1 or 2
    /// rejects.
    code: String,
    /// Up to 256 paths and their contents, such as a header that it includes.
    #[schema(value_type = Option<std::collections::BTreeMap<String, Content>>)]
    files: Option<Files>,
}

fn source(caller: &Caller, language: &str, code: &str, given: Option<&Files>) -> Result<Source> {
    check_code("code", code)?;
    Ok(Source::new(
        Language::find(&caller.template.settings.languages, language)?,
        code.to_owned(),
        files(given)?,
    ))
}

impl JudgeRequest {
    fn compare(&self) -> Result<Compare> {
        let is_chosen = self.compare.is_some() || self.tolerance.is_some();
        require(!is_chosen || self.checker.is_none(), "give either a checker or a comparison")?;
        require(self.tolerance.is_none_or(|it| it >= 0.0), "tolerance must not be negative")?;
        match (self.compare, self.tolerance) {
            (None | Some(Comparison::Lines), None) => Ok(Compare::Lines),
            (Some(Comparison::Exact), None) => Ok(Compare::Exact),
            (Some(Comparison::Tokens), None) => Ok(Compare::Tokens),
            (None | Some(Comparison::Float | Comparison::Tokens), tolerance) => {
                Ok(Compare::Tolerance(tolerance.unwrap_or(DEFAULT_TOLERANCE)))
            }
            _ => Err(ApiError::bad_request("tolerance is only for a comparison by tokens")),
        }
    }

    /// Gives whom it is for, its source and its checker's.
    pub async fn check(&self, call: &Call) -> Result<(Caller, Source, Option<Source>)> {
        require(!self.cases.0.is_empty(), "cases is empty")?;
        check_timeout(self.timeout_s)?;
        self.compare()?;
        let mut all_args = self.cases.0.iter().flat_map(|case| &case.args);
        all_args.try_for_each(|args| check_argument("a case's args", &args.0.join(" ")))?;
        let (limits, caller) =
            (LimitsRequest::checked(self.limits)?, caller(call, self.template.as_deref()).await?);
        let longest =
            self.cases.0.iter().flat_map(|case| &case.stdin).map(|it| it.bytes().len()).max();
        check_limits(&limits, longest.unwrap_or(0), &caller.template.image.resources)?;
        let checker = self
            .checker
            .as_ref()
            .map(|it| source(&caller, &it.language, &it.code, it.files.as_ref()))
            .transpose()?;
        let submitted = source(&caller, &self.language, &self.code, self.files.as_ref())?;
        Ok((caller, submitted, checker))
    }

    /// Returns once it is built.
    pub async fn start(self, call: &Call) -> Result<Trial> {
        let (runner, (caller, source, checker)) = (&call.app.runner, self.check(call).await?);
        let checking = async {
            let Some(checker) = checker else { return Ok(Checking::Compare(self.compare()?)) };
            match runner.build_to_judge(&caller, checker).await? {
                Build::Ready(program, _) => Ok(Checking::Checker(program)),
                Build::Failed(compile) => {
                    let said = Encoding::Utf8.whole(&compile.output.interleaved());
                    Err(ApiError::bad_request(format!("the checker does not compile: {said}")))
                }
            }
        };
        let (checking, build) = tokio::try_join!(checking, async {
            Ok(runner.build_to_judge(&caller, source).await?)
        })?;
        let encoding = self.output_encoding.unwrap_or_default();
        let (program, compile) = match build {
            Build::Ready(program, compile) => (program, compile),
            Build::Failed(compile) => {
                let skipped = (0..self.cases.0.len()).map(|index| Ok(Judged::skipped(index)));
                return Ok(Trial::new(Some(compile), stream::iter(skipped).boxed(), encoding));
            }
        };
        let judging = Judging {
            lender: runner.lender.clone(),
            limits: LimitsRequest::checked(self.limits)?,
            timeout: self.timeout_s.map_or(DEFAULT_TIMEOUT, Duration::from_secs_f64),
            stops_on_failure: self.stop_on_failure.unwrap_or(false),
            caller,
            program,
            checking,
        };
        let case = |CaseRequest { stdin, args, expected }| Case {
            stdin: stdin.unwrap_or_default().bytes(),
            args: args.map(|it| it.0).unwrap_or_default(),
            expected: expected.map(|it| it.bytes()),
        };
        Ok(Trial::new(compile, judging.run(self.cases.0.into_iter().map(case).collect()), encoding))
    }
}
