//! A file of code, and the language that its name gives away.

use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::*;
use serde_json::{Map, Value, json};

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
pub fn read(path: &Path, language: Option<&str>) -> Result<Value> {
    let ending = path.extension().and_then(|it| it.to_str()).unwrap_or_default().to_lowercase();
    let by_ending =
        || ENDINGS.iter().find(|(_, endings)| endings.contains(&&*ending)).map(|it| it.0);
    let language = language.or_else(by_ending).with_context(|| {
        format!("cannot tell the language of {path:?}: give it a usual ending, or give --language")
    })?;
    Ok(json!({"language": language, "code": text(path)?}))
}

/// This is `read` with the headers that lie beside the file, such as `testlib.h`.
pub fn read_checker(path: &Path) -> Result<Value> {
    let (mut checker, mut headers) = (read(path, None)?, Map::new());
    if checker["language"] == "c" || checker["language"] == "cpp" {
        for entry in std::fs::read_dir(std::path::absolute(path)?.with_file_name(""))? {
            let (name, path) = entry.map(|it| (it.file_name(), it.path()))?;
            if path.extension().is_some_and(|it| it == "h" || it == "hpp")
                && !name.as_encoded_bytes().starts_with(b".")
            {
                let content =
                    std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
                let content = json!({"base64": BASE64_STANDARD.encode(content)});
                headers.insert(name.to_string_lossy().into(), content);
            }
        }
    }
    checker["files"] = headers.into();
    Ok(checker)
}

fn text(path: &Path) -> Result<String> {
    let text = config::read_text(path).with_context(|| format!("cannot read {path:?}"))?;
    Ok(text.replace("\r\n", "\n"))
}
