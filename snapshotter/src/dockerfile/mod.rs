//! Reading a single-stage Dockerfile as a [`BuildSpec`].

mod lines;
#[cfg(test)]
mod tests;
mod words;

use std::collections::HashSet;

use simmer_protocol::Env;

use self::lines::{Instruction, Lines, fault};
use crate::spec::MAX_STEPS;
use crate::variables::Expandable;
use crate::{BuildSpec, Invalid, Step, expand};

const PLATFORM: &str = "linux/amd64";
/// What `ADD` would unpack.
const ARCHIVES: [&str; 9] =
    [".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz", ".tar.zst"];

pub fn parse(text: impl AsRef<[u8]>) -> Result<BuildSpec, Invalid> {
    let mut lines = Lines::new(text.as_ref())?;
    let mut stage = Stage { escape: lines.escape, ..Stage::default() };
    for side in ["BUILD", "TARGET"] {
        for (name, value) in [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64")] {
            stage.globals.insert(format!("{side}{name}"), value.into());
        }
    }
    while let Some(instruction) = lines.next_instruction()? {
        let Instruction { line, name, .. } = &instruction;
        stage.take(&instruction).map_err(|cause| fault(*line, format!("{name:.40}: {cause}")))?;
    }
    let start_cmd = stage.start_cmd();
    let from = stage.from.ok_or_else(|| Invalid("the Dockerfile has no FROM".into()))?;
    let spec = BuildSpec { from, steps: stage.steps, start_cmd, ready_cmd: None };
    spec.check().map(|()| spec)
}

#[derive(Default)]
struct Stage {
    escape: char,
    /// The arguments declared before `FROM`.
    globals: Env,
    from: Option<String>,
    steps: Vec<Step>,
    entrypoint: Option<String>,
    cmd: Option<String>,
}

fn refuse<T>(cause: impl Into<String>) -> Result<T, Invalid> {
    Err(Invalid(cause.into()))
}

fn refuse_flag<T>(flag: &str) -> Result<T, Invalid> {
    refuse(format!("{flag:.40} is not supported"))
}

impl Stage {
    fn take(&mut self, instruction: &Instruction) -> Result<(), Invalid> {
        let (text, escape) = (instruction.arguments.as_str(), self.escape);
        match instruction.name.as_str() {
            "FROM" if self.from.is_some() => return refuse("a second stage is not supported"),
            "FROM" => self.from = Some(self.image(text)?),
            "ARG" => self.arg(text)?,
            _ if self.from.is_none() => return refuse("only ARG may come before FROM"),
            "RUN" => self.push(Step::Run(run(instruction)?))?,
            "ENV" => self.env(text)?,
            "WORKDIR" => self.push(Step::Workdir(words::whole(text, escape)?))?,
            "USER" => self.push(Step::User { name: words::whole(text, escape)?, sudo: false })?,
            "COPY" | "ADD" => self.push(copy(instruction, escape)?)?,
            "ENTRYPOINT" => self.entrypoint = Some(text.into()),
            "CMD" => self.cmd = Some(text.into()),
            "LABEL" | "EXPOSE" | "MAINTAINER" => {}
            _ => return refuse("this instruction is not supported"),
        }
        Ok(())
    }

    fn push(&mut self, step: Step) -> Result<(), Invalid> {
        if self.steps.len() == MAX_STEPS {
            return refuse(format!("a build may have at most {MAX_STEPS} steps"));
        }
        step.check().map(|()| self.steps.push(step))
    }

    fn image(&self, mut text: &str) -> Result<String, Invalid> {
        let resolve = |text| expand(&words::whole(text, self.escape)?, &self.globals);
        for (flag, value) in words::flags(&mut text) {
            if flag != "--platform" {
                return refuse_flag(flag);
            } else if resolve(value)? != PLATFORM {
                return refuse(format!("--platform must be {PLATFORM}"));
            }
        }
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            [image] => resolve(image),
            [image, word, _] if word.eq_ignore_ascii_case("as") => resolve(image),
            _ => refuse("expected an image, and perhaps AS and a name"),
        }
    }

    fn arg(&mut self, text: &str) -> Result<(), Invalid> {
        for word in words::split(text, self.escape)? {
            let word = word.text.0;
            match (word.split_once('='), self.from.is_some()) {
                (Some(_), false) if self.globals.len() > MAX_STEPS => {
                    return refuse("there are too many arguments");
                }
                (Some((key, value)), false) => {
                    self.globals.insert(key.into(), expand(value, &self.globals)?);
                }
                (Some((key, value)), true) => {
                    self.push(Step::Arg { key: key.into(), value: value.into() })?;
                }
                (None, true) if self.globals.contains_key(&word) => {
                    let value = Expandable::plain(&self.globals[&word]).0;
                    self.push(Step::Arg { key: word, value })?;
                }
                (None, _) => {}
            }
        }
        Ok(())
    }

    fn env(&mut self, text: &str) -> Result<(), Invalid> {
        let (first, value) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        if !first.contains('=') && !value.is_empty() {
            let value = words::whole(value.trim_start(), self.escape)?;
            return self.push(Step::Env { key: first.into(), value });
        }
        let words = words::split(text, self.escape)?;
        if !(1..=MAX_STEPS).contains(&words.len()) {
            return refuse(format!("expected 1 to {MAX_STEPS} of NAME=VALUE"));
        }
        let mut pending: Vec<(&str, &str, &HashSet<String>)> = Vec::new();
        for word in &words {
            let Some((key, value)) = word.text.0.split_once('=') else {
                return refuse(format!("expected NAME=VALUE, not \"{:.100}\"", word.text.0));
            };
            pending.retain(|(earlier, ..)| *earlier != key);
            pending.push((key, value, &word.variables));
        }
        // Every value sees the variables as they were before the instruction, so readers go first.
        while !pending.is_empty() {
            let is_read =
                |key| pending.iter().any(|(other, _, reads)| *other != key && reads.contains(key));
            let Some(next) = pending.iter().position(|(key, ..)| !is_read(*key)) else {
                return refuse("its variables refer to each other; set them one at a time");
            };
            let (key, value, _) = pending.remove(next);
            self.push(Step::Env { key: key.into(), value: value.into() })?;
        }
        Ok(())
    }

    fn start_cmd(&self) -> Option<String> {
        let [entrypoint, cmd] = [&self.entrypoint, &self.cmd].map(|text| text.as_deref());
        let mut arguments = match entrypoint.filter(|text| !text.is_empty()) {
            None => Vec::new(),
            Some(text) => match words::list(text) {
                Some(list) => list,
                None => return Some(text.into()),
            },
        };
        if let Some(text) = cmd.filter(|text| !text.is_empty()) {
            match words::list(text) {
                Some(list) => arguments.extend(list),
                None if arguments.is_empty() => return Some(text.into()),
                None => arguments.extend(["/bin/sh", "-c", text].map(String::from)),
            }
        }
        (!arguments.is_empty()).then(|| words::command(&arguments))
    }
}

fn run(instruction: &Instruction) -> Result<String, Invalid> {
    let mut text = instruction.arguments.as_str();
    if let Some((flag, _)) = words::flags(&mut text).first() {
        return refuse_flag(flag);
    }
    let is_bare = text.strip_prefix("<<").is_some_and(|rest| {
        !rest.trim_start_matches(['-', ' ']).contains(|c: char| c.is_whitespace() || c == '>')
    });
    Ok(match &instruction.documents[..] {
        [] => words::list(text).map_or_else(|| text.into(), |list| words::command(&list)),
        // The kernel reads a `#!` line only from a file.
        [script] if is_bare && script.body.starts_with("#!") => format!(
            "f=$(mktemp) && trap 'rm -f \"$f\"' EXIT && printf %s {} >\"$f\" && \
             chmod +x \"$f\" && \"$f\"",
            words::command(std::slice::from_ref(&script.body))
        ),
        [script] if is_bare => script.body.clone(),
        documents => {
            let bodies =
                documents.iter().flat_map(|document| [&document.body, &document.end, "\n"]);
            [text, "\n"].into_iter().chain(bodies).collect()
        }
    })
}

fn copy(instruction: &Instruction, escape: char) -> Result<Step, Invalid> {
    let (mut text, mut owner, mut mode) = (instruction.arguments.as_str(), None, None);
    for (flag, value) in words::flags(&mut text) {
        match flag {
            "--chown" => owner = Some(words::whole(value, escape)?),
            "--chmod" => match u32::from_str_radix(&words::whole(value, escape)?, 8) {
                Ok(bits) => mode = Some(bits),
                Err(_) => return refuse("--chmod must be an octal number"),
            },
            // It changes only how Docker caches.
            "--link" => {}
            _ => return refuse_flag(flag),
        }
    }
    if !instruction.documents.is_empty() {
        return refuse("a here-document is supported only in RUN");
    }
    let mut sources: Vec<String> = match words::list(text) {
        Some(list) => list,
        None => words::split(text, escape)?.into_iter().map(|word| word.text.0).collect(),
    };
    let Some(destination) = sources.pop().filter(|_| !sources.is_empty()) else {
        return refuse("expected a source and a destination");
    };
    let is_special = |source: &String| {
        let is_remote = source.contains("://") || source.starts_with("git@");
        is_remote || source.contains('$') || ARCHIVES.iter().any(|end| source.ends_with(end))
    };
    if instruction.name == "ADD" && sources.iter().any(is_special) {
        return refuse("a URL, an archive or a variable is not supported; use COPY or RUN");
    }
    Ok(Step::Copy { sources, destination, owner, mode })
}
