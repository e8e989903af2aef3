//! An instruction's arguments: flags, quotes and escapes.

use crate::Invalid;
use crate::variables::{Expandable, check_expansion, is_name_start, split_name};

/// Splits at white space outside quotes and braces. Quotes go, and variables are still to expand.
pub fn split(text: &str, escape: char) -> Result<Vec<String>, Invalid> {
    let (mut words, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        words.push(read(&mut rest, escape, true)?);
        rest = rest.trim_start();
    }
    Ok(words)
}

/// Reads all of `text` as one word.
pub fn whole(mut text: &str, escape: char) -> Result<String, Invalid> {
    read(&mut text, escape, false)
}

fn read(rest: &mut &str, escape: char, ends_at_space: bool) -> Result<String, Invalid> {
    let (mut word, mut quote, mut braces) = (Expandable::default(), None, 0);
    let take = |rest: &mut &str| rest.chars().next().inspect(|c| *rest = &rest[c.len_utf8()..]);
    while let Some(c) = take(rest) {
        match (c, quote) {
            (_, Some(open)) if c == open => quote = None,
            (_, Some('\'')) => word.push_plain(c),
            ('"' | '\'', None) => quote = Some(c),
            // A pattern keeps its own escapes.
            _ if c == escape && braces > 0 && rest.starts_with(['*', '?', '/']) => {
                word.push_plain('\\')
            }
            _ if c == escape && (quote.is_none() || rest.starts_with(['"', '$', escape])) => {
                if let Some(c) = take(rest) {
                    word.push_plain(c);
                }
            }
            ('$', _) if rest.starts_with('{') => {
                word.push_dollar("$");
                braces += 1;
            }
            ('$', _) if rest.starts_with(is_name_start) => {
                let name;
                (name, *rest) = split_name(rest);
                // Braces keep the name apart from what follows a quote.
                word.push_dollar(&format!("${{{name}}}"));
            }
            (_, None) if c.is_whitespace() && ends_at_space && braces == 0 => break,
            _ => {
                braces -= usize::from(c == '}' && braces > 0);
                word.push_plain(c);
            }
        }
    }
    match quote {
        Some(quote) => Err(Invalid(format!("a {quote} is not closed"))),
        None => check_expansion(&word.0).map(|()| word.0),
    }
}

/// Takes the leading `--name=value` flags off `rest`.
pub fn flags<'a>(
    rest: &mut &'a str,
    escape: char,
) -> Result<Vec<(&'a str, Option<String>)>, Invalid> {
    let mut flags = Vec::new();
    while rest.starts_with("--") {
        let name;
        (name, *rest) =
            rest.split_at(rest.find(|c: char| c == '=' || c.is_whitespace()).unwrap_or(rest.len()));
        let has_value = rest.strip_prefix('=').inspect(|after| *rest = after).is_some();
        flags.push((name, has_value.then(|| read(rest, escape, true)).transpose()?));
        *rest = rest.trim_start();
    }
    Ok(flags)
}

/// The JSON form of an instruction's arguments.
pub fn list(text: &str) -> Option<Vec<String>> {
    serde_json::from_str(text).ok()
}
