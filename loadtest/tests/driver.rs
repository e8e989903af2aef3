//! The driver, with operations that need no network. Times are only ever bounded from below.

use std::sync::Arc;
use std::time::Duration;

use simmer_loadtest::driver::{Control, Plan, drive};
use simmer_loadtest::outcome::{Answer, Failure};
use simmer_loadtest::schedule::{Arrivals, Load};
use tokio::sync::Barrier;

const PER_MILLISECOND: Load = Load::Open { rate: 1000.0, arrivals: Arrivals::Constant };

fn plan(load: Load, max_requests: u64) -> Plan {
    let long = Duration::from_secs(60);
    Plan { load, duration: long, max_requests, max_in_flight: 100, timeout: long }
}

#[tokio::test]
async fn a_stalled_generator_shows_in_every_request_that_it_delayed() {
    // The first call blocks the only runtime thread. The others take no time once they start.
    let operation = |serial| async move {
        if serial == 0 {
            std::thread::sleep(Duration::from_millis(300));
        }
        Ok(Answer::default())
    };
    let run = drive(plan(PER_MILLISECOND, 50), Arc::default(), operation).await.unwrap();
    assert_eq!(run.ok, 50);
    assert!(run.latency.unwrap().min_ms >= 250.0);
    assert!(run.send_delay.unwrap().p50_ms >= 250.0);
}

#[tokio::test]
async fn open_loops_and_bursts_do_not_wait_for_answers() {
    for load in [PER_MILLISECOND, Load::Burst { size: 20, gap: Duration::from_secs(1) }] {
        let all_sent = Arc::new(Barrier::new(20));
        let operation = move |_| {
            let all_sent = all_sent.clone();
            async move {
                all_sent.wait().await;
                Ok(Answer::default())
            }
        };
        assert_eq!(drive(plan(load, 20), Arc::default(), operation).await.unwrap().ok, 20);
    }
}

#[tokio::test]
async fn an_arrival_that_cannot_be_sent_is_an_error() {
    let control = Arc::new(Control::default());
    let watched = control.clone();
    let operation = move |_| {
        let control = watched.clone();
        async move {
            while control.progress().1 < 7 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(Answer::default())
        }
    };
    let plan = Plan { max_in_flight: 3, ..plan(PER_MILLISECOND, 10) };
    let run = drive(plan, control, operation).await.unwrap();
    assert_eq!((run.requests, run.ok, run.errors[Failure::NOT_SENT].latency.count), (10, 3, 7));
}

#[tokio::test]
async fn a_request_that_hangs_is_a_timeout() {
    let plan = Plan { timeout: Duration::from_millis(10), ..plan(Load::Closed { clients: 2 }, 5) };
    let run = drive(plan, Arc::default(), |_| std::future::pending()).await.unwrap();
    assert_eq!(run.errors[Failure::TIMEOUT].latency.count, 5);
    assert!(run.latency.is_none());
}

#[tokio::test]
async fn the_duration_ends_a_run_and_so_does_a_stop() {
    let brief = Plan { duration: Duration::from_millis(30), ..plan(PER_MILLISECOND, 1000) };
    let run = drive(brief, Arc::default(), |_| async { Ok(Answer::default()) }).await.unwrap();
    assert_eq!(run.requests, 30);

    for load in
        [Load::Closed { clients: 1 }, Load::Open { rate: 0.02, arrivals: Arrivals::Constant }]
    {
        let control = Arc::new(Control::default());
        let stopper = control.clone();
        let operation = move |_| {
            stopper.stop();
            async { Ok(Answer::default()) }
        };
        assert_eq!(drive(plan(load, 1000), control, operation).await.unwrap().ok, 1);
    }
}
