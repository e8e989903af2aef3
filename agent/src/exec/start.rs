//! Giving an exec its process: a waiting interpreter, a blank child or a new one.

use std::os::fd::OwnedFd;
use std::path::Path;

use simmer_protocol::{Exec, Failure, Frame, Language, Program, Request};

use super::Processes;
use super::child::Child;
use super::launch::Launch;
use super::script::Script;
use super::spares::Offer;
use crate::connection::Reader;
use crate::failure::{Explain, Result};
use crate::files::make_folders;

/// What an exec of code needs besides a process.
pub struct Code {
    pub language: Language,
    pub script: Script,
    /// Empty unless it is given as a file.
    pub input: Vec<u8>,
}

pub struct Started {
    pub child: Child,
    pub was_waiting: bool,
    /// Keep it until the program has ended.
    pub script: Option<Script>,
}

/// The whole input, if it is to be a file. Programs can then size it, map it and seek in it.
pub async fn gather_input(exec: &Exec, reader: &mut Reader) -> Result<Vec<u8>> {
    let mut input = Vec::new();
    while has_input_file(exec) {
        match reader.next().await.or_cannot("read the input")? {
            Some(Frame::Data(data)) => input.extend_from_slice(&data),
            Some(Frame::Message(Request::CloseStdin)) => break,
            _ => return Err(Failure::invalid("the input was cut off")),
        }
    }
    Ok(input)
}

fn has_input_file(exec: &Exec) -> bool {
    exec.manner.has_whole_input && matches!(exec.program, Program::Code { .. })
}

impl Processes {
    pub(super) async fn start(&self, exec: &Exec, input: Vec<u8>) -> Result<Started> {
        let launch = Launch::plan(exec)?;
        if exec.manner.has_default_dir {
            // If this fails, so does entering it, which says why.
            let _ = make_folders(Path::new(&launch.working_dir), &launch.account);
        }
        let mut code = None;
        if let Program::Code { language, code: text, .. } = &exec.program {
            let script = self.scripts.write(&launch.working_dir, *language, text, &launch.account);
            code = Some(Code {
                language: *language,
                script: script.or_cannot("write the code")?,
                input,
            });
        }
        let offer = match exec.is_internal {
            true => None,
            false => self.spares.serve(exec, &launch, code.as_ref(), &self.reaper).await,
        };
        let (mut child, was_waiting) = match offer {
            Some(Offer::Waiting(child)) => (child, true),
            Some(Offer::NodeSnapshot(file)) => {
                (self.start_new(exec, launch, code.as_ref(), Some(file)).await?, false)
            }
            None => (self.start_new(exec, launch, code.as_ref(), None).await?, false),
        };
        self.is_unused.set(false);
        if exec.terminal.is_none() && (!exec.stdin || has_input_file(exec)) {
            child.stdin = None;
        }
        Ok(Started { child, was_waiting, script: code.map(|code| code.script) })
    }

    async fn start_new(
        &self,
        exec: &Exec,
        mut launch: Launch,
        code: Option<&Code>,
        snapshot: Option<OwnedFd>,
    ) -> Result<Child> {
        match code {
            Some(Code { language, script, .. }) => {
                launch.run_file(*language, script.path(), exec)?
            }
            // A Python that a command starts has no driver to flush its lines.
            None if exec.manner.is_watched && exec.terminal.is_none() => {
                launch.env.entry("PYTHONUNBUFFERED".into()).or_insert_with(|| "1".into());
            }
            None => {}
        }
        let (input, is_plain) = (code.map_or(&[][..], |code| &code.input), exec.terminal.is_none());
        if snapshot.is_some() {
            launch.use_node_snapshot();
        }
        if self.is_unused.replace(false)
            && is_plain
            && launch.is_program()
            && self.groups.is_whole()
        {
            return Child::spawn(&launch, input, &self.reaper, snapshot);
        }
        let may_be_blank = is_plain && !exec.is_internal && snapshot.is_none();
        let mut child = match may_be_blank.then(|| self.spares.take_blank()).flatten() {
            Some(child) => child,
            None => Child::fork(&self.groups, &self.reaper, exec.terminal, snapshot)
                .or_cannot("start a process")?,
        };
        child.fill_input_file(input).or_cannot("keep the input")?;
        child.start(&launch).await?;
        Ok(child)
    }
}
