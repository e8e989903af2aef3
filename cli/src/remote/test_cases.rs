//! Test cases as problem setters keep them: `NAME.in` beside `NAME.ans` or `NAME.out`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use serde_json::{Value, json};

const MAX_DEPTH: usize = 8;

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|ending| endings.iter().any(|it| ending.eq_ignore_ascii_case(it)))
}

/// Pads each number, so that case 2 comes before case 10.
fn in_order(path: &Path) -> Vec<String> {
    let name = path.to_string_lossy().into_owned().into_bytes();
    let runs =
        name.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(String::from_utf8_lossy);
    runs.map(|run| {
        if run.starts_with(|c: char| c.is_ascii_digit()) {
            format!("{run:0>20}")
        } else {
            run.into()
        }
    })
    .collect()
}

fn files_in(folder: &Path, depth: usize, all: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(depth < MAX_DEPTH, "{folder:?} is more than {MAX_DEPTH} folders deep");
    for entry in fs::read_dir(folder).with_context(|| format!("cannot read {folder:?}"))? {
        let entry = entry?;
        // macOS leaves a hidden twin beside each file of an archive.
        match entry.path() {
            _ if entry.file_name().as_encoded_bytes().starts_with(b".") => {}
            path if path.is_dir() => files_in(&path, depth + 1, all)?,
            path => all.push(path),
        }
    }
    Ok(())
}

/// Text loses what only its editor has put there. Any other file is sent as it is.
fn content(path: &Path) -> Result<Value> {
    Ok(match String::from_utf8(fs::read(path).with_context(|| format!("cannot read {path:?}"))?) {
        Ok(text) if text.contains('\0') => json!({"base64": BASE64_STANDARD.encode(text)}),
        Ok(text) => text.trim_start_matches('\u{feff}').replace("\r\n", "\n").into(),
        Err(other) if matches!(other.as_bytes(), [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => {
            bail!("{path:?} is UTF-16: save it as UTF-8")
        }
        Err(other) => json!({"base64": BASE64_STANDARD.encode(other.as_bytes())}),
    })
}

/// Gives each case's name, and the case as a request has it.
pub fn read(folder: &Path, needs_answers: bool) -> Result<Vec<(String, Value)>> {
    let mut all = Vec::new();
    files_in(folder, 0, &mut all)?;
    all.sort_by_cached_key(|path| in_order(path));
    let answers = all.iter().filter(|path| has_ending(path, &["ans", "out"])).rev();
    let answers: std::collections::HashMap<_, _> =
        answers.map(|path| (path.with_extension(""), path)).collect();
    let case = |input: &PathBuf| {
        let stem = input.with_extension("");
        let answer = answers.get(&stem).map(|path| content(path)).transpose()?;
        ensure!(answer.is_some() || !needs_answers, "{input:?} has no .ans or .out beside it");
        let name = stem.strip_prefix(folder)?.to_string_lossy().replace(char::is_control, "?");
        Ok((name, json!({"stdin": content(input)?, "expected": answer})))
    };
    let cases = all
        .iter()
        .filter(|path| has_ending(path, &["in"]))
        .map(case)
        .collect::<Result<Vec<_>>>()?;
    ensure!(!cases.is_empty(), "{folder:?} has no file that ends in .in");
    Ok(cases)
}
