//! What is ready to run, and starting it in a sandbox.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use simmer_common::{Error, Result};
use simmer_pool::{Overrides, Session};
use simmer_protocol::{
    Language as Interpreter, Limit, Limits, Manner, Program as Start, WindowSize,
};
use simmer_runtime::Resources;
use simmer_runtime::agent::{Command, File, Input};
use tokio::sync::mpsc;

use crate::languages::{Language, Values};
use crate::process::Process;

/// Solutions recurse far deeper than the usual 8 MiB allow.
const BUILT_STACK: u64 = 256 << 20;

pub struct Program {
    pub(crate) form: Form,
    /// These are written before each start.
    pub(crate) files: Vec<File>,
}

pub(crate) enum Form {
    Shell(String),
    Code {
        language: Language,
        interpreter: Interpreter,
        code: String,
    },
    /// The language's command runs on what was built, or on the source.
    Files {
        language: Language,
        class: String,
        place: Place,
    },
}

pub(crate) enum Place {
    /// They go to the working directory of each fresh sandbox.
    Attached(Vec<File>),
    /// They are in this folder of a lasting sandbox, until the second part is dropped.
    Folder(String, Arc<dyn Send + Sync>),
}

#[derive(Default)]
pub enum Stdin {
    #[default]
    Nothing,
    Whole(Bytes),
    Live(mpsc::Receiver<Input>),
}

/// What differs from one start of a program to the next.
#[derive(Default)]
pub struct Invocation {
    pub args: Vec<String>,
    pub stdin: Stdin,
    pub overrides: Overrides,
    pub limits: Limits,
    pub timeout: Option<Duration>,
    pub terminal: Option<WindowSize>,
    pub manner: Manner,
    /// These are in the working directory while it runs.
    pub attachments: Vec<File>,
}

/// Refuses what a sandbox of this size could not keep to.
pub fn check_limits(limits: &Limits, input_bytes: usize, resources: &Resources) -> Result<()> {
    let (memory_mib, pids) = (u64::from(resources.memory_mib), resources.pids.into());
    let fault = if limits.memory_kib > Some(memory_mib << 10) {
        format!("limits.memory_mib is above the sandbox's {memory_mib}")
    } else if limits.processes > Some(pids) {
        format!("limits.processes is above the sandbox's {pids}")
    } else if input_bytes as u64 > (memory_mib << 20) / 3 {
        format!("stdin is kept in the sandbox's memory, and may be a third of its {memory_mib} MiB")
    } else {
        return Ok(());
    };
    Err(Error::Invalid(fault))
}

impl Program {
    pub fn shell(script: String, files: Vec<File>) -> Self {
        Self { form: Form::Shell(script), files }
    }

    /// Gives the interpreter that it would like to find waiting.
    pub fn interpreter(&self) -> Option<Interpreter> {
        if let Form::Code { interpreter, .. } = self.form { Some(interpreter) } else { None }
    }

    pub async fn start(&self, session: Arc<Session>, invocation: Invocation) -> Result<Process> {
        let Invocation {
            args,
            stdin,
            overrides,
            mut limits,
            timeout,
            terminal,
            mut manner,
            mut attachments,
        } = invocation;
        check_limits(
            &limits,
            if let Stdin::Whole(all) = &stdin { all.len() } else { 0 },
            &session.resources,
        )?;
        // An older agent would pass over these without a word.
        if (limits != Limits::default() || !args.is_empty() || manner.keeps_awake)
            && session.tenure.is_lasting()
            && !session.machine.agent().usage().await?.has_meter
        {
            return Err(Error::Conflict(
                "this sandbox has run since before execs had limits, args and keep_awake: restart it".into(),
            ));
        }
        let (context, mut kept) = (session.context(overrides), None);
        for file in &self.files {
            session.place(file, &context).await?;
        }
        let (program, language) = match &self.form {
            Form::Shell(script) => (Start::Shell(script.clone()), None),
            Form::Code { language, interpreter, code } => {
                (Start::Code { language: *interpreter, code: code.clone(), args }, Some(language))
            }
            Form::Files { language, class, place } => {
                let dir = match place {
                    Place::Attached(files) => {
                        attachments.extend(files.iter().cloned());
                        "."
                    }
                    Place::Folder(dir, guard) => {
                        kept = Some(guard.clone());
                        dir
                    }
                };
                let memory_mib = limits
                    .memory_kib
                    .map_or(u64::from(session.resources.memory_mib) * 3 / 4, |kib| kib >> 10);
                limits.stack_bytes =
                    limits.stack_bytes.or(language.spec.build.as_ref().map(|_| BUILT_STACK));
                (
                    Start::Argv(
                        language.argv(&Values { dir, class, flags: &[], memory_mib }, &args),
                    ),
                    Some(language),
                )
            }
        };
        let mut clues: Vec<_> = language
            .and_then(|it| it.spec.out_of_memory.clone())
            .map(|text| (text, Limit::Memory))
            .into_iter()
            .collect();
        // This is the text of `EFBIG`, whose first letter each runtime spells its own way.
        clues.extend(limits.file_bytes.map(|_| ("ile too large".into(), Limit::File)));
        manner.has_whole_input = matches!(stdin, Stdin::Whole(_));
        let input = match stdin {
            Stdin::Nothing => None,
            Stdin::Live(input) => Some(input),
            Stdin::Whole(all) => {
                let (sender, receiver) = mpsc::channel(1);
                sender.try_send(Input::Data(all)).ok().map(|()| receiver)
            }
        };
        let command = Command {
            terminal,
            timeout,
            manner,
            limits,
            attachments,
            ..Command::new(program, context)
        };
        Ok(Process::new(session.exec(command, input).await?, clues, kept))
    }
}
