//! References to variables in a build's steps.

mod patterns;

use simmer_protocol::Env;

use self::patterns::Patterns;
use crate::Invalid;

const MAX_OUTPUT: usize = 127 << 10;
const TOO_LARGE: &str = "the result is larger than 127 KiB";
const MAX_DEPTH: usize = 32;

pub fn is_name_start(c: char) -> bool {
    c.is_ascii_alphabetic() || c == '_'
}

/// Splits the variable's name, if any, off the front.
pub fn split_name(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !is_name_start(c) && !c.is_ascii_digit()).unwrap_or(text.len());
    text.split_at(if text.starts_with(is_name_start) { end } else { 0 })
}

/// Replaces `$A`, `${A}`, and `${A…}` with any of `:-`, `:+`, `:?` (each also without the colon),
/// `#`, `##`, `%`, `%%`, `/` and `//`.
///
/// Backslashes are special only just before a `$`, and in patterns. Before a `$` each pair stands for
/// one, and an odd one makes the `$` plain.
pub fn expand(text: &str, env: &Env) -> Result<String, Invalid> {
    read_all(text, env, true)
}

/// Whether [`expand`] can read it.
pub fn check_expansion(text: &str) -> Result<(), Invalid> {
    read_all(text, &Env::new(), false).map(drop)
}

fn read_all(text: &str, env: &Env, in_use: bool) -> Result<String, Invalid> {
    let mut reader = Reader { rest: text, env, depth: 0, patterns: Patterns::default() };
    reader.until(&[], in_use).map_err(|cause| {
        Invalid(format!("cannot expand {:?}: {cause:.200}", &text[..text.floor_char_boundary(100)]))
    })
}

struct Reader<'a> {
    rest: &'a str,
    env: &'a Env,
    depth: usize,
    patterns: Patterns,
}

impl Reader<'_> {
    fn takes(&mut self, prefix: char) -> bool {
        self.rest.strip_prefix(prefix).inspect(|rest| self.rest = rest).is_some()
    }

    /// Stops before any of `ends`. Text that is not `in_use` is only checked.
    fn until(&mut self, ends: &[char], in_use: bool) -> Result<String, String> {
        let mut output = String::new();
        while let Some(first) = self.rest.chars().next().filter(|first| !ends.contains(first)) {
            let whole = self.rest;
            self.rest = &whole[first.len_utf8()..];
            match first {
                '\\' => {
                    self.rest = self.rest.trim_start_matches('\\');
                    let count = whole.len() - self.rest.len();
                    let is_odd = count % 2 == 1;
                    let is_before_dollar = self.rest.starts_with('$');
                    output.push_str(&whole[..if is_before_dollar { count / 2 } else { count }]);
                    let plain = ['$', '/'].into_iter().filter(|it| *it == '$' || ends.contains(it));
                    output.extend(plain.filter(|_| is_odd).find(|it| self.takes(*it)));
                }
                '$' if self.takes('{') => output += &self.in_braces(in_use)?,
                '$' if self.rest.starts_with(is_name_start) => {
                    let name;
                    (name, self.rest) = split_name(self.rest);
                    output += self.env.get(name).filter(|_| in_use).map_or("", String::as_str);
                }
                _ => output.push(first),
            }
            if output.len() > MAX_OUTPUT {
                return Err(TOO_LARGE.into());
            }
        }
        Ok(output)
    }

    fn in_braces(&mut self, in_use: bool) -> Result<String, String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("it nests more than {MAX_DEPTH} references"));
        }
        let name;
        (name, self.rest) = split_name(self.rest);
        let (found, has_colon) = (self.env.get(name).filter(|_| in_use), self.takes(':'));
        let value = found.map_or("", String::as_str);
        let is_set = found.is_some() && !(has_colon && value.is_empty());
        let operator = "-+?#%/".chars().find(|operator| self.takes(*operator));
        let is_doubled = operator.is_some_and(|it| "#%/".contains(it) && self.takes(it));
        let output = match (operator, has_colon) {
            _ if name.is_empty() => return Err("a reference has no name".into()),
            (None, false) => value.into(),
            (Some('-' | '?'), _) => match self.until(&['}'], in_use && !is_set)? {
                _ if is_set => value.into(),
                why if operator == Some('?') && in_use => {
                    return Err(format!("{name} is not set. {why}"));
                }
                default => default,
            },
            (Some('+'), _) => {
                Some(self.until(&['}'], in_use && is_set)?).filter(|_| is_set).unwrap_or_default()
            }
            (Some(end @ ('#' | '%')), false) => {
                let pattern = self.until(&['}'], in_use)?;
                self.patterns.strip(value, &pattern, end == '%', is_doubled)?
            }
            (Some('/'), false) => {
                let pattern = self.until(&['/', '}'], in_use)?;
                self.takes('/');
                let replacement = self.until(&['}'], in_use)?;
                self.patterns.replace(value, &pattern, &replacement, is_doubled)?
            }
            _ => return Err("a colon must be followed by -, + or ?".into()),
        };
        self.depth -= 1;
        if self.takes('}') { Ok(output) } else { Err("a brace is not closed".into()) }
    }
}

/// Text for [`expand`] in which only `$NAME` and `${NAME}` are references.
pub fn plain_but_for(name: &str, text: &str) -> String {
    let mut pieces = text.split('$');
    let mut marked = Expandable::plain(pieces.next().unwrap_or_default());
    for piece in pieces {
        let referred = match piece.strip_prefix('{').map(split_name) {
            Some((inner, rest)) if rest.starts_with('}') => inner,
            _ => split_name(piece).0,
        };
        if referred == name && !name.is_empty() {
            marked.push_dollar("$")
        } else {
            marked.push_plain('$')
        }
        marked.0.push_str(piece);
    }
    marked.0
}

/// Builds text for [`expand`].
#[derive(Default)]
pub struct Expandable(pub String);

impl Expandable {
    pub fn plain(text: &str) -> Self {
        let mut this = Self::default();
        text.chars().for_each(|c| this.push_plain(c));
        this
    }

    pub fn push_plain(&mut self, c: char) {
        if c == '$' { self.push_dollar("\\$") } else { self.0.push(c) }
    }

    /// Adds what starts with a `$`, keeping the backslashes before it plain.
    pub fn push_dollar(&mut self, text: &str) {
        let backslashes = self.0.len() - self.0.trim_end_matches('\\').len();
        self.0.extend(std::iter::repeat_n('\\', backslashes));
        self.0.push_str(text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_read_as_in_a_dockerfile() {
        let env = Env::from([("A".into(), "$1".into()), ("EMPTY".into(), String::new())]);
        for (text, expected) in [
            ("$A/${A}x/$Ax", "$1/$1x/"),
            ("${A:-x} ${EMPTY:-x} ${EMPTY-x} ${B-x}", "$1 x  x"),
            ("${A:+x} ${EMPTY:+x} ${EMPTY+x} ${B+x}", "x  x "),
            ("${B:-${A:+<$A>}}}${A:-${B:-no}}", "<$1>}$1"),
            (r"\$A \\$A \\\$A a\\b\ $ $5", r"$A \$1 \$A a\\b\ $ $5"),
        ] {
            assert_eq!(expand(text, &env).unwrap(), expected);
        }
        let version =
            Env::from([("V".into(), "3.12.1-slim-é".into()), ("P".into(), "a/b/c".into())]);
        for (text, expected) in [
            ("${V%%-*} ${V%-*} ${V%x} ${V%?}", "3.12.1 3.12.1-slim 3.12.1-slim-é 3.12.1-slim-"),
            ("${V#*.} ${V##*.} ${V:?no}", "12.1-slim-é 1-slim-é 3.12.1-slim-é"),
            (r"${V/./_} ${V//./} ${V/-*} ${P//\//-}", "3_12.1-slim-é 3121-slim-é 3.12.1 a-b-c"),
        ] {
            assert_eq!(expand(text, &version).unwrap(), expected);
        }
        for text in [
            "${",
            "${}",
            "${A:-x",
            "${A:1}",
            "${A:}",
            "${B:?why}",
            &"${A:-".repeat(9999),
            &"$A".repeat(70_000),
        ] {
            assert!(expand(text, &env).is_err());
        }
    }

    proptest::proptest! {
        #[test]
        fn plain_text_comes_back_as_it_was(text in r"[\\${}A:é+-]{0,12}") {
            let _ = expand(&text, &Env::new());
            assert_eq!(expand(&Expandable::plain(&text).0, &Env::new()).unwrap(), text);
        }
    }
}
