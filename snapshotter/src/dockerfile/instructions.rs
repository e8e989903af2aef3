//! The instructions within a stage.

use super::lines::{Document, Instruction};
use super::words;
use crate::Invalid;
use crate::plan::{Command, Copy, Mount, MountKind, Op, Run, quoted};
use crate::spec::{
    MAX_COMMAND, MAX_PATH, MAX_SOURCES, MAX_STEPS, check_expandable, check_text, check_user,
};
use crate::variables::{Expandable, check_expansion};

const MAX_MOUNTS: usize = 32;

pub fn refuse<T>(cause: impl Into<String>) -> Result<T, Invalid> {
    Err(Invalid(cause.into()))
}

pub fn refuse_flag<T>(flag: &str) -> Result<T, Invalid> {
    refuse(format!("{flag:.40} is not supported in that form: leave it out"))
}

/// `None` for what a sandbox has no use for.
pub fn read(instruction: &Instruction, escape: char) -> Result<Option<Op>, Invalid> {
    let text = instruction.arguments.as_str();
    let command = || words::list(text).map_or_else(|| Command::Text(text.into()), Command::Exec);
    Ok(Some(match instruction.name.as_str() {
        "RUN" => Op::Run(run(instruction, escape)?),
        "COPY" | "ADD" => Op::Copy(copy(instruction, escape)?),
        "ENV" => Op::Env(env(text, escape)?),
        "ARG" => Op::Arg(pairs(text, escape)?),
        "WORKDIR" => {
            let path = words::whole(text, escape)?;
            check_expandable("the folder", &path, MAX_PATH).map(|()| Op::Workdir(path))?
        }
        "USER" => {
            let name = words::whole(text, escape)?;
            check_user("the user", &name).map(|()| Op::User {
                name,
                sudo: false,
                creates: false,
            })?
        }
        "SHELL" => match words::list(text).filter(|list| !list.is_empty()) {
            Some(list) => Op::Shell(list),
            None => return refuse(r#"expected a list, such as ["/bin/bash", "-c"]"#),
        },
        "ENTRYPOINT" => Op::Entrypoint(command()),
        "CMD" => Op::Cmd(command()),
        "ONBUILD" => {
            let text = with_documents(text, &instruction.documents);
            super::trigger(&text).map(|_| Op::OnBuild(text))?
        }
        "LABEL" | "EXPOSE" | "MAINTAINER" | "HEALTHCHECK" | "VOLUME" | "STOPSIGNAL" => {
            return Ok(None);
        }
        _ => {
            return refuse(
                "there is no such instruction. Does the line before lack its backslash?",
            );
        }
    }))
}

fn pairs(text: &str, escape: char) -> Result<Vec<(String, Option<String>)>, Invalid> {
    let words = words::split(text, escape)?;
    if !(1..=MAX_STEPS).contains(&words.len()) {
        return refuse(format!("expected 1 to {MAX_STEPS} variables"));
    }
    let pair = |word: String| match word.split_once('=') {
        Some(("", _)) => refuse("a variable has no name"),
        Some((name, value)) => Ok((name.into(), Some(value.into()))),
        None => Ok((word, None)),
    };
    words.into_iter().map(pair).collect()
}

fn env(text: &str, escape: char) -> Result<Vec<(String, String)>, Invalid> {
    let (first, value) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    if !first.contains('=') && !value.is_empty() {
        return Ok(vec![(first.into(), words::whole(value.trim_start(), escape)?)]);
    }
    let whole = |(name, value): (String, Option<String>)| match value {
        Some(value) => Ok((name, value)),
        None => refuse(format!("expected NAME=VALUE, not \"{name:.100}\"")),
    };
    pairs(text, escape)?.into_iter().map(whole).collect()
}

fn with_documents(text: &str, documents: &[Document]) -> String {
    let bodies = documents.iter().flat_map(|document| [&document.body, &document.end, "\n"]);
    [text, "\n"].into_iter().chain(bodies).collect()
}

fn run(instruction: &Instruction, escape: char) -> Result<Run, Invalid> {
    let (mut text, mut mounts, mut is_offline) =
        (instruction.arguments.as_str(), Vec::new(), false);
    for (flag, value) in words::flags(&mut text, escape)? {
        match (flag, value.as_deref()) {
            ("--mount", Some(options)) if mounts.len() < MAX_MOUNTS => {
                mounts.extend(mount(options)?)
            }
            ("--network", Some(mode @ ("none" | "default"))) => is_offline = mode == "none",
            ("--security", Some("sandbox")) => {}
            _ => return refuse_flag(flag),
        }
    }
    let is_bare = text.strip_prefix("<<").is_some_and(|rest| {
        !rest.trim_start_matches(['-', ' ']).contains(|c: char| c.is_whitespace() || c == '>')
    });
    let command = match (&instruction.documents[..], words::list(text)) {
        ([], Some(list)) if !list.is_empty() => Command::Exec(list),
        ([], _) => Command::Text(text.into()),
        // The kernel reads a `#!` line only from a file.
        ([script], _) if is_bare && script.body.starts_with("#!") => {
            let body = quoted(std::slice::from_ref(&script.body));
            let run = format!(
                r#"f=$(mktemp) && trap 'rm -f "$f"' EXIT && printf %s {body} >"$f" && chmod +x "$f" && "$f""#
            );
            Command::Exec(vec!["/bin/sh".into(), "-c".into(), run])
        }
        ([script], _) if is_bare => Command::Text(script.body.clone()),
        (documents, _) => Command::Text(with_documents(text, documents)),
    };
    match &command {
        Command::Text(text) => check_text("the command", text, MAX_COMMAND)?,
        Command::Exec(list) => check_text("the command", &list.concat(), MAX_COMMAND)?,
    }
    Ok(Run { command, mounts, is_offline })
}

/// `None` for an SSH agent that the step can do without.
fn mount(options: &str) -> Result<Option<Mount>, Invalid> {
    let (mut mount, mut is_ssh) = (Mount::default(), false);
    for option in options.split(',') {
        let (name, value) = option.split_once('=').unwrap_or((option, "true"));
        let text = Some(value.to_owned());
        match (&*name.to_lowercase(), value) {
            ("type", "bind") => mount.kind = MountKind::Bind,
            ("type", "cache") => mount.kind = MountKind::Cache,
            ("type", "tmpfs") => mount.kind = MountKind::Tmpfs,
            ("type", "secret") => mount.kind = MountKind::Secret,
            ("type", "ssh") => is_ssh = true,
            ("target" | "dst" | "destination", _) => mount.target = text,
            ("source" | "src", _) => mount.source = text,
            ("from", _) => mount.from = text,
            ("id", _) => mount.id = text,
            ("env", _) => mount.env = text,
            ("uid", _) => mount.uid = text,
            ("gid", _) => mount.gid = text,
            ("mode", _) => mount.mode = text,
            ("required", _) => mount.is_required = value != "false",
            // Each step has a copy of its own, on its own disk.
            ("rw" | "readwrite" | "ro" | "readonly" | "sharing" | "size", _) => {}
            _ => return refuse(format!("--mount has no option \"{option:.100}\"")),
        }
    }
    let is_named = mount.kind == MountKind::Secret
        && [&mount.id, &mount.source, &mount.env].iter().any(|it| it.is_some());
    match is_ssh {
        true if mount.is_required => refuse("there is no SSH agent: pass a key with type=secret"),
        true => Ok(None),
        false if mount.target.is_none() && !is_named => refuse("--mount needs a target"),
        false => Ok(Some(mount)),
    }
}

fn copy(instruction: &Instruction, escape: char) -> Result<Copy, Invalid> {
    let (mut text, is_add) = (instruction.arguments.as_str(), instruction.name == "ADD");
    let mut copy = Copy { is_add, ..Copy::default() };
    for (flag, value) in words::flags(&mut text, escape)? {
        let is_on = value.as_deref() != Some("false");
        match (flag, value) {
            ("--from", from @ Some(_)) if !is_add => copy.from = from,
            ("--chown", Some(owner)) => {
                copy.owner = check_user("--chown", &owner).map(|()| Some(owner))?
            }
            ("--chmod", Some(mode))
                if mode.contains('$') || u32::from_str_radix(&mode, 8).is_ok() =>
            {
                copy.mode = Some(mode)
            }
            ("--chmod", _) => {
                return refuse(
                    "--chmod must be an octal number. For a form such as +x, use RUN chmod",
                );
            }
            ("--exclude", Some(pattern)) => copy.excluded.push(pattern),
            ("--parents", _) if !is_add => copy.keeps_parents = is_on,
            ("--unpack", _) if is_add => copy.unpacks = Some(is_on),
            ("--checksum", sum @ Some(_)) if is_add => copy.checksum = sum,
            // It changes only how Docker caches.
            ("--link", _) => {}
            _ => return refuse_flag(flag),
        }
    }
    let mut sources = words::list(text).map_or_else(|| words::split(text, escape), Ok)?;
    if !(2..=MAX_SOURCES + 1).contains(&sources.len()) {
        return refuse(format!("expected 1 to {MAX_SOURCES} sources, and a destination"));
    }
    sources.iter().try_for_each(|path| check_expandable("a path", path, MAX_PATH))?;
    copy.destination = sources.pop().unwrap_or_default();
    sources.retain(|source| instruction.documents.is_empty() || !source.starts_with("<<"));
    let is_repository = |source: &String| {
        let url = source.split('#').next().unwrap_or_default();
        url.starts_with("git@")
            || url.starts_with("git://")
            || (url.contains("://") && url.ends_with(".git"))
    };
    if is_add && sources.iter().any(is_repository) {
        return refuse("a Git repository is not supported: use RUN git clone");
    }
    for Document { end, body, is_quoted, .. } in &instruction.documents {
        let body = if *is_quoted { Expandable::plain(body).0 } else { body.clone() };
        check_expansion(&body).map(|()| copy.documents.push((end.clone(), body)))?;
    }
    Ok(Copy { sources, ..copy })
}
