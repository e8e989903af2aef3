//! One load test from start to end: check the gateway, prepare, measure, clean up.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{self, Client};
use crate::driver::{self, Control, Plan};
use crate::measurement::Measurement;
use crate::report::{self, Pools, Report, SearchResult, Trial};
use crate::scenario::{Scenario, Target};
use crate::schedule::Load;
use crate::search::Search;
use crate::{Args, watch};

/// `timeout` signals its child and then the whole process group, which must count as once.
const SAME_SIGNAL: Duration = Duration::from_millis(250);

pub async fn load_test(args: &Args) -> anyhow::Result<Report> {
    let url = args.url.as_deref().unwrap_or(client::DEFAULT_URL);
    let client = Client::with_key_in(
        args.scenario.key_header(),
        url,
        args.api_key.as_deref(),
        args.load.timeout,
    )?;
    if !args.scenario.is_dialect() {
        await_gateway(&client, args.load.timeout).await?;
    } else if args.scenario.template.is_some() {
        bail!("a dialect cannot name a template: set judge.template in the gateway's settings");
    }

    let control = Arc::new(Control::default());
    let target = Arc::new(Target::new(client, args.scenario.clone()));
    let test = async {
        let measured = match Scenario::prepare(target.clone(), &control).await {
            Ok(scenario) => {
                let test =
                    Test { args, target: &target, scenario: Arc::new(scenario), control: &control };
                if args.load.search {
                    test.search().await
                } else {
                    test.once(args.load.plan()).await
                }
            }
            Err(error) => Err(error.context("cannot prepare the scenario")),
        };
        (measured, target.clean_up().await)
    };
    let (measured, cleaned) = tokio::select! {
        results = test => results,
        error = interrupts(&control) => {
            error?;
            bail!("interrupted twice; look for sandboxes and tenants marked {}", target.run_id());
        }
    };
    let leftovers = cleaned.err().map(|error| format!("{error:#}"));
    if let (Err(_), Some(leftovers)) = (&measured, &leftovers) {
        eprintln!("warning: {leftovers}");
    }
    let mut report = measured?;
    report.violations.extend(leftovers);
    report.interrupted = control.is_stopped();
    Ok(report)
}

/// Turns a wrong URL or key into one clear error rather than a run full of failures.
async fn await_gateway(client: &Client, patience: Duration) -> anyhow::Result<()> {
    let url = client.url();
    client::call(client.get(&["health"]))
        .await
        .with_context(|| format!("no gateway answers at {url}"))?;
    if let Err(failure) = client::call(client.get(&["sandboxes"]).query(&[("limit", 1)])).await
        && failure.has_status(401)
    {
        bail!("{url} needs a valid key in --api-key or SIMMER_API_KEY: {failure}");
    }
    let start = Instant::now();
    while let Err(failure) = client::call(client.get(&["ready"])).await {
        if start.elapsed() >= patience {
            eprintln!("warning: testing a gateway that is not ready: {failure}");
            break;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Stops the load at the first signal, which leaves time to clean up, and returns at the second.
async fn interrupts(control: &Control) -> std::io::Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut first = None;
    loop {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        if first.get_or_insert_with(Instant::now).elapsed() > SAME_SIGNAL {
            return Ok(());
        }
        if !control.is_stopped() {
            control.stop();
            eprintln!("\nstopping; interrupt again to skip the clean-up");
        }
    }
}

struct Test<'a> {
    args: &'a Args,
    target: &'a Target,
    scenario: Arc<Scenario>,
    control: &'a Arc<Control>,
}

impl Test<'_> {
    async fn once(&self, plan: Plan) -> anyhow::Result<Report> {
        let started_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let client = &self.target.client;
        let cpu_before = watch::cpu_seconds(client).await;
        let (measurement, pools) = self.measure(plan).await?;
        let mut cpu_ms_each = None;
        if let Some(before) = cpu_before.filter(|_| measurement.ok > 0) {
            // What the run took from the pools is paid for only as they refill.
            watch::settle(client, self.control).await;
            let used = watch::cpu_seconds(client).await.map(|after| (after - before).max(0.0));
            cpu_ms_each = used.map(|seconds| 1e3 * seconds / measurement.ok as f64);
        }
        Ok(Report {
            format: report::FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            started_at,
            url: self.target.client.url().into(),
            scenario: self.args.scenario.to_string(),
            load: plan.load.to_string(),
            interrupted: false,
            violations: self.args.thresholds.violations(&measurement),
            file_bytes: self.args.scenario.file_bytes(),
            search: None,
            cpu_ms_each,
            measurement,
            pools,
        })
    }

    async fn measure(&self, plan: Plan) -> anyhow::Result<(Measurement, Pools)> {
        let scenario = self.scenario.clone();
        let operation = move |_| {
            let scenario = scenario.clone();
            async move { scenario.request().await }
        };
        let mut pools = Pools::new();
        let measurement = tokio::select! {
            biased;
            never = watch::pool_depth(&self.target.client, &mut pools) => match never {},
            never = watch::progress(plan, self.control, self.args.quiet) => match never {},
            measurement = driver::drive(plan, self.control.clone(), operation) => measurement?,
        };
        Ok((measurement, pools))
    }

    /// Reports the best trial that held, or the last one if none did.
    async fn search(&self) -> anyhow::Result<Report> {
        let flags = &self.args.load;
        let mut search = Search::new(flags.rate, flags.max_rate);
        let (mut shown, mut trials) = (None, Vec::new());
        while let Some(rate) = search.next_rate() {
            watch::settle(&self.target.client, self.control).await;
            let load = Load::Open { rate, arrivals: flags.arrivals };
            let report = self.once(Plan { load, ..flags.plan() }).await?;
            if self.control.is_stopped() {
                shown.get_or_insert(report);
                break;
            }
            let held = report.violations.is_empty();
            search.record(rate, held);
            trials.push(Trial::of(rate, &report));
            // A wrong answer is a fault, not a sign of load, so no lower rate makes up for it.
            let wrong = report.measurement.wrong_answers() > 0;
            if held || wrong || search.best().is_none() {
                shown = Some(report);
            }
            if wrong {
                break;
            }
        }
        let mut report = shown.context("the search tried no rate")?;
        let best_rate = search.best();
        let at_ceiling = best_rate.is_some_and(|rate| rate >= flags.max_rate);
        report.search = Some(SearchResult { best_rate, at_ceiling, trials });
        Ok(report)
    }
}
