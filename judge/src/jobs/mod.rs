//! Work that is accepted now and done later, by whichever host has room.
//!
//! A job is a row in the store from before it is answered until it expires. What it asks for is the
//! gateway's business, which does it as [`Work`].

mod callbacks;
mod queue;
mod work;
mod worker;

use std::sync::Arc;

use simmer_common::Tasks;
pub use simmer_store::{JobRow, JobStatus};

pub use self::queue::{Jobs, NewJob};
pub use self::work::{Callback, Failure, Work};

/// Starts running the queue's jobs, `parallel` at once for each team, and reporting on them.
pub(crate) fn start(jobs: Arc<Jobs>, work: Arc<dyn Work>, parallel: usize, tasks: &Tasks) {
    tasks.spawn(
        worker::Worker::new(jobs.clone(), work.clone(), parallel).run(tasks.closing().clone()),
    );
    let callbacks = Arc::new(callbacks::Callbacks { jobs: jobs.clone(), work });
    tasks.spawn_loop(simmer_egress::outbox::keep_sending(jobs.egress.clone(), callbacks));
    tasks.spawn_loop(async move { jobs.keep_expiring().await });
}
