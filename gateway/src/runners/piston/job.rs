//! What Piston's clients ask to have run.

use std::time::Duration;

use bytes::Bytes;
use serde::Deserialize;
use simmer_judge::{Caller, Invocation, Language, Source};
use simmer_protocol::Limits;

use super::runtimes;
use crate::bounded::List;
use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::exec::input::{MAX_FILES, decode_base64, file};
use crate::ops::check_argument;
use crate::runners::shared::caller;

pub const MAX_OUTPUT: usize = 1 << 20;
const MAX_MS: f64 = 300_000.0;

#[derive(Deserialize)]
pub struct Request {
    language: String,
    version: Option<String>,
    files: List<GivenFile, MAX_FILES>,
    stdin: Option<String>,
    args: Option<List<String, 1024>>,
    compile_timeout: Option<f64>,
    run_timeout: Option<f64>,
    run_cpu_time: Option<f64>,
    run_memory_limit: Option<f64>,
}

#[derive(Deserialize)]
struct GivenFile {
    name: Option<String>,
    content: String,
    encoding: Option<String>,
}

pub struct Job {
    pub caller: Caller,
    pub source: Source,
    pub invocation: Invocation,
    pub stdin: String,
    /// These two are as Piston names them.
    pub language: String,
    pub version: String,
}

impl Job {
    /// Piston has no such stage for these two, so their clients look for errors in the run.
    pub fn shows_compile(&self) -> bool {
        self.source.language.spec.build.is_some() && !["java", "go"].contains(&&*self.language)
    }
}

impl GivenFile {
    fn is_text(&self) -> bool {
        !matches!(self.encoding.as_deref(), Some("base64" | "hex"))
    }

    fn decode(&self) -> Option<Bytes> {
        match self.encoding.as_deref() {
            Some("base64") => decode_base64(&self.content).ok(),
            Some("hex") => hex::decode(&self.content).ok().map(Bytes::from),
            _ => Some(self.content.clone().into()),
        }
    }
}

fn milliseconds(field: &str, given: Option<f64>, default: f64) -> Result<Duration> {
    let ms = given.filter(|ms| *ms != 0.0).unwrap_or(default);
    require(ms > 0.0, &format!("{field} must be non-negative"))?;
    require(ms <= MAX_MS, &format!("{field} cannot exceed the configured limit of {MAX_MS}"))?;
    Ok(Duration::from_secs_f64(ms / 1000.0))
}

impl Request {
    pub async fn check(self, call: &Call) -> Result<Job> {
        let (caller, wanted) = (caller(call).await?, self.version.as_deref().unwrap_or("*"));
        let unknown = |cause| {
            ApiError::bad_request(format!(
                "{:.64}-{wanted:.64} runtime is unknown: {cause}",
                self.language
            ))
        };
        let found =
            Language::find(&caller.template.settings.languages, runtimes::ours(&self.language));
        let mut language = found.map_err(|error| unknown(error.to_string()))?;
        // Programs pin versions that no template has, and any will do that is the same language.
        if language.name == "python" && wanted.trim_start_matches(['^', '~', '=']).starts_with('2')
        {
            return Err(unknown("there is only Python 3".into()));
        }
        let version = call.app.runner.toolchains.require(&caller, &language).await?;

        let entry = self.files.0.iter().position(GivenFile::is_text);
        let entry = entry.ok_or_else(|| {
            ApiError::bad_request("files must include at least one utf8 encoded file")
        })?;
        let mut files = Vec::new();
        for (index, given) in self.files.0.iter().enumerate().filter(|(index, _)| *index != entry) {
            let name = given
                .name
                .clone()
                .filter(|it| !it.is_empty())
                .unwrap_or_else(|| format!("file{index}.code"));
            let content = given
                .decode()
                .ok_or_else(|| ApiError::bad_request(format!("{name:?} is not in its encoding")))?;
            files.push(file(&name, content, None)?);
        }
        if files.iter().any(|it| it.path == language.spec.file) {
            language.spec.file.insert_str(0, "entry-");
            // TypeScript's compiler names what it makes after the source.
            language.spec.run = language.spec.run.replace("/main.js", "/entry-main.js");
        }
        // The other compilers find a program's further files by themselves.
        let endings: &[&str] = match &*language.name {
            "c" => &[".c"],
            "cpp" => &[".cpp", ".cc", ".cxx"],
            "go" => &[".go"],
            "csharp" => &[".cs"],
            _ => &[],
        };
        let others =
            files.iter().filter(|it| endings.iter().any(|ending| it.path.ends_with(ending)));
        let flags =
            others
                .map(|it| {
                    if it.path.starts_with('-') {
                        format!("./{}", it.path)
                    } else {
                        it.path.clone()
                    }
                })
                .collect();

        let args = self.args.map(|it| it.0).unwrap_or_default();
        check_argument("args", &args.join(" "))?;
        let timeout = milliseconds("run_timeout", self.run_timeout, 3000.0)?;
        let limits = Limits {
            cpu_us: Some(
                milliseconds("run_cpu_time", self.run_cpu_time, timeout.as_secs_f64() * 1000.0)?
                    .as_micros() as u64,
            ),
            memory_kib: self
                .run_memory_limit
                .filter(|bytes| *bytes > 0.0)
                .map(|bytes| bytes as u64 >> 10),
            processes: Some(64),
            output_bytes: Some(MAX_OUTPUT as u64),
            file_bytes: Some(10_000_000),
            stack_bytes: None,
        };
        let (name, code) =
            (runtimes::theirs(&language.name).0.into(), self.files.0[entry].content.clone());
        let build_timeout = Some(milliseconds("compile_timeout", self.compile_timeout, 10_000.0)?);
        Ok(Job {
            source: Source { flags, timeout: build_timeout, ..Source::new(language, code, files) },
            invocation: Invocation {
                args,
                limits,
                timeout: Some(timeout),
                ..Invocation::default()
            },
            stdin: self.stdin.unwrap_or_default(),
            language: name,
            version,
            caller,
        })
    }
}
