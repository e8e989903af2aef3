//! Jobs: processes that any number of connections can follow, leave and feed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use simmer_protocol::services::{JobCall, JobEvent, JobLabel, NewJob, Selector};
use simmer_protocol::{Exec, Failure, Frame, Limit, Program, Request, WORKSPACE};
use tokio::sync::mpsc;

use super::child::{Child, Port, resize};
use super::supervise::Supervisor;
use super::{Processes, relay};
use crate::account::Account;
use crate::connection::{self, Piece, give};
use crate::connection::{Reader, Writer};
use crate::failure::missing;
use crate::failure::{Explain, Result};

/// How much of its latest output a job keeps while nobody follows it.
const BACKLOG: usize = 256 << 10;
/// How many jobs that ended with nobody following wait to tell of it.
const UNCLAIMED: usize = 16;

pub struct Job {
    pid: Pid,
    label: JobLabel,
    terminal: bool,
    stdin: RefCell<Option<Rc<Port>>>,
    signalled: Cell<Option<i32>>,
    ended: Cell<bool>,
    followers: RefCell<Vec<mpsc::Sender<Piece>>>,
    /// The output that nobody has read, and its size.
    backlog: RefCell<(VecDeque<Piece>, usize)>,
}

impl Job {
    fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    /// A slow follower slows the job. Returns whether there was one.
    async fn publish(&self, note: Piece) -> bool {
        loop {
            self.followers.borrow_mut().retain(|follower| !follower.is_closed());
            let (followers, mut delivered) = (self.followers.borrow().clone(), false);
            if followers.is_empty() {
                break;
            }
            for follower in followers {
                delivered |= follower.send(note.clone()).await.is_ok();
            }
            if delivered {
                return true;
            }
        }
        let (notes, weight) = &mut *self.backlog.borrow_mut();
        *weight += note.weight();
        notes.push_back(note);
        while *weight > BACKLOG {
            *weight -= notes.pop_front().map_or(*weight, |old| old.weight());
        }
        false
    }

    async fn follow(&self, reader: &mut Reader, writer: &mut Writer) -> Result<()> {
        let (follower, notes) = mpsc::channel(2);
        self.followers.borrow_mut().extend((!self.ended.get()).then_some(follower));
        let (missed, _) = self.backlog.take();
        give(writer, &JobEvent::Running { pid: self.pid(), terminal: self.terminal }).await?;
        for note in missed {
            note.send(writer).await.or_cannot("answer")?;
        }
        connection::relay(notes, reader, writer).await
    }

    fn stdin(&self) -> Result<Rc<Port>> {
        let closed = || Failure::invalid("the process's standard input is not open");
        self.stdin.borrow().clone().ok_or_else(closed)
    }
}

/// Agent frameworks make `/workspace` as the job's user, but templates come with it, as root's
/// mount point. While nothing is mounted or written there, it goes to the first other user.
fn offer_workspace(user: &str) -> Option<()> {
    let folder = fs::symlink_metadata(WORKSPACE).ok().filter(|it| it.is_dir() && it.uid() == 0)?;
    let is_free = folder.dev() == fs::metadata("/").ok()?.dev()
        && fs::read_dir(WORKSPACE).ok()?.next().is_none();
    let owner = Account::find(user).ok().filter(|owner| is_free && owner.uid != 0)?;
    lchown(WORKSPACE, Some(owner.uid), Some(owner.gid)).ok()
}

impl Processes {
    pub async fn job(
        self: &Rc<Self>,
        call: JobCall,
        reader: &mut Reader,
        writer: &mut Writer,
    ) -> Result<()> {
        match call {
            JobCall::Start(new) => self.start_job(new).await?.follow(reader, writer).await,
            JobCall::Follow(selector) => {
                let job = self.find_job(&selector, true)?;
                if job.ended.get() {
                    self.forget(&job);
                }
                job.follow(reader, writer).await
            }
            JobCall::List => {
                let jobs = self.jobs.borrow().clone();
                let running = jobs.iter().filter(|job| !job.ended.get());
                give(writer, &running.map(|job| (job.pid(), &job.label)).collect::<Vec<_>>()).await
            }
            JobCall::Input(selector) => {
                let stdin = self.find_job(&selector, false)?.stdin()?;
                while let Ok(Some(Frame::Data(data))) = reader.next::<Request>().await {
                    relay::write_all(&stdin, &data).await.or_cannot("write to the process")?;
                }
                Ok(())
            }
            JobCall::CloseStdin(selector) => match self.find_job(&selector, false)? {
                job if job.terminal => Err(Failure::invalid("a terminal ends input with Ctrl-D")),
                job => {
                    job.stdin.take();
                    Ok(())
                }
            },
            JobCall::Resize(selector, size) => {
                let job = self.find_job(&selector, false)?;
                resize(&*job.stdin()?, size, job.pid).or_cannot("resize the terminal")
            }
            JobCall::Signal(selector, number) => {
                let job = self.find_job(&selector, false)?;
                let signal = Signal::from_named_raw(number)
                    .ok_or_else(|| Failure::invalid(format!("there is no signal {number}")))?;
                job.signalled.set(Some(number));
                rustix::process::kill_process_group(job.pid, signal).or_cannot("send the signal")
            }
        }
    }

    fn find_job(&self, selector: &Selector, even_ended: bool) -> Result<Rc<Job>> {
        let matches = |job: &&Rc<Job>| match selector {
            _ if job.ended.get() && !even_ended => false,
            Selector::Pid(pid) => job.pid() == *pid,
            Selector::Tag(tag) => job.label.tag.as_ref() == Some(tag),
        };
        self.jobs.borrow().iter().rfind(matches).cloned().ok_or_else(|| match selector {
            Selector::Pid(pid) => missing(format!("there is no process {pid}")),
            Selector::Tag(tag) => missing(format!("there is no process tagged {tag:?}")),
        })
    }

    fn forget(&self, job: &Rc<Job>) {
        self.jobs.borrow_mut().retain(|other| !Rc::ptr_eq(other, job));
    }

    /// The caller must follow it before it yields, or the first output can go to the backlog.
    async fn start_job(self: &Rc<Self>, new: NewJob) -> Result<Rc<Job>> {
        let NewJob { label, context, stdin, terminal, timeout_ms } = new;
        if let Some(pem) = &context.trust {
            crate::trust::install(pem);
        }
        offer_workspace(&context.user);
        let program = Program::Argv(label.argv.clone());
        let exec = Exec { stdin, terminal, timeout_ms, ..Exec::new(program, context) };
        let kills_before = self.groups.oom_kills();
        let mut child = self.start(&exec, None).await?.child;
        let job = Rc::new(Job {
            pid: child.pid,
            label,
            terminal: child.terminal,
            stdin: child.stdin.take().map(Rc::new).into(),
            signalled: None.into(),
            ended: false.into(),
            followers: RefCell::default(),
            backlog: RefCell::default(),
        });
        self.jobs.borrow_mut().push(job.clone());
        tokio::task::spawn_local(self.clone().tend(job.clone(), child, timeout_ms, kills_before));
        Ok(job)
    }

    async fn tend(self: Rc<Self>, job: Rc<Job>, mut child: Child, limit: Option<u64>, kills: u64) {
        let group = child.group;
        let output = relay::output(&mut child, async |stream, data: &[u8]| {
            if !data.is_empty() {
                job.publish(Piece::Output(stream, data.into())).await;
            }
        });
        let late = async {
            tokio::time::sleep(limit.map_or(Duration::MAX, Duration::from_millis)).await;
            Limit::Timeout
        };
        let supervisor =
            Supervisor { groups: &self.groups, group, warned: None, kills_before: kills };
        let (exit, _) = supervisor.run(late, output).await;
        self.tidy_later(child);
        job.stdin.take();
        let signal = job.signalled.get().filter(|signal| exit.code == 128 + signal);
        if job.publish(Piece::item(&JobEvent::Ended { exit, signal })).await {
            self.forget(&job);
        }
        job.ended.set(true);
        job.followers.take();
        let mut jobs = self.jobs.borrow_mut();
        let mut excess =
            jobs.iter().filter(|job| job.ended.get()).count().saturating_sub(UNCLAIMED);
        jobs.retain(|job| {
            let goes = excess > 0 && job.ended.get();
            excess -= usize::from(goes);
            !goes
        });
    }
}
