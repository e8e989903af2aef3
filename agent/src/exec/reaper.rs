//! Reaping: as PID 1, the agent inherits every orphan.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::rc::Rc;

use rustix::process::Pid;
use simmer_sys::process::{Reaped, reap};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Clone, Copy, Default)]
pub struct Ended {
    /// This is as a shell reports it.
    pub code: i32,
    pub signal: Option<i32>,
    /// These two are zero for an interpreter that has only said that it is done.
    pub cpu_us: u64,
    pub peak_memory_kib: u64,
}

impl Ended {
    /// Stands for an end that was not seen.
    pub const UNKNOWN: Self = Self { code: 255, signal: None, cpu_us: 0, peak_memory_kib: 0 };
}

#[derive(Default)]
pub struct Reaper {
    watched: RefCell<BTreeMap<i32, oneshot::Sender<Ended>>>,
}

impl Reaper {
    pub fn start() -> io::Result<Rc<Self>> {
        let mut exits = signal(SignalKind::child())?;
        let reaper = Rc::new(Self::default());
        let this = reaper.clone();
        tokio::task::spawn_local(async move {
            while exits.recv().await.is_some() {
                this.reap();
            }
        });
        Ok(reaper)
    }

    /// Call this before yielding after a fork, or the exit can be missed.
    pub fn watch(&self, pid: Pid) -> oneshot::Receiver<Ended> {
        let (sender, receiver) = oneshot::channel();
        self.watched.borrow_mut().insert(pid.as_raw_pid(), sender);
        receiver
    }

    fn reap(&self) {
        while let Some(Reaped { pid, status, cpu_us, peak_memory_kib }) = reap() {
            let signal = status.signal();
            // A stop is reported too, if a child has made us its tracer.
            let Some(code) = status.code().or(signal.map(|signal| 128 + signal)) else { continue };
            if let Some(watcher) = self.watched.borrow_mut().remove(&pid) {
                let _ = watcher.send(Ended { code, signal, cpu_us, peak_memory_kib });
            }
        }
    }
}
