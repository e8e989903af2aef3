//! One kernel's process, and the task that feeds it cells.
//!
//! On its channel a driver reads fields that each end in NUL: `NAME=value` to set a variable or
//! `NAME` to unset one, an empty field, then the code. It answers with a [`CellEvent`] on each
//! line, and an empty line when the cell is done. Output goes to its ordinary streams.

use std::io::Read;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::Signal;
use simmer_protocol::services::{Cell, CellEvent, MAX_ITEM};
use simmer_protocol::{Env, Failure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

use crate::connection::Piece;
use crate::exec::Processes;
use crate::exec::child::Child;
use crate::exec::launch::Launch;
use crate::exec::relay::{Stream, read};
use crate::exec::spares::last_words;
use crate::exec::supervise::KILLED;
use crate::failure::exhausted;
use crate::failure::{Explain, Result};

/// A cell that outlasts its timeout is interrupted, and after this much more its kernel is killed.
const GRACE: Duration = Duration::from_secs(5);
/// An interrupt that comes just before the cell's code starts is lost, so it is repeated.
const AGAIN: Duration = Duration::from_secs(1);
const MAX_WAITING: usize = 128;

pub struct Task {
    pub cell: Cell,
    pub notes: mpsc::Sender<Piece>,
}

pub struct Driver {
    pub group: u64,
    tasks: mpsc::Sender<Task>,
    started: watch::Receiver<Option<Result<()>>>,
}

impl Driver {
    pub fn spawn(processes: &Rc<Processes>, launch: Launch) -> Result<Rc<Self>> {
        let mut child = Child::fork(&processes.groups, &processes.reaper, None, None)
            .or_cannot("start a process")?;
        child.stdin = None;
        processes.is_unused.set(false);
        let ((tasks, queue), (tell, started)) = (mpsc::channel(MAX_WAITING), watch::channel(None));
        let (group, processes) = (child.group, processes.clone());
        tokio::task::spawn_local(async move {
            if let Err(mut failure) = child.start(&launch).await {
                processes.groups.kill(group);
                failure.message.extend(last_words(child).await.map(|words| format!(": {words}")));
                tell.send_replace(Some(Err(failure)));
                return;
            }
            tell.send_replace(Some(Ok(())));
            let env = launch.env.clone();
            Runner { processes, child, launch, env }.serve(queue).await;
        });
        Ok(Rc::new(Self { group, tasks, started }))
    }

    pub async fn ready(&self) -> Result<()> {
        let mut started = self.started.clone();
        let outcome = started.wait_for(Option::is_some).await.ok().and_then(|done| done.clone());
        outcome.unwrap_or_else(|| Err(Failure::invalid("the interpreter did not start")))
    }

    pub fn is_alive(&self) -> bool {
        !self.tasks.is_closed()
    }

    pub fn submit(&self, task: Task) -> Result<()> {
        let refuse = |_| exhausted("the context has ended, or has too many cells waiting".into());
        self.tasks.try_send(task).map_err(refuse)
    }
}

struct Runner {
    processes: Rc<Processes>,
    child: Child,
    launch: Launch,
    /// The variables as the driver was last told them.
    env: Env,
}

impl Runner {
    async fn serve(mut self, mut queue: mpsc::Receiver<Task>) {
        let mut count = 0;
        loop {
            let Task { cell, notes } = tokio::select! {
                biased;
                _ = &mut self.child.exit => break,
                task = queue.recv() => match task {
                    Some(task) if task.notes.is_closed() => continue,
                    Some(task) => task,
                    None => break,
                },
                // Output between cells is dropped, so that it cannot block what runs behind them.
                _ = read(&mut self.child.stdout) => continue,
                _ = read(&mut self.child.stderr) => continue,
            };
            count += 1;
            let _ = notes.send(Piece::item(&CellEvent::Began { count })).await;
            let (death, timed_out) = self.run(&cell, &notes).await;
            if let Some(cause) = &death {
                queue.close();
                let _ = notes.send(died(cause)).await;
            }
            let _ = notes.send(Piece::item(&CellEvent::Finished { timed_out })).await;
            if death.is_some() {
                break;
            }
        }
        queue.close();
        self.processes.groups.kill(self.child.group);
        while let Some(Task { notes, .. }) = queue.recv().await {
            let _ = notes.try_send(died("ended before this cell's turn"));
            let _ = notes.try_send(Piece::item(&CellEvent::Finished { timed_out: false }));
        }
    }

    fn request(&mut self, cell: &Cell) -> Vec<u8> {
        let mut env = self.launch.account.environment(&cell.context);
        env.extend(cell.env.clone());
        let set = env.iter().filter(|(name, value)| self.env.get(*name) != Some(value));
        let unset = self.env.keys().filter(|name| !env.contains_key(*name)).cloned();
        let mut fields: Vec<_> =
            set.map(|(name, value)| format!("{name}={value}")).chain(unset).collect();
        fields.extend([String::new(), cell.code.clone(), String::new()]);
        self.env = env;
        fields.join("\0").into()
    }

    /// Returns how the kernel died, if it did, and whether the cell timed out.
    async fn run(&mut self, cell: &Cell, notes: &mpsc::Sender<Piece>) -> (Option<String>, bool) {
        let (request, processes) = (self.request(cell), self.processes.clone());
        let (pid, group, kills) = (self.child.pid, self.child.group, processes.groups.oom_kills());
        let mut timed_out = false;
        let interrupt = async || -> Option<i32> {
            loop {
                let _ = rustix::process::kill_process_group(pid, Signal::INT);
                tokio::time::sleep(AGAIN).await;
            }
        };
        let on_request = async {
            let mut unwanted = processes.kernels.unwanted.subscribe();
            drop(unwanted.wait_for(|cells| cells.contains(&cell.id)).await);
            interrupt().await
        };
        let watchdog = async {
            if let Some(limit) = cell.timeout_ms {
                tokio::time::sleep(Duration::from_millis(limit)).await;
                timed_out = true;
                let _ = tokio::time::timeout(GRACE, interrupt()).await;
                processes.groups.kill(group);
            }
            std::future::pending().await
        };
        let exit = tokio::select! {
            exit = self.exchange(&request, notes) => exit,
            exit = watchdog => exit,
            exit = on_request => exit,
        };
        let death = exit.map(|code| match code {
            KILLED if processes.groups.oom_kills() > kills => "ran out of memory".into(),
            KILLED if timed_out => "was killed, as the cell would not stop at its timeout".into(),
            code => format!("ended with exit code {code}"),
        });
        (death, timed_out)
    }

    /// Returns the kernel's exit code if it ends before the cell does.
    async fn exchange(&mut self, request: &[u8], notes: &mpsc::Sender<Piece>) -> Option<i32> {
        let Child { channel, stdout, stderr, exit, group, .. } = &mut self.child;
        let (mut answers, mut requests) = channel.split();
        let mut sending = pin!(async {
            let _ = requests.write_all(request).await;
            std::future::pending::<()>().await
        });
        let (mut buffer, mut searched, mut ended) = (Vec::new(), 0, None);
        loop {
            buffer.reserve(16 << 10);
            let output = tokio::select! {
                () = &mut sending => None,
                chunk = read(stdout) => Some((Stream::Stdout, chunk)),
                chunk = read(stderr) => Some((Stream::Stderr, chunk)),
                Ok(1..) = answers.read_buf(&mut buffer) => None,
                code = &mut *exit => {
                    ended = Some(code.map_or(255, |ended| ended.code));
                    None
                }
            };
            if let Some((stream, chunk)) = output {
                let _ = notes.send(Piece::Output(stream, chunk.into())).await;
                continue;
            }
            // What was printed before an event comes before it.
            for (stream, port) in [(Stream::Stdout, &*stdout), (Stream::Stderr, &*stderr)] {
                let Some(file) = port.as_ref().map(|port| port.get_ref()) else { continue };
                let (waiting, mut rest) =
                    (rustix::io::ioctl_fionread(file).unwrap_or(0), Vec::new());
                let _ = file.take(waiting).read_to_end(&mut rest);
                let _ = notes.send(Piece::Output(stream, rest.into())).await;
            }
            if ended.is_some() {
                return ended;
            }
            while let Some(at) = buffer[searched..].iter().position(|byte| *byte == b'\n') {
                let line: Rc<[u8]> = buffer.drain(..=std::mem::take(&mut searched) + at).collect();
                if line.len() == 1 {
                    return None;
                }
                let _ = notes.send(Piece::Item(line)).await;
            }
            searched = buffer.len();
            if searched > MAX_ITEM {
                self.processes.groups.kill(*group);
            }
        }
    }
}

fn died(cause: &str) -> Piece {
    let value = format!("the interpreter {cause}, and its state is lost");
    Piece::item(&CellEvent::Raised { name: "ContextDied".into(), traceback: value.clone(), value })
}
