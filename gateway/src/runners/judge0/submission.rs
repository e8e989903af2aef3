//! A submission: reading one as Judge0 validates it, and keeping it.

use std::collections::BTreeMap;

use base64::prelude::*;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use simmer_judge::Caller;
use simmer_runtime::agent::File;
use simmer_runtime::blocking;

use super::archive;
use super::languages::{self, PROJECT};
use crate::bounded::Map;
use crate::call::Call;
use crate::error::{ApiError, Code, Result};
use crate::exec::input::decode_base64;

pub const MAX_BATCH: usize = 20;
const MAX_WORDS: usize = 512;
pub const FLAGS: [&str; 4] = [
    "redirect_stderr_to_stdout",
    "enable_network",
    "enable_per_process_and_thread_time_limit",
    "enable_per_process_and_thread_memory_limit",
];

pub struct Number {
    pub name: &'static str,
    least: f64,
    pub default: f64,
    pub most: f64,
}

const fn number(name: &'static str, least: f64, default: f64, most: f64) -> Number {
    Number { name, least, default, most }
}

pub const NUMBERS: [Number; 8] = [
    number("cpu_time_limit", 0.0, 5.0, 15.0),
    number("cpu_extra_time", 0.0, 1.0, 5.0),
    number("wall_time_limit", 1.0, 10.0, 20.0),
    number("memory_limit", 2048.0, 128_000.0, 512_000.0),
    number("stack_limit", 0.0, 64_000.0, 128_000.0),
    number("max_processes_and_or_threads", 0.0, 60.0, 120.0),
    number("max_file_size", 0.0, 1024.0, 4096.0),
    number("number_of_runs", 1.0, 1.0, 20.0),
];

impl Number {
    pub fn is_time(&self) -> bool {
        self.name.contains("time")
    }
}

/// A body's fields. Each is parsed only when it is read, so one that is unknown costs nothing.
pub type Given = Map<Box<serde_json::value::RawValue>, 64>;

/// This has what is wrong with each field.
pub type Faults = BTreeMap<&'static str, Vec<String>>;

/// This is how one is stored. Its four texts of any length are in base64.
#[derive(Serialize, Deserialize)]
pub struct Submission {
    pub language_id: u32,
    pub language_name: String,
    pub source_code: Option<String>,
    pub stdin: Option<String>,
    pub expected_output: Option<String>,
    pub additional_files: Option<String>,
    pub compiler_options: Option<String>,
    pub command_line_arguments: Option<String>,
    pub callback_url: Option<String>,
    pub numbers: BTreeMap<String, f64>,
    /// These are the names of those that are true.
    pub flags: Vec<String>,
}

struct Reader<'a> {
    given: &'a Given,
    faults: Faults,
}

impl Reader<'_> {
    fn fault<T>(&mut self, field: &'static str, text: impl Into<String>) -> Option<T> {
        self.faults.entry(field).or_default().push(text.into());
        None
    }

    /// Numbers and booleans come as text too, and the other way round.
    fn text(&mut self, field: &'static str) -> Option<String> {
        let raw = self.given.0.iter().rfind(|(name, _)| name == field)?.1.get();
        match (!raw.starts_with(['[', '{'])).then(|| serde_json::from_str(raw)) {
            Some(Ok(Value::Null)) => None,
            Some(Ok(Value::String(text))) => Some(text),
            Some(Ok(_)) => Some(raw.into()),
            _ => self.fault(field, "is invalid"),
        }
    }

    fn bytes(&mut self, field: &'static str, is_base64: bool) -> Option<String> {
        let text = self.text(field)?;
        match if is_base64 { decode_base64(&text) } else { Ok(text.into()) } {
            Ok(bytes) => Some(BASE64_STANDARD.encode(bytes)),
            Err(_) => self.fault(field, "is not base64"),
        }
    }

    fn words(&mut self, field: &'static str) -> Option<String> {
        match self.text(field).filter(|text| !text.trim().is_empty())? {
            text if text.chars().count() > MAX_WORDS => {
                self.fault(field, "is too long (maximum is 512 characters)")
            }
            text if text.contains('\0') || split(&text).is_none() => {
                self.fault(field, "has a quote that is not closed, or a NUL")
            }
            text => Some(text),
        }
    }

    fn number(&mut self, &Number { name, least, most, .. }: &Number) -> Option<f64> {
        match self.text(name).filter(|text| !text.is_empty())?.trim().parse::<f64>() {
            Ok(value) if value < least => {
                self.fault(name, format!("must be greater than or equal to {least}"))
            }
            Ok(value) if value > most => {
                self.fault(name, format!("must be less than or equal to {most}"))
            }
            Ok(value) if value.is_finite() => Some(value),
            _ => self.fault(name, "is not a number"),
        }
    }
}

/// Judge0 drops what a shell would act on, and has the shell split the rest.
fn split(text: &str) -> Option<Vec<String>> {
    shlex::split(&text.replace(['$', '&', ';', '<', '>', '|', '`'], ""))
}

pub fn words(text: &Option<String>) -> Vec<String> {
    text.as_deref().and_then(split).unwrap_or_default()
}

pub fn decoded(digits: &Option<String>) -> Option<Bytes> {
    digits.as_deref().map(|digits| BASE64_STANDARD.decode(digits).unwrap_or_default().into())
}

/// An error that the request caused is its field's fault. Any other is the call's.
fn blame<T>(checked: simmer_common::Result<T>) -> Result<std::result::Result<T, String>> {
    match checked.map_err(ApiError::from) {
        Err(error) if error.code != Code::BadRequest => Err(error),
        checked => Ok(checked.map_err(|error| error.message)),
    }
}

impl Submission {
    pub async fn read(
        call: &Call,
        caller: &Caller,
        given: &Given,
        is_base64: bool,
    ) -> Result<std::result::Result<Self, Faults>> {
        let (runner, mut reader) = (&call.app.runner, Reader { given, faults: Faults::new() });
        let named = reader.text("language_id");
        let mut this = Self {
            language_id: named.as_ref().and_then(|text| text.trim().parse().ok()).unwrap_or(0),
            language_name: String::new(),
            source_code: reader.bytes("source_code", is_base64).filter(|it| !it.is_empty()),
            stdin: reader.bytes("stdin", is_base64),
            expected_output: reader.bytes("expected_output", is_base64),
            additional_files: reader.bytes("additional_files", true).filter(|it| !it.is_empty()),
            compiler_options: reader.words("compiler_options"),
            command_line_arguments: reader.words("command_line_arguments"),
            callback_url: reader.text("callback_url").filter(|it| !it.is_empty()),
            numbers: NUMBERS
                .iter()
                .map(|it| (it.name.into(), reader.number(it).unwrap_or(it.default)))
                .collect(),
            flags: FLAGS
                .into_iter()
                .filter(|flag| matches!(reader.text(flag).as_deref(), Some("true" | "1")))
                .map(String::from)
                .collect(),
        };
        let (is_project, mut faults) = (this.language_id == PROJECT, reader.faults);
        let mut fault = |field, text: &str| faults.entry(field).or_default().push(text.into());
        match (named, languages::find(caller, this.language_id)) {
            (None, _) => fault("language_id", "can't be blank"),
            (Some(id), None) => {
                fault("language_id", &format!("language with id {id:.20} doesn't exist"))
            }
            (_, Some(language)) => {
                match blame(runner.toolchains.require(caller, &language).await)? {
                    Ok(version) => {
                        this.language_name = languages::title(this.language_id, &version)
                    }
                    Err(cause) => fault("language_id", &cause),
                }
                if this.compiler_options.is_some() && language.spec.build.is_none() {
                    fault(
                        "compiler_options",
                        "setting compiler options is only allowed for compiled languages",
                    );
                }
            }
        }
        if this.source_code.is_some() == is_project {
            fault("source_code", if is_project { "must be blank" } else { "can't be blank" });
        }
        if this.has("enable_network") {
            fault("enable_network", "this option cannot be enabled");
        }
        match this.files().await {
            Ok(files) if is_project && script(&files, "run").is_none() => {
                fault("additional_files", "must have a script named run")
            }
            Ok(_) => {}
            Err(error) => fault("additional_files", &format!("{error:#}")),
        }
        if let Some(url) = &this.callback_url
            && let Err(cause) = blame(runner.jobs.check_callback(url).await)?
        {
            fault("callback_url", &cause);
        }
        Ok(if faults.is_empty() { Ok(this) } else { Err(faults) })
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|it| it == flag)
    }

    pub async fn files(&self) -> anyhow::Result<Vec<File>> {
        let Some(zip) = decoded(&self.additional_files) else { return Ok(Vec::new()) };
        // A small zip can hold 64 MiB, so the bound on bodies does not bound this.
        static UNPACKING: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(4);
        let turn = UNPACKING.acquire().await?;
        blocking(move || archive::unpack(zip).inspect(move |_| drop(turn))).await
    }
}

/// Finds a project's script, which may have `.sh` after its name.
pub fn script<'a>(files: &'a [File], name: &str) -> Option<&'a str> {
    files
        .iter()
        .map(|file| &*file.path)
        .filter(|path| path.strip_suffix(".sh").unwrap_or(path) == name)
        .min()
}
