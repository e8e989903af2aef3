//! Launchers and zygotes as things on the host: each a folder, a cgroup and a process.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::host::RESIDENT_PREFIX;
use crate::{Control, Host, Process, Sandboxes};

/// The work of making and removing a backend's residents, which a shutdown waits for.
#[derive(Clone)]
pub struct Residents {
    host: Arc<Host>,
    tasks: TaskTracker,
    closing: CancellationToken,
}

impl Residents {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, tasks: TaskTracker::new(), closing: CancellationToken::new() }
    }

    /// Does nothing once the runtime is gone. The next start then sweeps up what is left.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.tasks.spawn_on(work, &runtime);
        }
    }

    pub async fn until_closing<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.closing.run_until_cancelled(work).await
    }

    pub async fn shut_down(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Destroyed when dropped, however much of it has been made.
pub struct Resident {
    pub id: String,
    pub process: OnceLock<Process>,
    pub residents: Residents,
    /// What no other may have until this one is gone.
    holds: Option<Arc<dyn Any + Send + Sync>>,
}

impl Resident {
    pub fn new(residents: &Residents, holds: Option<Arc<dyn Any + Send + Sync>>) -> Self {
        let id = format!("{RESIDENT_PREFIX}{}", uuid::Uuid::new_v4().simple());
        Self { id, process: OnceLock::new(), residents: residents.clone(), holds }
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.residents.host
    }

    pub fn has_died(&self) -> bool {
        self.process.get().is_some_and(Control::has_ended)
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        let (host, id) = (self.host().clone(), std::mem::take(&mut self.id));
        let (process, holds) = (self.process.take(), self.holds.take());
        self.residents.spawn(async move {
            let destroyed = match process {
                Some(process) => process.destroy().await,
                None => host.destroy(&id).await,
            };
            if let Err(error) = destroyed {
                tracing::error!(id, error = format!("{error:#}"), "cannot destroy a slot");
                // Its processes may live on, so their ids must never be given to others.
                std::mem::forget(holds);
            }
        });
    }
}
