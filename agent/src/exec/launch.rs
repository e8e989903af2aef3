//! What a new child is told to become, and how it does so.
//!
//! Python and JavaScript run through a driver, so that a waiting interpreter and a new one cannot
//! differ. Its arguments are `run`, a file, [`flags`] and the program's own; or else `wait`, `rehearse` or `zygote`, and
//! the modules to import while it waits for the rest on its channel.

use std::convert::Infallible;
use std::ffi::CString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::FdFlags;
use rustix::process::{DumpableBehavior, Gid, Pid, Resource, Rlimit, Uid, getrlimit, prlimit};
use rustix::{stdio, thread};
use serde::{Deserialize, Serialize};
use simmer_protocol::{
    BuildTask, Context, Env, Exec, Failure, FailureKind, Language, Prestart, Program, contents,
    desktop,
};
use simmer_sys::process::{execve, reset_signals};

use super::archive::{complain, pack, unpack};
use crate::account::{Account, has_only_root};
use crate::failure::{Explain, Result};
use crate::small_files::write_config;

const PYTHON_DRIVER: &str = include_str!("../drivers/python.py");
/// The driver is in a file, since `node -e` adds globals and hands its code down to workers.
const NODE_DRIVER: &str = "/dev/.driver.cjs";

#[derive(Serialize, Deserialize)]
pub struct Launch {
    action: Action,
    pub account: Account,
    pub working_dir: String,
    pub env: Env,
    /// Whether the program is a driver, which reads its code from the channel.
    pub uses_driver: bool,
    has_input_file: bool,
    /// Whether it learns only later which input it has.
    waits_for_code: bool,
    merges_output: bool,
    file_bytes: Option<u64>,
    stack_bytes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
enum Action {
    Run(Vec<String>),
    Pack,
    Unpack,
    Build(BuildTask),
    Desktop(desktop::Task),
    Contents(contents::Task),
}

fn command(language: Language, code: &str) -> Vec<String> {
    let [program, flag] = match language {
        Language::Javascript => ["node", "-e"],
        Language::Bash => ["bash", "-c"],
        _ => ["python3", "-c"],
    };
    vec![program.into(), flag.into(), code.into()]
}

fn driver(language: Language, arguments: &[String]) -> Result<Action> {
    let start = match language {
        Language::Python | Language::Ipython => command(language, PYTHON_DRIVER),
        Language::Javascript => {
            write_config(NODE_DRIVER, include_str!("../drivers/node.js"))
                .or_cannot("write to /dev")?;
            vec!["node".into(), NODE_DRIVER.into()]
        }
        other => return Err(Failure::invalid(format!("{} cannot wait for code", other.name()))),
    };
    Ok(Action::Run([&start, arguments].concat()))
}

pub fn arguments(exec: &Exec) -> &[String] {
    if let Program::Code { args, .. } = &exec.program { args } else { &[] }
}

pub fn has_input_file(exec: &Exec) -> bool {
    exec.manner.has_whole_input && matches!(exec.program, Program::Code { .. } | Program::Argv(_))
}

/// Gives a driver's flags: `i` if the input is a file, `t` on a terminal, and `w` if the output is
/// watched.
pub fn flags(exec: &Exec) -> String {
    let (manner, terminal) = (exec.manner, exec.terminal.is_some());
    let all = [('i', manner.has_whole_input), ('t', terminal), ('w', manner.is_watched)];
    all.into_iter().map(|(flag, is_set)| if is_set { flag } else { '-' }).collect()
}

impl Launch {
    fn new(action: Action, context: &Context, uses_driver: bool) -> Result<Self> {
        let account = Account::find(&context.user)?;
        let (working_dir, env) =
            (account.resolve(&context.working_dir), account.environment(context));
        Ok(Self {
            action,
            account,
            working_dir,
            env,
            uses_driver,
            has_input_file: false,
            waits_for_code: false,
            merges_output: false,
            file_bytes: None,
            stack_bytes: None,
        })
    }

    pub fn plan(exec: &Exec) -> Result<Self> {
        let action = match &exec.program {
            Program::Shell(script) => {
                // Without the space, a script that starts with a dash would be taken for an option.
                let guard = if script.starts_with('-') { " " } else { "" };
                Action::Run(vec!["/bin/sh".into(), "-c".into(), format!("{guard}{script}")])
            }
            // Its file can be named only once the working directory is known.
            Program::Code { .. } => Action::Run(Vec::new()),
            Program::Argv(argv) if argv.is_empty() => {
                return Err(Failure::invalid("name a program"));
            }
            Program::Argv(argv) => Action::Run(argv.clone()),
            Program::Pack => Action::Pack,
            Program::Unpack => Action::Unpack,
            Program::Build(task) => Action::Build(task.clone()),
            Program::Desktop(task) => Action::Desktop(task.clone()),
            Program::Contents(task) => Action::Contents(task.clone()),
        };
        let mut launch = Self {
            has_input_file: has_input_file(exec),
            merges_output: exec.manner.merges_output,
            file_bytes: exec.limits.file_bytes,
            stack_bytes: exec.limits.stack_bytes,
            ..Self::new(action, &exec.context, false)?
        };
        if exec.terminal.is_some() {
            launch.env.entry("TERM".into()).or_insert_with(|| "xterm-256color".into());
        }
        Ok(launch)
    }

    /// Completes the plan of an exec of code.
    pub fn run_file(&mut self, language: Language, path: String, exec: &Exec) -> Result<()> {
        self.action = match language {
            Language::Bash => Action::Run([&["bash".into(), path], arguments(exec)].concat()),
            _ => driver(language, &[&["run".into(), path, flags(exec)], arguments(exec)].concat())?,
        };
        Ok(())
    }

    /// An interpreter that does its imports and then waits for code.
    pub fn waiting(language: Language, wanted: &Prestart) -> Result<Self> {
        let mode = if wanted.rehearse { "rehearse" } else { "wait" };
        let arguments = [&[mode.into()], &wanted.preload[..]].concat();
        Ok(Self {
            waits_for_code: true,
            ..Self::new(driver(language, &arguments)?, &wanted.context, true)?
        })
    }

    /// Python's driver, made to fork a child for each sandbox once it has done its imports.
    pub fn zygote(Prestart { preload, context, .. }: &Prestart) -> Result<Self> {
        let source = [include_str!("../drivers/zygote.py"), PYTHON_DRIVER].concat();
        let argv = [command(Language::Python, &source), vec!["zygote".into()], preload.clone()];
        Self::new(Action::Run(argv.concat()), context, true)
    }

    /// The driver takes this back. As an argument it would be handed down to workers.
    pub fn use_node_snapshot(&mut self) {
        self.env.insert("NODE_OPTIONS".into(), "--snapshot-blob=/proc/self/fd/5".into());
    }

    pub fn has_kernel_limits(&self) -> bool {
        self.file_bytes.or(self.stack_bytes).is_some()
    }

    /// Sets the limits that the kernel keeps, on a process or on this one.
    pub fn limit(&self, pid: Option<Pid>) -> io::Result<()> {
        for (resource, bytes) in
            [(Resource::Fsize, self.file_bytes), (Resource::Stack, self.stack_bytes)]
        {
            let Some(bytes) = bytes else { continue };
            let most = Some(bytes.min(getrlimit(resource).maximum.unwrap_or(u64::MAX)));
            prlimit(pid, resource, Rlimit { current: most, maximum: most })?;
        }
        Ok(())
    }

    pub fn is_program(&self) -> bool {
        matches!(self.action, Action::Run(_))
    }

    /// Replaces this process with the program. A driver keeps `channel`.
    pub fn exec(&self, channel: BorrowedFd) -> Result<Infallible> {
        match &self.action {
            Action::Run(argv) => run(argv, self, channel),
            _ => Err(Failure::invalid("there is no program to run")),
        }
    }

    /// An interpreter that runs cell after cell.
    pub fn kernel(language: Language, preload: &[String], context: &Context) -> Result<Self> {
        let argv = match language {
            Language::Javascript => command(language, include_str!("../drivers/kernel.js")),
            Language::Bash => command(language, include_str!("../drivers/kernel.sh")),
            _ => {
                let start = command(language, include_str!("../drivers/kernel.py"));
                [&start[..], &[language.name().into()], preload].concat()
            }
        };
        Self::new(Action::Run(argv), context, true)
    }
}

/// What a child does before it knows its program.
fn prepare(terminal: bool) {
    reset_signals();
    let _ = rustix::process::setsid();
    if terminal {
        let _ = rustix::process::ioctl_tiocsctty(stdio::stdin());
    }
    // The OOM killer must take any program before the agent. The file is ours only when dumpable.
    let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable);
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}

/// Whatever is missing, it is the request that named it.
fn blame_request(failure: Failure) -> Failure {
    match failure.kind {
        FailureKind::NotFound => Failure { kind: FailureKind::Invalid, ..failure },
        _ => failure,
    }
}

/// The life of a child that shares the agent's memory. It returns only if it fails.
pub fn run_at_once(descriptors: Vec<OwnedFd>, launch: &Launch) -> Failure {
    let [channel, files @ ..] = &descriptors[..] else {
        return Failure::invalid("descriptors are missing");
    };
    prepare(false);
    let settled = settle(launch, files);
    // That memory must be closed again before any program runs.
    let closed = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    let Err(failure) =
        settled.and(closed.or_cannot("start")).and_then(|()| launch.exec(channel.as_fd()));
    blame_request(failure)
}

/// The life of a forked child.
pub fn wait_and_run(mut files: Vec<OwnedFd>, terminal: &bool) -> i32 {
    let mut channel = UnixStream::from(files.remove(0));
    prepare(*terminal);
    let Ok(launch) = receive(&mut channel) else { return 126 };
    let failure = match (settle(&launch, &files), &launch.action) {
        (Err(failure), _) => failure,
        (Ok(()), Action::Run(argv)) => {
            let Err(failure) = run(argv, &launch, channel.as_fd());
            failure
        }
        (Ok(()), action) => {
            drop(channel);
            let done = match action {
                Action::Build(task) => super::build::run(task),
                Action::Desktop(task) => crate::desktop::run(task, launch.env.get("DISPLAY")),
                Action::Contents(task) => return super::contents::run(task),
                Action::Pack => pack(),
                _ => unpack(),
            };
            return done.map_or_else(|error| complain(&error), |()| 0);
        }
    };
    let failure = serde_json::to_vec(&blame_request(failure)).unwrap_or_default();
    let _ = channel.write_all(&[b"E", &failure[..]].concat());
    127
}

fn receive(channel: &mut UnixStream) -> anyhow::Result<Launch> {
    let mut header = [0; 8];
    channel.read_exact(&mut header)?;
    let mut message = vec![0; str::from_utf8(&header)?.parse()?];
    channel.read_exact(&mut message)?;
    Ok(serde_json::from_slice(&message)?)
}

/// Takes on the input, the limits, the user and the working directory.
fn settle(launch: &Launch, files: &[OwnedFd]) -> Result<()> {
    if launch.has_input_file {
        stdio::dup2_stdin(&files[0]).or_cannot("open the input")?;
    }
    if launch.merges_output {
        stdio::dup2_stderr(stdio::stdout()).or_cannot("merge the output")?;
    }
    launch.limit(None).or_cannot("set the limits")?;
    for kept in &files[usize::from(!launch.waits_for_code)..] {
        rustix::io::fcntl_setfd(kept, FdFlags::empty()).or_cannot("keep a file open")?;
    }
    let Account { name, uid, gid, groups, .. } = &launch.account;
    let (uid, gid) = (Uid::from_raw(*uid), Gid::from_raw(*gid));
    let switch = || {
        if !uid.is_root() {
            // This lets the user reopen them, as /dev/stdout for example.
            for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
                rustix::fs::fchown(stream, Some(uid), None)?;
            }
        }
        thread::set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, uid)
    };
    if !has_only_root() {
        switch().or_cannot(format_args!("become user {name:?}"))?;
    }
    let folder = &launch.working_dir;
    std::env::set_current_dir(folder).or_cannot(format_args!("enter working_dir {folder:?}"))
}

fn run(argv: &[String], launch: &Launch, channel: BorrowedFd) -> Result<Infallible> {
    let program = &argv[0];
    let attempt = || -> io::Result<Infallible> {
        if launch.uses_driver {
            rustix::io::fcntl_setfd(channel, FdFlags::empty())?;
        }
        let argv = argv.iter().map(|word| CString::new(&**word)).collect::<Strings>()?;
        let env = launch.env.iter().map(|(name, value)| CString::new(format!("{name}={value}")));
        let env = env.collect::<Strings>()?;
        if program.contains('/') {
            return Err(execve(&argv[0], &argv, &env));
        }
        for folder in launch.env.get("PATH").into_iter().flat_map(|path| path.split(':')) {
            let error = execve(&CString::new(format!("{folder}/{program}"))?, &argv, &env);
            if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::EACCES)) {
                return Err(error);
            }
        }
        Err(io::Error::other("it is not on the sandbox's PATH"))
    };
    attempt().or_cannot(format_args!("run {program:?}"))
}

type Strings = std::result::Result<Vec<CString>, std::ffi::NulError>;
