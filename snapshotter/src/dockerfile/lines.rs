//! Cutting a Dockerfile into instructions.

use std::iter::Peekable;

use crate::Invalid;
use crate::variables::is_name_start;

const MAX_BYTES: usize = 1 << 20;

pub struct Instruction {
    pub line: usize,
    /// This is in upper case.
    pub name: String,
    pub arguments: String,
    pub documents: Vec<Document>,
}

/// A here-document.
pub struct Document {
    pub end: String,
    pub body: String,
    /// Whether its end is in quotes, which keeps its variables from being expanded.
    pub is_quoted: bool,
    strips_tabs: bool,
}

pub struct Lines<'a> {
    lines: Peekable<std::vec::IntoIter<(usize, &'a [u8])>>,
    pub escape: char,
}

pub fn fault(line: usize, cause: impl std::fmt::Display) -> Invalid {
    Invalid(format!("Dockerfile line {line}: {cause}"))
}

fn decode(number: usize, line: &[u8]) -> Result<&str, Invalid> {
    str::from_utf8(line).map_err(|_| fault(number, "it is not UTF-8; save the file as UTF-8"))
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a [u8]) -> Result<Self, Invalid> {
        if text.len() > MAX_BYTES {
            return Err(Invalid("the Dockerfile is larger than 1 MiB".into()));
        }
        if text.contains(&0) {
            let cause = "holds NUL bytes, as UTF-16 does; save it as UTF-8";
            return Err(Invalid(format!("the Dockerfile {cause}")));
        }
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let newline = if text.contains(&b'\n') { b'\n' } else { b'\r' };
        let lines = text.split(|byte| *byte == newline).map(|mut line| {
            while let [start @ .., b'\r'] = line {
                line = start;
            }
            line
        });
        let mut lines = (1..).zip(lines).collect::<Vec<_>>().into_iter().peekable();
        let mut escape = '\\';
        // Directives count only at the very top.
        while let Some(&(number, line)) = lines.peek() {
            let comment = str::from_utf8(line).ok().and_then(|line| line.trim().strip_prefix('#'));
            let Some((key, value)) = comment.and_then(|text| text.split_once('=')) else { break };
            match (key.trim().to_ascii_lowercase().as_str(), value.trim()) {
                ("escape", "`") => escape = '`',
                ("escape", "\\") | ("syntax" | "check", _) => {}
                ("escape", _) => return Err(fault(number, "escape must be \\ or `")),
                _ => break,
            }
            lines.next();
        }
        Ok(Self { lines, escape })
    }

    /// The next line that is neither blank nor a comment.
    fn next_line(&mut self) -> Result<Option<(usize, &'a str)>, Invalid> {
        let matters = |line: &[u8]| !matches!(line.trim_ascii(), [] | [b'#', ..]);
        let found = self.lines.find(|(_, line)| matters(line));
        found.map(|(number, line)| Ok((number, decode(number, line)?))).transpose()
    }

    pub fn next_instruction(&mut self) -> Result<Option<Instruction>, Invalid> {
        let Some((line, mut part)) = self.next_line()? else { return Ok(None) };
        let mut text = String::new();
        while let Some(start) = part.trim_end().strip_suffix(self.escape)
            && !start.ends_with(self.escape)
        {
            text.push_str(start);
            part = self.next_line()?.map_or("", |(_, part)| part);
        }
        text.push_str(part);
        let text = text.trim();
        let (name, arguments) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let (name, arguments) = (name.to_ascii_uppercase(), arguments.trim_start().to_owned());
        let mut documents = match name.as_str() {
            "RUN" | "COPY" | "ADD" | "ONBUILD" => announced(&arguments),
            _ => Vec::new(),
        };
        for document in &mut documents {
            self.read_body(line, document)?;
        }
        Ok(Some(Instruction { line, name, arguments, documents }))
    }

    fn read_body(&mut self, start: usize, document: &mut Document) -> Result<(), Invalid> {
        for (number, line) in &mut self.lines {
            let line = decode(number, line)?;
            let line = if document.strips_tabs { line.trim_start_matches('\t') } else { line };
            if line.trim_end() == document.end {
                return Ok(());
            }
            document.body.extend([line, "\n"]);
        }
        Err(fault(start, format!("the here-document {:.100} has no end", document.end)))
    }
}

/// The here-documents that a command opens, as yet empty.
fn announced(command: &str) -> Vec<Document> {
    let (mut documents, mut rest) = (Vec::new(), command);
    let (mut quote, mut in_arithmetic, mut previous) = (None, false, ' ');
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        match (c, quote) {
            ('\\', None | Some('"')) => rest = &rest[rest.ceil_char_boundary(1)..],
            (_, Some(open)) if c == open => quote = None,
            (_, Some(_)) => {}
            ('"' | '\'', None) => quote = Some(c),
            ('#', None) if previous.is_whitespace() => break,
            ('(' | ')', None) if previous == c => in_arithmetic = c == '(',
            ('<', None) if rest.starts_with("<<") => rest = &rest[2..],
            ('<', None) if rest.starts_with('<') && !in_arithmetic => {
                let strips_tabs = rest[1..].starts_with('-');
                rest = rest[1 + usize::from(strips_tabs)..].trim_start();
                let word;
                (word, rest) = split_word(rest);
                let end = word.replace(['"', '\'', '\\'], "");
                if end.starts_with(is_name_start) {
                    let is_quoted = end != word;
                    documents.push(Document { end, body: String::new(), is_quoted, strips_tabs });
                }
            }
            _ => {}
        }
        previous = c;
    }
    documents
}

fn split_word(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| c.is_whitespace() || ";&|<>()".contains(c));
    text.split_at(end.unwrap_or(text.len()))
}
