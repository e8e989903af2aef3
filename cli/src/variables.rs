//! Variables from flags and `.env` files.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use simmer_protocol::Env;

use crate::config::read_text;

#[derive(clap::Args)]
#[group(skip)]
pub struct Variables {
    /// A variable for programs
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    env: Vec<(String, String)>,
    /// A file of them. Values are not expanded
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
}

pub fn parse_pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or_else(|| "expected NAME=VALUE".into())
}

impl Variables {
    pub fn read(&self) -> Result<Env> {
        let mut env = Env::new();
        for file in &self.env_file {
            env.extend(
                read_text(file)
                    .and_then(|text| parse(&text))
                    .with_context(|| format!("cannot use {file:?}"))?,
            );
        }
        env.extend(self.env.clone());
        Ok(env)
    }
}

/// Takes a quoted value, which may span lines, off the front.
fn unquote(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut value, mut rest) = (String::new(), text.chars());
    loop {
        match rest.next()? {
            end if end == quote => return Some((value, rest.as_str())),
            '\\' if quote == '"' => match rest.next()? {
                'n' => value.push('\n'),
                plain @ ('"' | '\\' | '$') => value.push(plain),
                other => value.extend(['\\', other]),
            },
            other => value.push(other),
        }
    }
}

/// Errors give a line's number and never its text, which may hold a key.
fn parse(text: &str) -> Result<Env> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (mut env, mut rest) = (Env::new(), text.trim_start());
    let first_line = |text: &'_ str| text.find('\n').unwrap_or(text.len());
    while !rest.is_empty() {
        let (start, (line, after)) = (text.len() - rest.len(), rest.split_at(first_line(rest)));
        let number = || text[..start].matches('\n').count() + 1;
        if line.starts_with('#') {
            rest = after.trim_start();
            continue;
        }
        let Some((name, value)) = line.split_once('=') else {
            bail!("line {} is not NAME=VALUE", number())
        };
        let (name, bare) =
            (name.strip_prefix("export ").unwrap_or(name).trim(), value.trim_start());
        let (value, after) = match bare.chars().next() {
            Some(quote @ ('"' | '\'')) => {
                let quoted = unquote(&rest[line.len() - bare.len() + 1..], quote);
                let (value, after) = quoted
                    .with_context(|| format!("the quote on line {} is not closed", number()))?;
                let (trailing, after) = after.split_at(first_line(after));
                if !matches!(trailing.trim().chars().next(), None | Some('#')) {
                    bail!("the value on line {} goes on after its quote", number());
                }
                (value, after)
            }
            _ => {
                let comment = [" #", "\t#"].iter().filter_map(|mark| value.find(mark)).min();
                (value[..comment.unwrap_or(value.len())].trim().into(), after)
            }
        };
        env.insert(name.into(), value);
        rest = after.trim_start();
    }
    Ok(env)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text =
            "# note\n\nexport A = one two # why\nB='x # \\n'\nC=\"a\nb\\n\\\"\" # c\nD=\nE=a#b=$A";
        let expected =
            [("A", "one two"), ("B", "x # \\n"), ("C", "a\nb\n\""), ("D", ""), ("E", "a#b=$A")];
        for text in [text.into(), text.replace('\n', "\r\n")] {
            assert_eq!(parse(&text).unwrap(), expected.map(|(k, v)| (k.into(), v.into())).into());
        }
    }

    #[test]
    fn a_mistake_is_given_by_line_and_not_quoted() {
        assert_eq!(parse("A=1\nhunter2").unwrap_err().to_string(), "line 2 is not NAME=VALUE");
        assert_eq!(parse("\n\nA='x").unwrap_err().to_string(), "the quote on line 3 is not closed");
    }
}
