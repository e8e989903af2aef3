//! Brace expansion, which bash does only in a script's own text, and grep not at all.

use crate::error::{Result, require};

const MAX_PATTERN: usize = 4096;
const MAX_PATTERNS: usize = 256;

/// Gives where the first group opens, where its commas are, and where it closes. One with no comma is plain text.
fn first_group(pattern: &str) -> Option<Vec<usize>> {
    let mut open: Vec<Vec<usize>> = Vec::new();
    let mut first = None;
    for (at, mark) in pattern.match_indices(['{', ',', '}']) {
        match (mark, open.last_mut()) {
            ("{", _) => open.push(vec![at]),
            (_, Some(group)) => group.push(at),
            _ => {}
        }
        if let Some(group) = open.pop_if(|_| mark == "}").filter(|group| group.len() > 2)
            && first.as_ref().is_none_or(|first| group < *first)
        {
            first = Some(group);
        }
    }
    first
}

pub fn expand(pattern: &str) -> Result<Vec<String>> {
    require(pattern.len() <= MAX_PATTERN, "a pattern may be 4 KiB")?;
    let (mut done, mut waiting) = (Vec::new(), vec![pattern.to_owned()]);
    while let Some(pattern) = waiting.pop() {
        let Some(marks) = first_group(&pattern) else {
            done.push(pattern);
            continue;
        };
        let (before, after) = (&pattern[..marks[0]], &pattern[marks[marks.len() - 1] + 1..]);
        let choice = |ends: &[usize]| [before, &pattern[ends[0] + 1..ends[1]], after].concat();
        waiting.extend(marks.windows(2).rev().map(choice));
        require(done.len() + waiting.len() <= MAX_PATTERNS, "braces may give 256 patterns")?;
    }
    Ok(done)
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn it_gives_what_bash_does() {
        for (pattern, all) in [
            ("**/*.{js,ts}", "**/*.js **/*.ts"),
            ("{a,b{c,d}}{,é}", "a aé bc bcé bd bdé"),
            ("{a}{b,{c", "{a}{b,{c"),
            ("},{x{a,b}", "},{xa },{xb"),
        ] {
            assert_eq!(expand(pattern).ok().map(|it| it.join(" ")).as_deref(), Some(all));
        }
        assert!(expand(&"{a,b}".repeat(40)).is_err());
    }
}
