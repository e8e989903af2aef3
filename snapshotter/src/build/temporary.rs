//! A sandbox that a build uses for a while.

use std::sync::Arc;

use async_trait::async_trait;
use simmer_common::{Result, Tasks};
use simmer_runtime::{Machine, Resources};

/// The memory stays promised until this is dropped.
pub type Ticket = Box<dyn Send + Sync>;

/// Builds take their sandboxes' memory from the host's budget, which the pools keep.
#[async_trait]
pub trait MemoryBudget: Send + Sync {
    async fn admit(&self, resources: &Resources) -> Result<Ticket>;
}

/// Dropping this destroys the sandbox.
pub struct Temporary {
    pub machine: Arc<dyn Machine>,
    ticket: Option<Ticket>,
    tasks: Tasks,
}

impl Temporary {
    pub fn new(machine: Arc<dyn Machine>, ticket: Ticket, tasks: &Tasks) -> Self {
        Self { machine, ticket: Some(ticket), tasks: tasks.clone() }
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let (machine, ticket) = (self.machine.clone(), self.ticket.take());
        self.tasks.spawn(async move {
            if let Err(error) = machine.destroy().await {
                let error = format!("{error:#}");
                tracing::error!(sandbox = machine.id(), error, "cannot destroy a sandbox");
            }
            drop(ticket);
        });
    }
}
