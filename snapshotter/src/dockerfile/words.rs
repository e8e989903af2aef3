//! An instruction's arguments: flags, quotes and escapes.

use std::collections::HashSet;

use crate::Invalid;
use crate::variables::{Expandable, is_name_start, split_name};

/// An argument with its quotes removed, and its variables still to expand.
#[derive(Default)]
pub struct Word {
    pub text: Expandable,
    pub variables: HashSet<String>,
}

/// Splits at white space outside quotes and braces.
pub fn split(text: &str, escape: char) -> Result<Vec<Word>, Invalid> {
    let (mut words, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        words.push(read(&mut rest, escape, true)?);
        rest = rest.trim_start();
    }
    Ok(words)
}

/// Reads all of `text` as one word.
pub fn whole(mut text: &str, escape: char) -> Result<String, Invalid> {
    Ok(read(&mut text, escape, false)?.text.0)
}

fn read(rest: &mut &str, escape: char, ends_at_space: bool) -> Result<Word, Invalid> {
    let (mut word, mut quote, mut braces) = (Word::default(), None, 0);
    let take = |rest: &mut &str| rest.chars().next().inspect(|c| *rest = &rest[c.len_utf8()..]);
    while let Some(c) = take(rest) {
        match (c, quote) {
            (_, Some(open)) if c == open => quote = None,
            (_, Some('\'')) => word.text.push_plain(c),
            ('"' | '\'', None) => quote = Some(c),
            _ if c == escape && (quote.is_none() || rest.starts_with(['"', '$', escape])) => {
                take(rest).into_iter().for_each(|c| word.text.push_plain(c));
            }
            ('$', _) if rest.starts_with('{') => {
                word.variables.insert(split_name(&rest[1..]).0.into());
                word.text.push_dollar("$");
                braces += 1;
            }
            ('$', _) if rest.starts_with(is_name_start) => {
                let name;
                (name, *rest) = split_name(rest);
                word.variables.insert(name.into());
                // Braces keep the name apart from what follows a quote.
                word.text.push_dollar(&format!("${{{name}}}"));
            }
            (_, None) if c.is_whitespace() && ends_at_space && braces == 0 => break,
            _ => {
                braces -= usize::from(c == '}' && braces > 0);
                word.text.push_plain(c);
            }
        }
    }
    match quote {
        Some(quote) => Err(Invalid(format!("a {quote} is not closed"))),
        None => Ok(word),
    }
}

/// Takes the leading `--name=value` flags off `rest`.
pub fn flags<'a>(rest: &mut &'a str) -> Vec<(&'a str, &'a str)> {
    let mut flags = Vec::new();
    while rest.starts_with("--") {
        let (flag, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
        *rest = after.trim_start();
    }
    flags
}

/// The JSON form of an instruction's arguments.
pub fn list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}

/// A shell command that runs exactly these arguments.
pub fn command(arguments: &[String]) -> String {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "_-./:,+@".contains(c);
    let quote = |word: &String| match !word.is_empty() && word.chars().all(is_safe) {
        true => word.clone(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    arguments.iter().map(quote).collect::<Vec<_>>().join(" ")
}
