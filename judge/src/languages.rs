//! The languages of a template, and the commands that their data stands for.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use simmer_common::{Error, Result};
use simmer_protocol::Language as Interpreter;
use simmer_snapshotter::{LanguageSpec, Languages};

static SHIPPED: LazyLock<Languages> =
    LazyLock::new(|| toml::from_str(include_str!("languages.toml")).expect("a test reads them"));

/// An outline takes many times the memory of its text, so only this much is read for one.
const OUTLINED: usize = 1 << 20;
/// A command with none of these needs no shell.
const SHELL_SYNTAX: &str = "|&;<>()$`\\\"'*?[]#~\n";

#[derive(Debug, Clone)]
pub struct Language {
    pub name: String,
    pub spec: LanguageSpec,
    /// This is set if the agent runs it by itself, perhaps in an interpreter that is waiting.
    pub interpreter: Option<Interpreter>,
}

/// What a command's placeholders stand for.
pub(crate) struct Values<'a> {
    pub dir: &'a str,
    pub class: &'a str,
    pub flags: &'a [String],
    pub memory_mib: u64,
}

impl Language {
    /// `own` are the template's, which hide shipped ones of the same name.
    pub fn find(own: &Languages, name: &str) -> Result<Self> {
        let spec = own.get(name).or_else(|| SHIPPED.get(name)).ok_or_else(|| {
            let known = Self::all(own).into_iter().map(|it| it.name).collect::<Vec<_>>().join(", ");
            Error::Invalid(format!("language: {name:.64} is unknown; the template knows {known}"))
        })?;
        let interpreter = Self::interpreter_for(name).filter(|_| !own.contains_key(name));
        Ok(Self { name: name.into(), spec: spec.clone(), interpreter })
    }

    pub fn interpreter_for(name: &str) -> Option<Interpreter> {
        [Interpreter::Python, Interpreter::Javascript, Interpreter::Bash]
            .into_iter()
            .find(|it| it.name() == name)
    }

    pub fn all(own: &Languages) -> Vec<Self> {
        let names: BTreeSet<_> = SHIPPED.keys().chain(own.keys()).collect();
        names.into_iter().flat_map(|name| Self::find(own, name)).collect()
    }

    pub fn file(&self, class: &str) -> String {
        self.spec.file.replace("{class}", class.rsplit('.').next().unwrap_or(class))
    }

    /// Java must have a program's file named after its public class, and be told that class's package.
    pub(crate) fn class(&self, code: &[u8]) -> String {
        if !self.spec.file.contains("{class}") {
            return "Main".into();
        }
        let code = String::from_utf8_lossy(&code[..code.len().min(OUTLINED)]);
        let outline = outline(&code);
        let after = |words: &[&str], keys: &[&str]| {
            let name = words.windows(2).find(|pair| keys.contains(&pair[0]))?[1];
            let is_name = name.len() < 200
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
            is_name.then(|| name.to_owned())
        };
        let split = |(head, has_main): &(String, bool)| {
            let words: Vec<_> =
                head.split([' ', '\t', '\r', '\n', '<', '(']).filter(|it| !it.is_empty()).collect();
            let class = after(&words, &["class", "enum", "interface", "record"]);
            (
                after(&words, &["package"]),
                class.map(|name| (words.contains(&"public"), *has_main, name)),
            )
        };
        let (packages, classes): (Vec<_>, Vec<_>) = outline.iter().map(split).unzip();
        let best = classes
            .into_iter()
            .flatten()
            .rev()
            .max_by_key(|(is_public, has_main, _)| (*is_public, *has_main));
        let class = best.map_or("Main".into(), |(_, _, name)| name);
        packages
            .into_iter()
            .flatten()
            .next()
            .map_or(class.clone(), |package| format!("{package}.{class}"))
    }

    pub(crate) fn expand(&self, command: &str, values: &Values) -> String {
        let Values { dir, class, flags, memory_mib } = *values;
        let file = [dir, &self.file(class)].join(if dir.is_empty() { "" } else { "/" });
        let quoted: Vec<_> =
            flags.iter().map(|flag| format!("'{}'", flag.replace('\'', r"'\''"))).collect();
        command
            .replace("{file}", &file)
            .replace("{dir}", if dir.is_empty() { "." } else { dir })
            .replace("{class}", class)
            .replace("{memory_mib}", &memory_mib.to_string())
            // The flags come last, since they are a user's text.
            .replace("{flags}", &quoted.join(" "))
    }

    pub(crate) fn argv(&self, values: &Values, args: &[String]) -> Vec<String> {
        let command = self.expand(&self.spec.run, values);
        let sets_variable =
            command.split_whitespace().next().is_none_or(|first| first.contains('='));
        let start = match sets_variable || command.contains(|c| SHELL_SYNTAX.contains(c)) {
            true => ["/bin/sh", "-c", &format!("{} \"$@\"", command.trim_end()), "sh"]
                .map(String::from)
                .into(),
            false => command.split_whitespace().map(String::from).collect::<Vec<_>>(),
        };
        [&start, args].concat()
    }
}

/// Gives each outermost declaration without its comments and body, and whether that has a `main`.
fn outline(code: &str) -> Vec<(String, bool)> {
    let (mut all, mut current, mut depth, mut rest) =
        (Vec::new(), (String::new(), false), 0u32, code);
    while let Some(next) = rest.chars().next() {
        let skipped = [("//", "\n"), ("/*", "*/"), ("\"\"\"", "\"\"\"")]
            .into_iter()
            .find(|(open, _)| rest.starts_with(open));
        if let Some((open, close)) = skipped {
            rest = rest[open.len()..].split_once(close).map_or("", |(_, after)| after);
            current.0.extend((depth == 0).then_some(' '));
            continue;
        }
        current.1 |= depth == 1 && rest.starts_with("void main");
        rest = &rest[next.len_utf8()..];
        match (next, depth) {
            ('"' | '\'', _) => {
                let mut is_escaped = false;
                let is_end = |c| {
                    let was_escaped = is_escaped;
                    is_escaped = c == '\\' && !was_escaped;
                    c == next && !was_escaped
                };
                rest = rest.split_once(is_end).map_or("", |(_, after)| after);
            }
            ('{', _) => depth += 1,
            (';', 0) | ('}', 0 | 1) => {
                depth = 0;
                all.push(std::mem::take(&mut current));
            }
            ('}', _) => depth -= 1,
            (_, 0) => current.0.push(next),
            _ => {}
        }
    }
    // A compiler should complain of the missing brace, and not of the file's name.
    all.push(current);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shipped(name: &str) -> Language {
        Language::find(&Languages::new(), name).unwrap()
    }

    #[test]
    fn the_shipped_languages_pass_a_templates_checks() {
        simmer_snapshotter::Settings { languages: SHIPPED.clone(), ..Default::default() }
            .check()
            .unwrap();
        assert!(SHIPPED.values().all(|spec| spec.version.is_some()));
    }

    #[test]
    fn javas_class_is_the_public_one_or_that_with_a_main() {
        for (code, class) in [
            ("public class Main {}", "Main"),
            ("", "Main"),
            (
                "// public class No\nclass A { char c = '}'; public class In {} }\npublic final class B<T> {",
                "B",
            ),
            (
                "class A { String s = \"\\\\\"; }\r\nclass B { static void main(String[] a) {} }",
                "B",
            ),
            ("/* class No */ package a.b;\nimport x.*;\npublic\nclass C{}", "a.b.C"),
            ("public class `id` {}", "Main"),
        ] {
            assert_eq!(shipped("java").class(code.as_bytes()), class, "{code}");
        }
    }

    #[test]
    fn flags_and_arguments_stay_text() {
        let flags = ["-DA='$(id)' {file}".to_owned()];
        let values = Values { dir: ".", class: "Main", flags: &flags, memory_mib: 64 };
        assert_eq!(shipped("c").expand("cc {flags}", &values), r"cc '-DA='\''$(id)'\'' {file}'");
        assert_eq!(shipped("c").argv(&values, &["a b".into()]), ["./main", "a b"]);
        assert_eq!(shipped("sql").argv(&values, &["$x".into()])[3..], ["sh", "$x"]);
    }
}
