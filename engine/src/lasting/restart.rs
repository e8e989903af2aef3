//! Ending a sandbox's processes on purpose.

use std::sync::Arc;
use std::time::Instant;

use simmer_runtime::{blocking, disk};

use super::{Paused, Reason, Sandbox, Status};
use crate::{Activation, Engine, Result};

impl Engine {
    /// Ends its processes, and starts it from its files. If that is refused, it is left paused.
    pub async fn restart(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        arrived: Instant,
    ) -> Result<Activation> {
        self.transition(sandbox, move |engine, sandbox| async move {
            let _closed = sandbox.close_as(Status::Resuming);
            engine.bring_back(&sandbox).await?;
            engine.end_processes(&sandbox).await?;
            engine.wake(&sandbox).await?;
            Ok(sandbox.report_wake(arrived))
        })
        .await
    }

    /// Only during a turn. Those that were saved to disk end too.
    pub(super) async fn end_processes(&self, sandbox: &Sandbox) -> Result<()> {
        let machine = sandbox.state.lock().phase.machine();
        if let Some(machine) = machine {
            machine.flush().await?;
        }
        {
            let mut state = sandbox.state.lock();
            state.record.paused.get_or_insert(Paused::now(Reason::Host));
            state.unsent.mark();
        }
        self.stop(sandbox).await?;
        let memory = self.backend.saved_files(&self.backend.dir(&sandbox.id)).others;
        // The manifest is last, and must go first.
        Ok(blocking(move || memory.iter().rev().try_for_each(|(_, file)| disk::remove(file)))
            .await?)
    }
}
