//! What one request does in each scenario.

pub mod files;
pub mod judging;
mod options;
mod sandboxes;
mod target;
mod tenants;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::ensure;
use futures_util::{StreamExt, stream};

use self::files::Payload;
use self::options::Kind;
pub use self::options::Options;
use self::sandboxes::Standing;
pub use self::target::Target;
use self::tenants::Tenants;
use crate::driver::Control;
use crate::outcome::{Failure, Outcome};

/// Calls in flight while preparing and cleaning up: few enough not to be refused.
const CHORES_AT_ONCE: usize = 4;

pub struct Scenario {
    target: Arc<Target>,
    work: Work,
    /// Runs on through the trials of a search, so that no program is sent twice.
    serial: AtomicU64,
}

enum Work {
    Run,
    Judging,
    Lifecycle,
    Tenants(Tenants),
    Pause(Standing),
    Fork(Standing),
    Files(Standing, Payload),
}

impl Scenario {
    /// Creates what the requests need. Whatever the result, call [`Target::clean_up`] afterwards.
    pub async fn prepare(target: Arc<Target>, control: &Control) -> anyhow::Result<Self> {
        let work = match target.options.scenario {
            Kind::Run => Work::Run,
            Kind::Judge | Kind::Judge0 | Kind::Piston | Kind::Sandboxfusion => Work::Judging,
            Kind::Lifecycle => Work::Lifecycle,
            Kind::Tenants => Work::Tenants(Tenants::create(&target, control).await?),
            Kind::Pause => Work::Pause(Standing::create(&target, control).await?),
            Kind::Fork => Work::Fork(Standing::create(&target, control).await?),
            Kind::Files => {
                let payload = Payload::new(target.options.file_size);
                Work::Files(Standing::create(&target, control).await?, payload)
            }
        };
        Ok(Self { target, work, serial: AtomicU64::new(0) })
    }

    pub async fn request(&self) -> Outcome {
        let (target, serial) = (&*self.target, self.serial.fetch_add(1, Ordering::Relaxed));
        match &self.work {
            Work::Run => {
                let template = target.options.template.as_deref();
                Ok(target.client.exec(&["run"], &target.program(serial), template).await?.into())
            }
            Work::Judging => judging::request(target).await,
            Work::Lifecycle => sandboxes::lifecycle(target, serial).await,
            Work::Tenants(tenants) => tenants.request(target, serial).await,
            Work::Pause(standing) => {
                sandboxes::pause(target, &standing.take(serial).await, serial).await
            }
            Work::Fork(standing) => {
                sandboxes::fork(target, &standing.take(serial).await, serial).await
            }
            Work::Files(standing, payload) => {
                let id = standing.take(serial).await;
                files::round_trip(&target.client, &id, files::PATH, payload.variant(serial)).await
            }
        }
    }
}

/// Makes `count` things. After a failure it starts no more, but lets those under way finish: a
/// call that is dropped could create something after the clean-up has looked for it.
async fn make_many<T, Fut>(
    count: u32,
    control: &Control,
    make: impl Fn(u32) -> Fut,
) -> anyhow::Result<Vec<T>>
where
    Fut: Future<Output = Result<T, Failure>>,
{
    let mut made = Vec::new();
    for first in (0..count).step_by(CHORES_AT_ONCE) {
        ensure!(!control.is_stopped(), "interrupted");
        let batch = stream::iter(first..count).take(CHORES_AT_ONCE).map(&make);
        for result in batch.buffered(CHORES_AT_ONCE).collect::<Vec<_>>().await {
            made.push(result?);
        }
    }
    Ok(made)
}
