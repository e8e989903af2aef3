//! The tools, and those of them that run programs.

use rmcp::model::{CallToolResult, ContentBlock, Tool, ToolAnnotations};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use simmer_pool::{Overrides, Session};
use simmer_protocol::{Exit, Language, Program};
use simmer_runtime::agent::Command;

use super::{braces, computer, files};
use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::exec::{Encoding, Run};
use crate::interpreter::{Code, LanguageName};
use crate::ops::{check_argument, check_timeout, open_for_cells};

/// The most text that one part of an answer puts before a model.
pub const MAX_TEXT: usize = 100_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Bash {
    command: String,
    /// The time limit in seconds, 30 by default.
    timeout_s: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Glob {
    /// Such as `**/*.py`.
    pattern: String,
    /// The folder to search, by default the working directory.
    path: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Grep {
    /// An extended regular expression.
    pattern: String,
    /// The file or folder to search, by default the working directory.
    path: Option<String>,
    /// Search only files whose names match this, such as `*.py`.
    glob: Option<String>,
    #[serde(default)]
    ignore_case: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCode {
    code: String,
    /// `python` (the default), `javascript`, `bash`, `typescript`, `r` or `java`.
    #[schemars(with = "Option<String>")]
    language: Option<LanguageName>,
    /// The time limit in seconds, 30 by default.
    timeout_s: Option<f64>,
}

pub fn list() -> Vec<Tool> {
    fn tool<T: JsonSchema + 'static>(name: &'static str, reads: bool, about: &'static str) -> Tool {
        let tool = Tool::new(name, about, serde_json::Map::new()).with_input_schema::<T>();
        tool.with_annotations(ToolAnnotations::new().read_only(reads))
    }
    vec![
        tool::<Bash>("bash", false, "Run a command in a new bash. Background processes live on."),
        tool::<files::Read>("read", true, "Read a text file with line numbers, or view an image."),
        tool::<files::Write>("write", false, "Create or replace a file, and its parent folders."),
        tool::<files::Edit>("edit", false, "Replace exact text in a file."),
        tool::<Glob>("glob", true, "List the paths that match a pattern."),
        tool::<Grep>("grep", true, "Find the lines that match a regular expression."),
        tool::<RunCode>(
            "run_code",
            false,
            "Run code in an interpreter that keeps its variables between calls. \
             Shows its output, the value of its last expression, and any plots.",
        ),
        tool::<computer::Computer>(
            "computer",
            false,
            "Use the mouse and keyboard of the sandbox's desktop, if it has one. Each action gives a screenshot.",
        ),
    ]
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T> {
    serde_path_to_error::deserialize(arguments).map_err(|e| ApiError::bad_request(e.to_string()))
}

pub async fn open(call: &Call) -> Result<Session> {
    open_for_cells(call, call.query("template")?).await
}

pub async fn run(call: &Call, name: &str, arguments: Value) -> Result<CallToolResult> {
    match name {
        "bash" => bash(call, parse(arguments)?).await,
        "read" => files::read(call, parse(arguments)?).await,
        "write" => files::write(call, parse(arguments)?).await,
        "edit" => files::edit(call, parse(arguments)?).await,
        "glob" => glob(call, parse(arguments)?).await,
        "grep" => grep(call, parse(arguments)?).await,
        "computer" => computer::run(call, parse(arguments)?).await,
        _ => run_code(call, parse(arguments)?).await,
    }
}

fn shortened(mut text: String) -> String {
    if text.len() > MAX_TEXT {
        text.truncate(text.floor_char_boundary(MAX_TEXT));
        text += "\n[cut at 100,000 bytes]";
    }
    text
}

/// Joins the parts that are not empty, each on lines of its own.
pub fn say<const N: usize>(succeeded: bool, parts: [String; N]) -> CallToolResult {
    let parts = parts.into_iter().filter(|part| !part.is_empty()).map(shortened);
    let text = parts.reduce(|all, part| format!("{}\n{part}", all.trim_end_matches('\n')));
    let content = vec![ContentBlock::text(text.unwrap_or_else(|| "(no output)".into()))];
    if succeeded { CallToolResult::success(content) } else { CallToolResult::error(content) }
}

async fn execute(
    call: &Call,
    argv: &[&str],
    timeout_s: Option<f64>,
) -> Result<(String, String, Exit)> {
    argv.iter().try_for_each(|word| check_argument("an argument", word))?;
    let (timeout, session) = (Some(check_timeout(timeout_s)?), open(call).await?);
    let program = Program::Argv(argv.iter().map(|word| word.to_string()).collect());
    let command =
        Command { timeout, ..Command::new(program, session.context(Overrides::default())) };
    let execution = std::sync::Arc::new(session).exec(command, None).await?;
    let (capture, exit) = Run::new(execution.into(), None, None).capture().await?;
    let (stdout, stderr, _) = capture.finish(Encoding::Utf8);
    Ok((stdout, stderr, exit))
}

fn ending(exit: Exit) -> String {
    match exit.code {
        _ if exit.timed_out => "[timed out]".into(),
        0 => String::new(),
        code => format!("[exit code {code}]"),
    }
}

async fn bash(call: &Call, Bash { command, timeout_s }: Bash) -> Result<CallToolResult> {
    let (stdout, stderr, exit) = execute(call, &["bash", "-c", "--", &command], timeout_s).await?;
    Ok(say(exit.code == 0, [stdout, stderr, ending(exit)]))
}

/// Nothing found is an answer, and `grep` says it with exit code 1.
async fn search(call: &Call, argv: &[&str]) -> Result<CallToolResult> {
    Ok(match execute(call, argv, None).await? {
        (stdout, _, Exit { code: 0 | 1, .. }) if stdout.is_empty() => {
            say(true, ["no matches".into()])
        }
        (stdout, stderr, exit) => say(exit.code == 0, [stdout, stderr, ending(exit)]),
    })
}

async fn glob(call: &Call, Glob { pattern, path }: Glob) -> Result<CallToolResult> {
    // An unquoted variable is matched against paths, and is never run.
    let script = r#"cd -- "$1" || exit 2; shift; shopt -s globstar nullglob; IFS=
        for f in $@; do [[ $f == /* ]] || f=${PWD%/}/$f; [[ ! -e $f && ! -L $f ]] || printf '%s\n' "$f"; done"#;
    let (patterns, folder) = (braces::expand(&pattern)?, path.as_deref().unwrap_or("."));
    let argv = ["bash", "-c", script, "glob", folder].into_iter();
    search(call, &argv.chain(patterns.iter().map(String::as_str)).collect::<Vec<_>>()).await
}

async fn grep(
    call: &Call,
    Grep { pattern, path, glob, ignore_case }: Grep,
) -> Result<CallToolResult> {
    let mut include = Vec::new();
    for glob in glob.as_deref().map(braces::expand).transpose()?.unwrap_or_default() {
        let name = glob.trim_start_matches("**/");
        require(!name.contains('/'), "glob matches a file's own name: give its folder as path")?;
        include.push(format!("--include={name}"));
    }
    let mut argv = vec!["grep", if ignore_case { "-rnHIEi" } else { "-rnHIE" }];
    argv.extend(include.iter().map(String::as_str));
    argv.extend(["-e", &pattern, "--", path.as_deref().unwrap_or(".")]);
    search(call, &argv).await
}

async fn run_code(
    call: &Call,
    RunCode { code, language, timeout_s }: RunCode,
) -> Result<CallToolResult> {
    let code = Code::new(code, language.map(Language::from), None, None)?;
    let timeout = check_timeout(timeout_s)?;
    let cell = code.run_buffered(open(call).await?.into(), timeout).await?;
    let (mut values, mut images) = (Vec::new(), Vec::new());
    for shown in &cell.results {
        let text = |media_type: &str| {
            serde_json::from_str::<String>(shown.formats.get(media_type)?.get()).ok()
        };
        let image = |media_type| Some(ContentBlock::image(text(media_type)?.trim(), media_type));
        match image("image/png").or_else(|| image("image/jpeg")) {
            Some(image) => images.push(image),
            None => values.extend(text("text/plain")),
        }
    }
    let error = cell.error.map(|error| match error.traceback.is_empty() {
        true => format!("{}: {}", error.name, error.value),
        false => error.traceback,
    });
    let (succeeded, late) =
        (error.is_none() && !cell.timed_out, cell.timed_out.then_some("[timed out]"));
    let (error, late) = (error.unwrap_or_default(), late.unwrap_or_default().into());
    let mut result = say(succeeded, [cell.stdout, cell.stderr, values.join("\n"), error, late]);
    result.content.extend(images);
    Ok(result)
}
