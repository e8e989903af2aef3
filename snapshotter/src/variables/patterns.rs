//! Cutting and replacing parts of a value, by patterns with `*` and `?`.

use super::{MAX_OUTPUT, TOO_LARGE};

/// This limit is for all the patterns of one text. A match can take the product of both lengths.
const MAX_WORK: usize = 4_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Any,
    One,
    Plain(char),
}

fn parts(pattern: &str) -> Vec<Part> {
    let (mut chars, mut parts) = (pattern.chars(), Vec::new());
    while let Some(next) = chars.next() {
        parts.push(match next {
            '*' => Part::Any,
            '?' => Part::One,
            '\\' => Part::Plain(chars.next().unwrap_or('\\')),
            other => Part::Plain(other),
        });
    }
    parts
}

#[derive(Default)]
pub struct Patterns {
    work: usize,
}

impl Patterns {
    /// The lengths in bytes of the starts of `text` that match, shortest first.
    fn starts(
        &mut self,
        parts: &[Part],
        mut text: impl Iterator<Item = char>,
    ) -> Result<Vec<usize>, String> {
        // Which numbers of parts the text so far can have used up.
        let (mut reached, mut length, mut found) = (vec![false; parts.len() + 1], 0, Vec::new());
        reached[0] = true;
        while reached.contains(&true) {
            self.work += reached.len();
            if self.work > MAX_WORK {
                return Err("its patterns take too long to match".into());
            }
            for (at, part) in parts.iter().enumerate() {
                reached[at + 1] |= reached[at] && *part == Part::Any;
            }
            found.extend(std::mem::take(&mut reached[parts.len()]).then_some(length));
            let Some(next) = text.next() else { break };
            length += next.len_utf8();
            for (at, part) in parts.iter().enumerate().rev() {
                reached[at + 1] |= reached[at] && [Part::One, Part::Plain(next)].contains(part);
                reached[at] &= *part == Part::Any;
            }
        }
        Ok(found)
    }

    pub fn strip(
        &mut self,
        value: &str,
        pattern: &str,
        from_end: bool,
        most: bool,
    ) -> Result<String, String> {
        let (mut parts, pick) = (parts(pattern), |all: Vec<usize>| {
            if most { all.last() } else { all.first() }.copied().unwrap_or(0)
        });
        if !from_end {
            return Ok(value[pick(self.starts(&parts, value.chars())?)..].into());
        }
        parts.reverse();
        Ok(value[..value.len() - pick(self.starts(&parts, value.chars().rev())?)].into())
    }

    pub fn replace(
        &mut self,
        value: &str,
        pattern: &str,
        by: &str,
        all: bool,
    ) -> Result<String, String> {
        let (parts, mut rest, mut output) = (parts(pattern), value, String::new());
        while let Some(first) = rest.chars().next() {
            match self.starts(&parts, rest.chars())?.pop().filter(|length| *length > 0) {
                Some(length) if !all => return Ok(output + by + &rest[length..]),
                Some(length) => (output, rest) = (output + by, &rest[length..]),
                None => {
                    output.push(first);
                    rest = &rest[first.len_utf8()..];
                }
            }
            if output.len() > MAX_OUTPUT {
                return Err(TOO_LARGE.into());
            }
        }
        Ok(output)
    }
}
