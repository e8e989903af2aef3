//! Finding the paths that a source with wildcards stands for.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::Pattern;

/// Links that lead in a circle would otherwise give paths without end.
const MAX_VISITED: usize = 2_000_000;

#[derive(Default)]
struct Search {
    visited: usize,
}

impl Search {
    fn count(&mut self) -> Result<()> {
        self.visited += 1;
        ensure!(self.visited <= MAX_VISITED, "it looks at more than 2,000,000 files");
        Ok(())
    }

    /// Gives each entry, and whether it is a folder and no link to one.
    fn entries(&mut self, folder: &Path) -> Result<Vec<(PathBuf, bool)>> {
        self.count()?;
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let describe = |it: fs::DirEntry| (it.path(), it.file_type().is_ok_and(|it| it.is_dir()));
        entries.map(|entry| self.count().map(|()| describe(entry))).collect()
    }

    fn with_subfolders(&mut self, mut all: BTreeSet<PathBuf>) -> Result<BTreeSet<PathBuf>> {
        let mut waiting: Vec<_> = all.iter().cloned().collect();
        while let Some(folder) = waiting.pop() {
            for (path, is_folder) in self.entries(&folder)? {
                if is_folder && all.insert(path.clone()) {
                    waiting.push(path);
                }
            }
        }
        Ok(all)
    }

    fn children(&mut self, folders: BTreeSet<PathBuf>, part: &str) -> Result<BTreeSet<PathBuf>> {
        let mut letters: Vec<_> = part.replace("[^", "[!").chars().collect();
        letters.dedup_by(|a, b| [*a, *b] == ['*'; 2]);
        let pattern = Pattern::new(&String::from_iter(letters))?;
        let is_wanted = |path: &PathBuf| {
            path.file_name().is_some_and(|name| pattern.matches(&name.to_string_lossy()))
        };
        let mut found = BTreeSet::new();
        for folder in folders {
            found.extend(self.entries(&folder)?.into_iter().map(|it| it.0).filter(is_wanted));
        }
        Ok(found)
    }
}

/// `**` stands for any depth of folders if `may_descend`, and then follows no link. Otherwise it is `*`.
pub fn find(root: &Path, pattern: &str, may_descend: bool) -> Result<Vec<PathBuf>> {
    let (mut search, mut found) = (Search::default(), BTreeSet::from([root.to_owned()]));
    let mut parts = pattern.split('/').filter(|part| !part.is_empty()).peekable();
    while let Some(part) = parts.next() {
        let next = match part == "**" && may_descend && parts.peek().is_some() {
            true => search.with_subfolders(found),
            false => search.children(found, part),
        };
        found = next.with_context(|| format!("cannot use the pattern {pattern:?}"))?;
    }
    Ok(found.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_in_a_circle_are_not_descended() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("a/b")).unwrap();
        for file in ["x.txt", "a/b/x.txt", "a/.y.md"] {
            fs::write(root.path().join(file), "").unwrap();
        }
        for link in ["up", "round"] {
            std::os::unix::fs::symlink(".", root.path().join(link)).unwrap();
        }
        for (pattern, may_descend, expected) in [
            ("/**/x.txt", true, "a/b/x.txt x.txt"),
            ("/**/**/*.md", true, "a/.y.md"),
            ("/a/**", true, "a/.y.md a/b"),
            ("/a/**/[^y].txt", false, "a/b/x.txt"),
            ("/up/x.*", false, "up/x.txt"),
            ("/none/*", false, ""),
        ] {
            let found = find(root.path(), pattern, may_descend).unwrap();
            let name = |path: &PathBuf| path.strip_prefix(&root).unwrap().display().to_string();
            assert_eq!(found.iter().map(name).collect::<Vec<_>>().join(" "), expected, "{pattern}");
        }
    }
}
