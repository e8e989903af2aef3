//! Packing a folder as a build's context.

use std::fs::{self, File};
use std::io::{BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};

use crate::config::read_text;

/// The lines of a `.dockerignore`: whether each leaves out or brings back, and what.
struct Ignored(Vec<(bool, Pattern)>);

impl Ignored {
    fn parse(text: &str) -> Result<Self> {
        let lines =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let rule = |line: &str| {
            let pattern = line.trim_start_matches('!').trim_start_matches("./").trim_matches('/');
            // Docker also takes `**.log`.
            let pattern =
                Pattern::new(pattern).or_else(|_| Pattern::new(&pattern.replace("**", "**/*")));
            Ok((
                !line.starts_with('!'),
                pattern.with_context(|| format!("in .dockerignore: {line:?}"))?,
            ))
        };
        lines.map(rule).collect::<Result<_>>().map(Self)
    }

    /// The last line that matches the path, or a folder that it is in, decides.
    fn has(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let mut names = path.ancestors().collect::<Vec<_>>();
        names.pop();
        let matches = |(_, pattern): &&(bool, Pattern)| {
            names.iter().any(|name| pattern.matches_path_with(name, options))
        };
        self.0.iter().rfind(matches).is_some_and(|(leaves_out, _)| *leaves_out)
    }
}

/// A tar archive, at its start.
pub fn pack(folder: &Path) -> Result<File> {
    let list = folder.join(".dockerignore");
    let ignored = Ignored::parse(&if list.exists() { read_text(&list)? } else { String::new() })?;
    let has_exceptions = ignored.0.iter().any(|(leaves_out, _)| !leaves_out);
    let mut file = tempfile::tempfile()?;
    let mut archive = tar::Builder::new(BufWriter::new(&file));
    archive.follow_symlinks(false);
    let mut folders = vec![PathBuf::new()];
    while let Some(inner) = folders.pop() {
        for entry in fs::read_dir(folder.join(&inner))? {
            let entry = entry?;
            let (name, kind) = (inner.join(entry.file_name()), entry.file_type()?);
            let is_wanted = !ignored.has(&name);
            if is_wanted && (kind.is_dir() || kind.is_file() || kind.is_symlink()) {
                archive
                    .append_path_with_name(entry.path(), &name)
                    .with_context(|| format!("cannot read {name:?}"))?;
            }
            folders.extend((kind.is_dir() && (is_wanted || has_exceptions)).then_some(name));
        }
    }
    archive.into_inner()?.flush()?;
    file.rewind()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_line_decides() {
        let ignored =
            Ignored::parse("# note\r\n/target/\r\n*.md\r\n!README.md\r\n**.log\r\n").unwrap();
        let paths = ["target/a/b", "a.md", "README.md", "docs/a.md", "a/b.log", "src/target"];
        assert_eq!(
            paths.map(|path| ignored.has(Path::new(path))),
            [true, true, false, false, true, false]
        );
    }
}
