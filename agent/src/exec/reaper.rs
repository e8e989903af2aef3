//! Reaping: as PID 1, the agent inherits every orphan.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use rustix::process::{Pid, WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Reaper {
    watched: RefCell<BTreeMap<i32, oneshot::Sender<i32>>>,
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

    /// Resolves to the exit code. Call it before yielding after a fork, or the exit can be missed.
    pub fn watch(&self, pid: Pid) -> oneshot::Receiver<i32> {
        let (sender, receiver) = oneshot::channel();
        self.watched.borrow_mut().insert(pid.as_raw_pid(), sender);
        receiver
    }

    fn reap(&self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let by_signal = status.terminating_signal().map(|signal| 128 + signal);
            // A stop is reported too, if a child has made us its tracer.
            let Some(code) = status.exit_status().or(by_signal) else { continue };
            if let Some(watcher) = self.watched.borrow_mut().remove(&pid.as_raw_pid()) {
                let _ = watcher.send(code);
            }
        }
    }
}
