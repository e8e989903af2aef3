//! References to variables in a build's steps.

use simmer_protocol::Env;

use crate::Invalid;

const MAX_OUTPUT: usize = 127 << 10;

pub fn is_name_start(c: char) -> bool {
    c.is_ascii_alphabetic() || c == '_'
}

/// Splits the variable's name, if any, off the front.
pub fn split_name(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !is_name_start(c) && !c.is_ascii_digit()).unwrap_or(text.len());
    text.split_at(if text.starts_with(is_name_start) { end } else { 0 })
}

/// Replaces `$A`, `${A}`, `${A:-x}` and `${A:+x}`, the last two also without the colon.
///
/// Backslashes are special only just before a `$`. There each pair stands for one, and an odd
/// one makes the `$` plain.
pub fn expand(text: &str, env: &Env) -> Result<String, Invalid> {
    let fault = |cause: &str| {
        Invalid(format!("cannot expand {:?}: {cause}", &text[..text.floor_char_boundary(100)]))
    };
    let (mut output, mut rest) = (String::new(), text);
    // For each open brace, whether the text around it is in use.
    let (mut outer, mut in_use) = (Vec::new(), true);
    while let Some(first) = rest.chars().next() {
        let (whole, was_in_use) = (rest, in_use);
        rest = &rest[first.len_utf8()..];
        let piece = match first {
            '\\' => {
                rest = rest.trim_start_matches('\\');
                let count = whole.len() - rest.len();
                match rest.strip_prefix('$') {
                    None => &whole[..count],
                    Some(_) if count % 2 == 0 => &whole[..count / 2],
                    Some(after) => {
                        rest = after;
                        &whole[count - count / 2..=count]
                    }
                }
            }
            '$' if rest.starts_with('{') => {
                let (name, after) = split_name(&rest[1..]);
                let value = env.get(name).map(String::as_str);
                let (colon, after) = after.strip_prefix(':').map_or((false, after), |a| (true, a));
                let is_set = value.is_some_and(|value| !(colon && value.is_empty()));
                let operator =
                    after.chars().next().ok_or_else(|| fault("a brace is not closed"))?;
                match operator {
                    '}' if !name.is_empty() && !colon => {}
                    '-' | '+' if !name.is_empty() => {
                        outer.push(in_use);
                        in_use &= is_set == (operator == '+');
                    }
                    _ => return Err(fault("only ${A}, ${A:-x} and ${A:+x} are supported")),
                }
                rest = &after[1..];
                value.filter(|_| operator != '+').unwrap_or_default()
            }
            '$' if rest.starts_with(is_name_start) => {
                let name;
                (name, rest) = split_name(rest);
                env.get(name).map_or("", String::as_str)
            }
            '}' if !outer.is_empty() => {
                in_use = outer.pop() == Some(true);
                ""
            }
            _ => &whole[..first.len_utf8()],
        };
        if was_in_use {
            output.push_str(piece);
        }
        if output.len() > MAX_OUTPUT {
            return Err(fault("the result is larger than 127 KiB"));
        }
    }
    if outer.is_empty() { Ok(output) } else { Err(fault("a brace is not closed")) }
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
        for text in ["${", "${}", "${A:-x", "${A%x}", "${A:}", &"$A".repeat(70_000)] {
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
