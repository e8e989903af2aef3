//! What a forked child is told to become, and how it does so.

use std::convert::Infallible;
use std::ffi::CString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::FdFlags;
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::{stdio, thread};
use serde::{Deserialize, Serialize};
use simmer_protocol::{
    BuildTask, Context, Env, Exec, Failure, FailureKind, Language, MAX_ARGUMENT, Prestart, Program,
};
use simmer_sys::process::{execve, reset_signals};

use super::archive::{complain, pack, unpack};
use crate::account::{Account, has_only_root};
use crate::failure::{Explain, Result};

const PYTHON_DRIVER: &str = include_str!("../drivers/python.py");

#[derive(Serialize, Deserialize)]
pub struct Launch {
    action: Action,
    pub account: Account,
    pub working_dir: String,
    pub env: Env,
    /// Whether the program is a driver, which reads its code from the channel.
    pub uses_driver: bool,
}

#[derive(Serialize, Deserialize)]
enum Action {
    Run(Vec<String>),
    Pack,
    Unpack,
    Build(BuildTask),
}

fn command(language: Language, code: &str) -> Vec<String> {
    let [program, flag] = match language {
        Language::Python | Language::Ipython => ["python3", "-c"],
        Language::Javascript => ["node", "-e"],
        Language::Bash => ["bash", "-c"],
    };
    // Without the space, code that starts with a dash would be taken for an option.
    let guard = if language != Language::Python && code.starts_with('-') { " " } else { "" };
    vec![program.into(), flag.into(), format!("{guard}{code}")]
}

impl Launch {
    fn new(action: Action, context: &Context, uses_driver: bool) -> Result<Self> {
        let account = Account::find(&context.user)?;
        let (working_dir, env) =
            (account.resolve(&context.working_dir), account.environment(context));
        Ok(Self { action, account, working_dir, env, uses_driver })
    }

    pub fn plan(exec: &Exec) -> Result<Self> {
        let action = match &exec.program {
            Program::Shell(script) => {
                let mut argv = command(Language::Bash, script);
                argv[0] = "/bin/sh".into();
                Action::Run(argv)
            }
            Program::Code { language, code } if code.len() >= MAX_ARGUMENT => {
                return Self::driver(*language, &[], &exec.context);
            }
            Program::Code { language, code } => Action::Run(command(*language, code)),
            Program::Argv(argv) if argv.is_empty() => {
                return Err(Failure::invalid("name a program"));
            }
            Program::Argv(argv) => Action::Run(argv.clone()),
            Program::Pack => Action::Pack,
            Program::Unpack => Action::Unpack,
            Program::Build(task) => Action::Build(task.clone()),
        };
        let mut launch = Self::new(action, &exec.context, false)?;
        if exec.terminal.is_some() {
            launch.env.entry("TERM".into()).or_insert_with(|| "xterm-256color".into());
        }
        Ok(launch)
    }

    /// An interpreter that imports `preload` and then waits for code.
    pub fn driver(language: Language, preload: &[String], context: &Context) -> Result<Self> {
        let argv = match language {
            Language::Python | Language::Ipython => {
                [command(language, PYTHON_DRIVER), preload.to_vec()].concat()
            }
            Language::Javascript => command(language, include_str!("../drivers/node.js")),
            Language::Bash => return Err(Failure::invalid("bash code must fit one argument")),
        };
        Self::new(Action::Run(argv), context, true)
    }

    /// Python's driver, made to fork a child for each sandbox once it has done its imports.
    pub fn zygote(Prestart { preload, context, .. }: &Prestart) -> Result<Self> {
        let source = [include_str!("../drivers/zygote.py"), PYTHON_DRIVER].concat();
        let argv = [command(Language::Python, &source), preload.clone()].concat();
        Self::new(Action::Run(argv), context, true)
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
            Language::Python | Language::Ipython => {
                let start = command(language, include_str!("../drivers/kernel.py"));
                [&start[..], &[language.name().into()], preload].concat()
            }
        };
        Self::new(Action::Run(argv), context, true)
    }
}

/// The life of a forked child.
pub fn wait_and_run(mut descriptors: Vec<OwnedFd>, terminal: &bool) -> i32 {
    let Some(mut channel) = descriptors.pop().map(UnixStream::from) else { return 126 };
    reset_signals();
    let _ = rustix::process::setsid();
    if *terminal {
        let _ = rustix::process::ioctl_tiocsctty(stdio::stdin());
    }
    // The OOM killer must take any program before the agent. The file is ours only when dumpable.
    let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable);
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");

    let Ok(launch) = receive(&mut channel) else { return 126 };
    let failure = match (settle(&launch), &launch.action) {
        (Err(failure), _) => failure,
        (Ok(()), Action::Run(argv)) => {
            let Err(failure) = run(argv, &launch, channel.as_fd());
            failure
        }
        (Ok(()), action) => {
            drop(channel);
            let done = match action {
                Action::Build(task) => super::build::run(task),
                Action::Pack => pack(),
                _ => unpack(),
            };
            return done.map_or_else(|error| complain(&error), |()| 0);
        }
    };
    // Whatever is missing, it is the request that named it.
    let kind = match failure.kind {
        FailureKind::NotFound => FailureKind::Invalid,
        kind => kind,
    };
    let failure = serde_json::to_vec(&Failure { kind, ..failure }).unwrap_or_default();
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

/// Takes on the user and the working directory.
fn settle(launch: &Launch) -> Result<()> {
    let Account { name, uid, gid, groups, .. } = &launch.account;
    let (uid, gid) = (Uid::from_raw(*uid), Gid::from_raw(*gid));
    let switch = || {
        if !uid.is_root() {
            // So that the user can reopen them, as /dev/stdout for example.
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
