//! Services: named processes that are started again when they end, and whose latest output is kept.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use rustix::rand::{GetRandomFlags, getrandom};
use simmer_protocol::supervision::{
    Call, Cursor, LOG_BYTES, LastExit, Report, Restart, State, Status, Unit,
};
use simmer_protocol::{Exec, Exit, Limit, Manner, Program, unix_ms};
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::supervise::Supervisor;
use super::{Processes, relay};
use crate::connection::{Reader, Writer, give, hang_up};
use crate::failure::Result;

const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// After a run of this length the back-off starts over.
const STEADY: Duration = Duration::from_secs(10);
/// A service has this long between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const CANNOT_START: i32 = 127;

#[derive(Default)]
pub struct Daemons {
    all: RefCell<BTreeMap<String, Rc<Daemon>>>,
    news: Rc<Notify>,
    /// A service must have ended before its successor starts, which may want the same port.
    changing: Mutex<()>,
}

struct Daemon {
    unit: RefCell<Unit>,
    cursor: Cell<Cursor>,
    status: Cell<Status>,
    log: RefCell<VecDeque<u8>>,
    is_stopping: watch::Sender<bool>,
    task: Cell<Option<JoinHandle<()>>>,
    news: Rc<Notify>,
}

impl Daemon {
    fn new(unit: Unit, news: Rc<Notify>) -> Self {
        let mut instance = [0; 8];
        let _ = getrandom(&mut instance, GetRandomFlags::empty());
        let cursor = Cursor { instance: u64::from_ne_bytes(instance), ..Cursor::default() }.into();
        let (status, log, is_stopping, task) = Default::default();
        Self { unit: unit.into(), cursor, status, log, is_stopping, task, news }
    }

    fn write(&self, data: &[u8]) {
        let mut log = self.log.borrow_mut();
        log.extend(data);
        let excess = log.len().saturating_sub(LOG_BYTES);
        log.drain(..excess);
        self.cursor.update(|it| Cursor { written: it.written + data.len() as u64, ..it });
        self.news.notify_waiters();
    }

    fn set_status(&self, change: impl FnOnce(Status) -> Status) {
        self.status.update(change);
        self.cursor.update(|it| Cursor { changes: it.changes + 1, ..it });
        self.news.notify_waiters();
    }

    /// A character that has only partly arrived is left for the next report.
    fn report(&self, seen: Option<&Cursor>) -> Option<Report> {
        let (mut cursor, mut log) = (self.cursor.get(), self.log.borrow_mut());
        let read = seen.filter(|it| it.instance == cursor.instance).map_or(0, |it| it.written);
        let skipped = log.len().saturating_sub(cursor.written.saturating_sub(read) as usize);
        let mut new = &log.make_contiguous()[skipped..];
        let tail = new.utf8_chunks().last().map_or(&[][..], |it| it.invalid());
        if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            cursor.written -= tail.len() as u64;
            new = &new[..new.len() - tail.len()];
        }
        let log = String::from_utf8_lossy(new).into();
        (seen != Some(&cursor)).then(|| Report { cursor, status: self.status.get(), log })
    }

    async fn is_told_to_stop(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await;
    }
}

/// They all get their time at once.
async fn stop(daemons: Vec<Rc<Daemon>>) {
    daemons.iter().for_each(|daemon| _ = daemon.is_stopping.send_replace(true));
    for task in daemons.iter().filter_map(|daemon| daemon.task.take()) {
        let _ = task.await;
    }
}

impl Daemons {
    /// Whether a start from the disks would find them as they are, given that it leaves out a template's own.
    pub fn is_empty(&self) -> bool {
        let is_over =
            |it: &Rc<Daemon>| it.unit.borrow().revision == 0 && it.status.get().state.is_final();
        self.all.borrow().values().all(is_over)
    }

    pub fn keep_awake(&self) -> bool {
        let asks =
            |it: &Rc<Daemon>| it.unit.borrow().keep_awake && !it.status.get().state.is_final();
        self.all.borrow().values().any(asks)
    }

    fn reports(&self, seen: &BTreeMap<String, Cursor>) -> BTreeMap<String, Report> {
        let all = self.all.borrow();
        all.iter()
            .filter_map(|(name, it)| Some((name.clone(), it.report(seen.get(name))?)))
            .collect()
    }

    async fn wait(&self, seen: &BTreeMap<String, Cursor>) {
        while self.reports(seen).is_empty() {
            self.news.notified().await;
        }
    }
}

impl Processes {
    pub async fn supervise(
        self: &Rc<Self>,
        call: Call,
        reader: &mut Reader,
        writer: &mut Writer,
    ) -> Result<()> {
        let daemons = &self.daemons;
        match call {
            Call::Set(mut units, shared) => {
                for Unit { context, .. } in units.values_mut() {
                    let own = std::mem::replace(&mut context.env, shared.clone());
                    context.env.extend(own);
                }
                self.set_daemons(units).await;
            }
            Call::StopAll => {
                let _changing = daemons.changing.lock().await;
                let all = daemons.all.borrow().values().cloned().collect();
                stop(all).await;
            }
            Call::Report(seen) => give(writer, &daemons.reports(&seen)).await?,
            Call::Wait(seen) => tokio::select! {
                _ = timeout(LONGEST_WAIT, daemons.wait(&seen)) => {}
                () = hang_up(reader) => {}
            },
        }
        Ok(())
    }

    async fn set_daemons(self: &Rc<Self>, units: BTreeMap<String, Unit>) {
        let Daemons { all, news, changing } = &self.daemons;
        let _changing = changing.lock().await;
        let is_outdated = |name: &String, daemon: &mut Rc<Daemon>| {
            daemon.unit.borrow().revision != units.get(name).map_or(0, |unit| unit.revision)
        };
        let outdated = all.borrow_mut().extract_if(.., is_outdated).map(|it| it.1).collect();
        stop(outdated).await;
        for (name, unit) in units {
            if let Some(daemon) = all.borrow().get(&name) {
                daemon.unit.replace(unit);
                continue;
            }
            let daemon = Rc::new(Daemon::new(unit, news.clone()));
            all.borrow_mut().insert(name, daemon.clone());
            daemon.task.set(Some(spawn_local(self.clone().keep_running(daemon.clone()))));
            // The caller may look at its status, or at its process, as soon as this returns.
            while daemon.status.get().state == State::Starting {
                news.notified().await;
            }
        }
        self.was_internal.set(true);
    }

    async fn keep_running(self: Rc<Self>, daemon: Rc<Daemon>) {
        let mut back_off = FIRST_BACK_OFF;
        loop {
            let began = Instant::now();
            let (exit, group) = self.run_once(&daemon).await;
            if *daemon.is_stopping.borrow() {
                break;
            }
            // In a sandbox for one call, a new process would be counted as that call's.
            let restarts = !self.groups.is_whole()
                && match daemon.unit.borrow().restart {
                    Restart::Always => true,
                    Restart::OnFailure => exit.code != 0,
                    Restart::Never => false,
                };
            let Exit { code, signal, out_of_memory, .. } = exit;
            let last_exit = Some(LastExit { code, signal, out_of_memory, at_ms: unix_ms() });
            let ended = if code == 0 { State::Exited } else { State::Failed };
            let state = if restarts { State::Restarting } else { ended };
            daemon.set_status(|it| Status { state, pid: None, last_exit, ..it });
            if !restarts {
                // It may have left a daemon of its own, which a stop must still end.
                daemon.is_told_to_stop().await;
                return self.end_group(group).await;
            }
            group.into_iter().for_each(|group| self.groups.kill(group));
            back_off = if began.elapsed() > STEADY { FIRST_BACK_OFF } else { back_off };
            if timeout(back_off, daemon.is_told_to_stop()).await.is_ok() {
                break;
            }
            back_off = (back_off * 2).min(LONGEST_BACK_OFF);
            daemon.status.update(|it| Status { restarts: it.restarts + 1, ..it });
        }
        daemon.set_status(|it| Status { state: State::Stopped, pid: None, ..it });
    }

    /// Also gives its group, if it had a process.
    async fn run_once(self: &Rc<Self>, daemon: &Daemon) -> (Exit, Option<u64>) {
        let Unit { command, context, has_default_dir, .. } = daemon.unit.borrow().clone();
        if let Some(pem) = &context.trust {
            crate::trust::install(pem);
        }
        let manner =
            Manner { has_default_dir, is_watched: true, merges_output: true, ..Manner::default() };
        let exec =
            Exec { is_internal: true, manner, ..Exec::new(Program::Shell(command), context) };
        let kills_before = self.groups.oom_kills();
        let mut child = match self.start(&exec, None).await {
            Ok(started) => started.child,
            Err(failure) => {
                daemon.write(format!("simmer: {}\n", failure.message).as_bytes());
                return (Exit { code: CANNOT_START, ..Exit::default() }, None);
            }
        };
        let (pid, group, started_ms) =
            (Some(child.pid.as_raw_pid() as u32), child.group, Some(unix_ms()));
        daemon.set_status(|it| Status { state: State::Running, pid, started_ms, ..it });
        let output = relay::output(&mut child, async |_, data: &[u8]| {
            daemon.write(data);
            tokio::task::yield_now().await;
        });
        let stopped = async {
            daemon.is_told_to_stop().await;
            self.end_group(Some(group)).await;
            Limit::Timeout
        };
        let supervisor = Supervisor { groups: &self.groups, group, warned: None, kills_before };
        let (exit, _) = supervisor.run(stopped, output).await;
        self.tidy_later(child);
        if *daemon.is_stopping.borrow() {
            self.await_end(group).await;
        }
        (exit, Some(group))
    }

    async fn end_group(&self, group: Option<u64>) {
        let Some(group) = group else { return };
        for pid in self.groups.members(group) {
            let _ = kill_process(pid, Signal::TERM);
        }
        self.await_end(group).await;
    }

    async fn await_end(&self, group: u64) {
        let deadline = Instant::now() + GRACE;
        while !self.groups.members(group).is_empty() && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
        self.groups.kill(group);
    }
}
