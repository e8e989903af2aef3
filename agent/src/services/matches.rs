//! Finding the files that globs name.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use glob::Pattern;
use simmer_protocol::services::{MAX_MATCHES, Match};
use simmer_protocol::{Failure, names};

use crate::failure::Result;

pub fn find(folder: &str, patterns: &[String]) -> Result<Vec<Match>> {
    let mut found = BTreeMap::new();
    for pattern in patterns {
        let start = if pattern.starts_with('/') { "" } else { folder };
        let paths =
            glob::glob(&format!("{}/{}", Pattern::escape(start), pattern.trim_start_matches('/')));
        let paths =
            paths.map_err(|error| Failure::invalid(format!("{pattern:?}: {}", error.msg)))?;
        for path in paths.flatten() {
            let Some(file) = path.metadata().ok().filter(|it| it.is_file()) else { continue };
            let shown = path.strip_prefix(start).unwrap_or(&path);
            let dot = if pattern.starts_with("./") { "./" } else { "" };
            let shown = names::to_text(shown);
            found.insert(format!("{dot}{shown}"), (file.mode() & 0o777, file.len()));
            if found.len() > MAX_MATCHES {
                break;
            }
        }
    }
    let all = found.into_iter().map(|(path, (mode, size))| Match { path, mode, size });
    Ok(all.take(MAX_MATCHES + 1).collect())
}
