//! Piston's names for languages.

use axum::Json;
use serde::Serialize;

use crate::call::Call;
use crate::error::Result;
use crate::runners::shared::caller;

/// Each has our name, and then Piston's with its aliases. Any other language goes by ours.
const NAMES: &[(&str, &[&str])] = &[
    ("python", &["python", "py", "py3", "python3"]),
    ("javascript", &["javascript", "js", "node-js", "node-javascript"]),
    ("typescript", &["typescript", "ts", "node-ts", "tsc"]),
    ("c", &["c", "gcc"]),
    ("cpp", &["c++", "cpp", "g++"]),
    ("go", &["go", "golang"]),
    ("rust", &["rust", "rs"]),
    ("bash", &["bash", "sh"]),
    ("ruby", &["ruby", "rb", "ruby3"]),
    ("perl", &["perl", "pl"]),
    ("r", &["rscript", "r"]),
    ("csharp", &["csharp", "c#", "cs", "mono"]),
    ("sql", &["sqlite3", "sqlite", "sql"]),
];

pub fn ours(theirs: &str) -> &str {
    NAMES.iter().find(|(_, names)| names.contains(&theirs)).map_or(theirs, |(ours, _)| ours)
}

/// Gives its name, and its aliases.
pub fn theirs(ours: &str) -> (&str, &'static [&'static str]) {
    NAMES
        .iter()
        .find(|(name, _)| *name == ours)
        .map_or((ours, &[]), |(_, names)| (names[0], &names[1..]))
}

#[derive(Serialize)]
pub struct Runtime {
    language: String,
    version: String,
    aliases: &'static [&'static str],
}

pub async fn list(call: Call) -> Result<Json<Vec<Runtime>>> {
    let mut all = Vec::new();
    for (language, version) in call.app.runner.toolchains.list(&caller(&call).await?).await? {
        let (name, aliases) = theirs(&language.name);
        all.push(Runtime { language: name.into(), version, aliases });
    }
    Ok(Json(all))
}
