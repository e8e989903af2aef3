//! A forked process that waits to be told what to run.
//!
//! Descriptor 3 is its channel to the agent. The agent sends a [`Launch`]. The child answers
//! by closing the channel as it execs, or with `E` and a failure. An interpreter's driver
//! keeps the channel, and sends `R` once it is ready for code. Descriptor 4 is a file in
//! memory, which takes the place of standard input if all of that is known at the start. Descriptor 5
//! may be Node's snapshot.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{MemfdFlags, Mode, memfd_create};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::UnshareFlags;
use simmer_protocol::{Failure, WindowSize};
use simmer_sys::process::{Fork, fork, spawn};
use simmer_sys::procfs::{Stat, pids};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use super::groups::Groups;
use super::launch::{self, Launch};
use super::reaper::{Ended, Reaper};
use crate::failure::{Explain, Result};

/// Our end of a pipe or a terminal.
pub type Port = AsyncFd<File>;

pub struct Child {
    pub pid: Pid,
    pub group: u64,
    pub exit: oneshot::Receiver<Ended>,
    pub channel: UnixStream,
    pub terminal: bool,
    pub stdin: Option<Port>,
    pub stdout: Option<Port>,
    pub stderr: Option<Port>,
    input_file: Option<File>,
}

impl Child {
    pub fn fork(
        groups: &Groups,
        reaper: &Reaper,
        size: Option<WindowSize>,
        snapshot: Option<OwnedFd>,
    ) -> io::Result<Self> {
        crate::process_limit::check_room()?;
        let (theirs, ours) = Ends::open(size)?;
        let descriptors: Vec<_> = theirs.iter().chain(&snapshot).map(AsFd::as_fd).collect();
        let (descriptors, terminal) = (&descriptors, size.is_some());
        let (group, pid) = groups.start(|cgroup| {
            let options =
                Fork { namespaces: UnshareFlags::empty(), sibling: false, cgroup, descriptors };
            fork(options, launch::wait_and_run, &terminal)
        })?;
        Ok(Self::new(pid, group, ours, reaper))
    }

    /// Starts a program with no fork. Only for a sandbox's first process, which nothing can disturb.
    pub fn spawn(
        launch: &Launch,
        input: Option<&File>,
        reaper: &Reaper,
        snapshot: Option<OwnedFd>,
    ) -> Result<Self> {
        let action = "start a process";
        let (theirs, ours) = Ends::open(None).or_cannot(action)?;
        copy_input(input, &ours.input_file).or_cannot(action)?;
        let descriptors: Vec<_> = theirs.iter().chain(&snapshot).map(AsFd::as_fd).collect();
        let pid = spawn(&descriptors, launch::run_at_once, launch);
        Ok(Self { input_file: None, ..Self::new(pid.or_cannot(action)??, 0, ours, reaper) })
    }

    /// `pid` is a child of the agent's that has not been reaped.
    pub fn new(pid: Pid, group: u64, ends: Ends, reaper: &Reaper) -> Self {
        let Ends { channel, terminal, streams: [stdin, stdout, stderr], input_file } = ends;
        let (exit, input_file) = (reaper.watch(pid), Some(input_file));
        Self { pid, group, exit, channel, terminal, stdin, stdout, stderr, input_file }
    }

    pub fn fill_input_file(&mut self, input: Option<&File>) -> io::Result<()> {
        self.input_file.take().map_or(Ok(()), |file| copy_input(input, &file))
    }

    pub fn is_alive(&self) -> bool {
        self.exit.is_empty()
    }

    /// Returns once the program runs, or its driver is ready.
    pub async fn start(&mut self, launch: &Launch) -> Result<()> {
        let action = "start the program";
        self.send(&serde_json::to_vec(launch).or_cannot(action)?).await.or_cannot(action)?;
        match self.channel.read_u8().await {
            Ok(b'E') => {
                let mut failure = Vec::new();
                self.channel.read_to_end(&mut failure).await.or_cannot(action)?;
                Err(serde_json::from_slice(&failure).or_cannot(action)?)
            }
            Err(_) if launch.uses_driver => {
                Err(Failure::invalid("the interpreter ended before it was ready for code"))
            }
            _ => Ok(()),
        }
    }

    /// Sends a message with its length in eight decimal digits.
    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let header = format!("{:08}", message.len());
        self.channel.write_all_buf(&mut bytes::Buf::chain(header.as_bytes(), message)).await
    }
}

/// It does not pass through the agent's memory, whose peak a child inherits.
fn copy_input(input: Option<&File>, mut to: &File) -> io::Result<()> {
    let Some(mut input) = input else { return Ok(()) };
    input.rewind()?;
    io::copy(&mut input, &mut to)?;
    to.rewind()
}

/// Our ends of a child's descriptors.
pub struct Ends {
    pub channel: UnixStream,
    terminal: bool,
    streams: [Option<Port>; 3],
    input_file: File,
}

impl Ends {
    /// Also gives the child's descriptors 0 to 4.
    pub fn open(size: Option<WindowSize>) -> io::Result<([OwnedFd; 5], Self)> {
        let ([input, output, errors], streams) = size.map_or_else(pipes, terminal)?;
        let (channel, their_channel) = std::os::unix::net::UnixStream::pair()?;
        channel.set_nonblocking(true)?;
        let (channel, file) =
            (UnixStream::from_std(channel)?, memfd_create("stdin", MemfdFlags::CLOEXEC)?);
        let ours = Self {
            channel,
            terminal: size.is_some(),
            streams,
            input_file: file.try_clone()?.into(),
        };
        Ok(([input, output, errors, their_channel.into(), file], ours))
    }
}

type Streams = ([OwnedFd; 3], [Option<Port>; 3]);

fn port(fd: OwnedFd) -> io::Result<Option<Port>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    simmer_sys::watch(fd).map(Some)
}

fn pipes() -> io::Result<Streams> {
    let (their_input, input) = pipe_with(PipeFlags::CLOEXEC)?;
    let (output, their_output) = pipe_with(PipeFlags::CLOEXEC)?;
    let (errors, their_errors) = pipe_with(PipeFlags::CLOEXEC)?;
    Ok(([their_input, their_output, their_errors], [port(input)?, port(output)?, port(errors)?]))
}

fn terminal(size: WindowSize) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    set_size(&master, size)?;
    let theirs = match pty::ioctl_tiocgptpeer(&master, flags) {
        // gVisor opens a terminal only by its name.
        Err(Errno::NOTTY) => {
            rustix::fs::open(pty::ptsname(&master, [])?, flags.into(), Mode::empty())?
        }
        opened => opened?,
    };
    let ours = [port(master.try_clone()?)?, port(master)?, None];
    Ok(([theirs.try_clone()?, theirs.try_clone()?, theirs], ours))
}

/// `leader` is the first process on the terminal.
pub fn resize(master: impl AsFd, size: WindowSize, leader: Pid) -> io::Result<()> {
    set_size(master, size)?;
    // gVisor tells nobody. The signal does no harm to those of the session that are in the background.
    if crate::guest::is_gvisor() {
        let proc = Path::new("/proc");
        let is_in_session = |pid: &i32| {
            Stat::read(proc, *pid).is_some_and(|it| it.session() == leader.as_raw_pid() as u64)
        };
        for pid in pids(proc).into_iter().filter(is_in_session).filter_map(Pid::from_raw) {
            let _ = kill_process(pid, Signal::WINCH);
        }
    }
    Ok(())
}

fn set_size(master: impl AsFd, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(master, size)?)
}
