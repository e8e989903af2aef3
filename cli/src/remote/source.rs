//! A file of code, and the language that its name gives away.

use std::path::Path;

use anyhow::{Context, Result};

use crate::config;

const ENDINGS: &[(&str, &[&str])] = &[
    ("python", &["py"]),
    ("javascript", &["js", "cjs", "mjs"]),
    ("typescript", &["ts"]),
    ("bash", &["sh", "bash"]),
    ("c", &["c"]),
    ("cpp", &["cpp", "cc", "cxx"]),
    ("java", &["java"]),
    ("go", &["go"]),
    ("rust", &["rs"]),
    ("csharp", &["cs"]),
    ("ruby", &["rb"]),
    ("php", &["php"]),
    ("perl", &["pl"]),
    ("lua", &["lua"]),
    ("r", &["r"]),
    ("sql", &["sql"]),
];

/// Gives the language and the code, as the fields of a request.
pub fn read(path: &Path, language: Option<&str>) -> Result<serde_json::Value> {
    let ending = path.extension().and_then(|it| it.to_str()).unwrap_or_default().to_lowercase();
    let by_ending =
        || ENDINGS.iter().find(|(_, endings)| endings.contains(&&*ending)).map(|it| it.0);
    let language = language
        .or_else(by_ending)
        .with_context(|| format!("cannot tell the language of {path:?}: give --language"))?;
    let code = config::read_text(path).with_context(|| format!("cannot read {path:?}"))?;
    Ok(serde_json::json!({"language": language, "code": code.replace("\r\n", "\n")}))
}
