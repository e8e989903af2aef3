//! A sandbox that has no record: waiting in a pool, or serving one call.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use simmer_common::Tasks;
use simmer_protocol::Language;
use simmer_runtime::{Lifetime, Machine, cores};
use simmer_snapshotter::Template;
use tokio::sync::Notify;

use crate::admission::Ticket;

/// What is made ready ahead of a claim, though a sandbox works without.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Extras {
    pub languages: Vec<Language>,
    /// Whether a process waits to run a command.
    pub shell: bool,
    /// Whether it has made a trial run.
    pub rehearsed: bool,
    pub network: bool,
    /// Whether it trusts the authority that secrets need.
    pub secrets: bool,
    /// Whether its disk is ready to be a lasting sandbox's.
    pub durable: bool,
}

/// Dropping a member destroys it, so that no path through a request can leak one or use it twice.
pub struct Member {
    pub machine: Arc<dyn Machine>,
    pub lifetime: Lifetime,
    pub template: Arc<Template>,
    pub extras: Extras,
    pub(super) ticket: Option<Ticket>,
    reaper: Arc<Reaper>,
}

impl Member {
    pub fn new(
        machine: Arc<dyn Machine>,
        lifetime: Lifetime,
        template: Arc<Template>,
        ticket: Ticket,
        reaper: Arc<Reaper>,
    ) -> Self {
        reaper.members.fetch_add(1, Relaxed);
        Self {
            machine,
            lifetime,
            template,
            extras: Extras::default(),
            ticket: Some(ticket),
            reaper,
        }
    }

    /// Hands the sandbox over to a lasting owner.
    pub fn keep(mut self) -> Option<Ticket> {
        self.ticket.take()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.reaper.members.fetch_sub(1, Relaxed);
        if let Some(ticket) = self.ticket.take() {
            self.reaper.retire(self.machine.clone(), ticket);
        }
    }
}

/// Destroys members after their requests have been answered.
pub struct Reaper {
    tasks: Tasks,
    members: AtomicUsize,
    backlog: AtomicUsize,
    progress: Notify,
}

impl Reaper {
    pub fn new(tasks: Tasks) -> Arc<Self> {
        let (members, backlog) = Default::default();
        Arc::new(Self { tasks, members, backlog, progress: Notify::new() })
    }

    pub fn members(&self) -> usize {
        self.members.load(Relaxed)
    }

    fn retire(self: &Arc<Self>, machine: Arc<dyn Machine>, ticket: Ticket) {
        let (this, backlog) = (self.clone(), self.backlog.fetch_add(1, Relaxed));
        self.tasks.spawn(async move {
            // The reply goes first.
            tokio::time::sleep(Duration::from_millis(1)).await;
            // Teardown yields the CPU, but not so much that it falls behind.
            let _ = machine.set_background(backlog < 2 * cores());
            if let Err(error) = machine.destroy().await {
                tracing::error!(
                    sandbox = machine.id(),
                    error = format!("{error:#}"),
                    "cannot destroy a sandbox"
                );
            }
            drop(ticket);
            this.backlog.fetch_sub(1, Relaxed);
            this.progress.notify_waiters();
        });
    }

    /// Whether a teardown was under way, and has now given its memory back.
    pub async fn wait_for_one(&self) -> bool {
        let progress = self.progress.notified();
        self.backlog.load(Relaxed) > 0
            && tokio::time::timeout(Duration::from_secs(5), progress).await.is_ok()
    }
}
