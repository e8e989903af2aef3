//! What runs beside the load: the progress bar, and the sampling of pool depth and CPU time.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::time::{ClockId, clock_gettime};
use tokio::time::sleep;

use crate::client::Client;
use crate::driver::{Control, Plan};
use crate::report::{PoolDepth, Pools};

const REDRAW: Duration = Duration::from_millis(200);
const SAMPLE_GAP: Duration = Duration::from_millis(100);
const LONGEST_SETTLE: Duration = Duration::from_secs(10);

/// Draws a bar until dropped. It hides itself when stderr is not a terminal.
pub async fn progress(plan: Plan, control: &Control, quiet: bool) -> Infallible {
    if quiet {
        return std::future::pending().await;
    }
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {msg}");
    let bar = ProgressBar::new(1000)
        .with_style(style.expect("the template is valid"))
        .with_prefix(plan.load.to_string())
        .with_finish(ProgressFinish::AndClear);
    loop {
        let (finished, failed) = control.progress();
        let by_time = bar.elapsed().div_duration_f64(plan.duration);
        let by_count = finished as f64 / plan.max_requests as f64;
        bar.set_position((by_time.max(by_count).min(1.0) * 1000.0) as u64);
        bar.set_message(format!("{finished} done, {failed} failed"));
        sleep(REDRAW).await;
    }
}

/// Adds samples to `pools` until dropped.
pub async fn pool_depth(client: &Client, pools: &mut Pools) -> Infallible {
    let start = Instant::now();
    loop {
        match client.pools().await {
            Ok(list) => {
                let at_s = start.elapsed().as_secs_f64();
                for pool in list {
                    let depth = PoolDepth { at_s, ready: pool.ready, target: pool.target };
                    pools.entry(pool.template).or_default().push(depth);
                }
            }
            // Only an admin key may see the pools.
            Err(failure) if failure.has_status(403) => return std::future::pending().await,
            Err(_) => {}
        }
        // Slowing down keeps a run of hours to a few thousand samples.
        sleep(SAMPLE_GAP.max(start.elapsed() / 500)).await;
    }
}

/// The CPU time of the gateway's host, less our own if we share it. `None` without an admin key.
pub async fn cpu_seconds(client: &Client) -> Option<f64> {
    let host = client.metric("simmer_host_cpu_seconds").await.ok()??;
    let own = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).ok()?;
    Some(if client.is_on_loopback() { host - own.as_secs_f64() } else { host })
}

/// Waits for the pools to refill, so that a trial does not pay for the one before it.
pub async fn settle(client: &Client, control: &Control) {
    let start = Instant::now();
    while start.elapsed() < LONGEST_SETTLE && !control.is_stopped() {
        match client.pools().await {
            Ok(pools) if pools.iter().all(|pool| pool.ready >= pool.target) => return,
            Ok(_) => sleep(SAMPLE_GAP).await,
            Err(_) => return sleep(Duration::from_secs(1)).await,
        }
    }
}
