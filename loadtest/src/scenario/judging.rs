//! Judging one submission on many cases: natively in one call, or in a runner's dialect with a call for each.

use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::options::Kind;
use super::target::Target;
use crate::client::{self, Client};
use crate::outcome::{Answer, Failure, Outcome};
use crate::program::Language;

/// It adds a number of its own to the one that it reads, so no two submissions share a build.
struct Submission {
    language: Language,
    code: String,
    salt: u32,
}

impl Submission {
    fn new(language: Language, prelude: Option<&str>) -> Self {
        let salt = rand::random::<u32>() >> 2;
        let code = match language {
            Language::Sh | Language::Bash => format!("read -r n; echo $((n + {salt}))"),
            Language::Python => format!("print(int(input()) + {salt})"),
            Language::Javascript => {
                format!("console.log(String(+require('fs').readFileSync(0, 'utf8') + {salt}));")
            }
            Language::Cpp => format!(
                "#include <iostream>\nint main() {{ int n; std::cin >> n; std::cout << n + {salt} << '\\n'; }}"
            ),
        };
        let language = if language == Language::Sh { Language::Bash } else { language };
        Self { language, code: format!("{}\n{code}", prelude.unwrap_or_default()), salt }
    }

    /// Gives a case's input and its answer.
    fn case(&self, number: u32) -> (String, String) {
        (format!("{number}\n"), format!("{}\n", number + self.salt))
    }

    async fn run_in_dialect(
        &self,
        client: &Client,
        kind: Kind,
        number: u32,
    ) -> Result<(), Failure> {
        let (Self { language, code, .. }, (stdin, expected)) = (self, self.case(number));
        let (judge0, piston, fusion) = match language {
            Language::Sh | Language::Bash => (46, "bash", "bash"),
            Language::Python => (71, "python", "python"),
            Language::Javascript => (63, "javascript", "nodejs"),
            Language::Cpp => (54, "c++", "cpp"),
        };
        let (request, stdout) = match kind {
            Kind::Judge0 => {
                let body = json!({"language_id": judge0, "source_code": code, "stdin": stdin});
                (
                    client
                        .post(&["submissions"])
                        .query(&[("wait", "true"), ("base64_encoded", "false")])
                        .json(&body),
                    "/stdout",
                )
            }
            Kind::Piston => {
                let body = json!({"language": piston, "version": "*", "files": [{"content": code}], "stdin": stdin});
                (client.post(&["api", "v2", "execute"]).json(&body), "/run/stdout")
            }
            _ => (
                client
                    .post(&["run_code"])
                    .json(&json!({"language": fusion, "code": code, "stdin": stdin})),
                "/run_result/stdout",
            ),
        };
        let reply: Value = client::json(request).await?;
        match reply.pointer(stdout).is_some_and(|it| *it == expected) {
            true => Ok(()),
            false => Err(Failure::wrong_answer(format!("expected {expected:?} in {reply}"))),
        }
    }
}

/// Judges a body of `/judge`, and requires this verdict of the whole and of each case.
pub async fn expect_verdict(
    client: &Client,
    body: &Value,
    verdict: &str,
) -> Result<Value, Failure> {
    let reply: Value = client::json(client.post(&["judge"]).json(body)).await?;
    let [given, judged] =
        [body, &reply].map(|it| it["cases"].as_array().map_or(&[][..], Vec::as_slice));
    match judged.iter().chain([&reply]).find(|it| it["verdict"] != verdict) {
        None if judged.len() == given.len() => Ok(reply.clone()),
        wrong => {
            Err(Failure::wrong_answer(format!("expected {verdict} in {}", wrong.unwrap_or(&reply))))
        }
    }
}

pub(super) async fn request(target: &Target) -> Outcome {
    let Target { client, options, .. } = target;
    let submission = Submission::new(options.language, options.prelude.as_deref());
    if options.scenario == Kind::Judge {
        let cases = (0..options.cases).map(|number| submission.case(number));
        let cases: Vec<_> =
            cases.map(|(stdin, expected)| json!({"stdin": stdin, "expected": expected})).collect();
        let body = json!({"language": submission.language.name(), "code": submission.code, "template": options.template, "cases": cases});
        expect_verdict(client, &body, "accepted").await?;
    } else {
        try_join_all(
            (0..options.cases)
                .map(|number| submission.run_in_dialect(client, options.scenario, number)),
        )
        .await?;
    }
    Ok(Answer::default())
}
