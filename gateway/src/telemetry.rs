//! The Prometheus recorder.

use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

pub const BUCKETS: [f64; 19] = [
    0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0015, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
    0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
];

pub struct Telemetry(PrometheusHandle);

impl Telemetry {
    /// Once per process, before anything is measured.
    pub fn install() -> anyhow::Result<Self> {
        let handle = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
        for (name, help) in [
            ("simmer_activation_seconds", "From a request's arrival to a ready sandbox"),
            ("simmer_boot_seconds", "Each phase of starting a sandbox"),
            (
                "simmer_first_output_seconds",
                "From a request's arrival to its program's first output",
            ),
            ("simmer_pause_seconds", "Pausing a sandbox"),
            ("simmer_wake_seconds", "Waking a sandbox"),
        ] {
            metrics::describe_histogram!(name, help);
        }
        for (name, help) in [
            ("simmer_pool_ready", "Members waiting for a claim"),
            ("simmer_pool_target", "Members that the pool aims to hold"),
            ("simmer_sandboxes", "Sandboxes by state"),
            ("simmer_tenants", "Tenants by their sandbox's state"),
            ("simmer_memory_bytes", "The memory budget, and what sandboxes use and were promised"),
        ] {
            metrics::describe_gauge!(name, help);
        }
        for (name, help) in [
            ("simmer_pool_failures_total", "Refills that failed"),
            ("simmer_http_requests_total", "Requests answered"),
            ("simmer_refused_total", "Requests refused with a 429"),
        ] {
            metrics::describe_counter!(name, help);
        }
        for reason in ["memory", "queue", "rate", "quota"] {
            metrics::counter!("simmer_refused_total", "reason" => reason).increment(0);
        }
        // Samples pile up until they are folded into buckets, whether or not anyone scrapes.
        let upkeep = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                upkeep.run_upkeep();
            }
        });
        Ok(Self(handle))
    }

    pub fn render(&self) -> String {
        self.0.render()
    }
}
