//! The Prometheus recorder, and the spans of traces.

mod spans;

use std::time::Duration;

use axum::extract::Request;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use self::spans::JoinTrace;

pub const BUCKETS: [f64; 19] = [
    0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0015, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
    0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
];

const UPLOAD_BUCKETS: [f64; 11] =
    [0.05, 0.25, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0];

pub struct Telemetry {
    metrics: PrometheusHandle,
    traces: Option<JoinTrace>,
}

impl Telemetry {
    /// Once per process, before anything is measured. `traces` is `None` if they are off.
    pub fn install(traces: Option<JoinTrace>) -> anyhow::Result<Self> {
        let handle = (PrometheusBuilder::new().set_buckets(&BUCKETS)?)
            .set_buckets_for_metric(Matcher::Full("simmer_upload_seconds".into()), &UPLOAD_BUCKETS)?
            .install_recorder()?;
        for (name, help) in [
            ("simmer_activation_seconds", "From a request's arrival to a ready sandbox"),
            ("simmer_boot_seconds", "Each phase of starting a sandbox"),
            (
                "simmer_first_output_seconds",
                "From a request's arrival to its program's first output",
            ),
            ("simmer_turn_wait_seconds", "A build's or a case's wait for its turn"),
            ("simmer_pause_seconds", "Pausing a sandbox"),
            ("simmer_wake_seconds", "Waking a sandbox"),
            ("simmer_upload_seconds", "Uploading a sandbox to object storage"),
        ] {
            metrics::describe_histogram!(name, help);
        }
        for (name, help) in [
            ("simmer_pool_ready", "Members waiting for a claim"),
            ("simmer_pool_target", "Members that the pool aims to hold"),
            ("simmer_sandboxes", "Sandboxes by state"),
            ("simmer_hosts", "The cluster's hosts by status, as this one sees them"),
            ("simmer_lease_seconds", "Left until this host's lasting sandboxes would be frozen"),
            ("simmer_upload_lag_seconds", "The age of the oldest change that is not uploaded"),
            ("simmer_host_cpu_seconds", "CPU time that the whole host has used since it booted"),
            ("simmer_host_cores", "The cores of the whole host"),
            ("simmer_disk_bytes", "The size and free space of the data folder's file system"),
            ("simmer_tenants", "Tenants by their sandbox's state"),
            ("simmer_memory_bytes", "The memory budget, and what sandboxes use and were promised"),
        ] {
            metrics::describe_gauge!(name, help);
        }
        for (name, help) in [
            ("simmer_pool_failures_total", "Refills that failed"),
            ("simmer_forwarded_total", "Requests passed to another host"),
            ("simmer_storage_bytes_total", "Bytes to and from object storage"),
            ("simmer_upload_failures_total", "Uploads that failed"),
            ("simmer_recoveries_total", "Sandboxes that went back to their last upload"),
            ("simmer_http_requests_total", "Requests answered"),
            ("simmer_preview_requests_total", "Requests to published ports"),
            ("simmer_egress_connections_total", "Connections that sandboxes asked for"),
            ("simmer_network_log_dropped_total", "Entries left out of the network log"),
            ("simmer_builds_total", "Builds of submissions, by whether they were cached"),
            ("simmer_cases_total", "Cases judged, by verdict"),
            ("simmer_jobs_total", "Jobs that this host has ended, by status"),
            ("simmer_refused_total", "Requests refused with a 429"),
        ] {
            metrics::describe_counter!(name, help);
        }
        for reason in ["memory", "queue", "rate", "quota"] {
            metrics::counter!("simmer_refused_total", "reason" => reason).increment(0);
        }
        for name in ["simmer_upload_failures_total", "simmer_recoveries_total"] {
            metrics::counter!(name).increment(0);
        }
        // Samples pile up until they are folded into buckets, whether or not anyone scrapes.
        let upkeep = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                upkeep.run_upkeep();
            }
        });
        Ok(Self { metrics: handle, traces })
    }

    pub fn render(&self) -> String {
        if let Ok(busy) = simmer_sys::procfs::busy_time() {
            metrics::gauge!("simmer_host_cpu_seconds").set(busy);
        }
        if let Ok(cores) = simmer_sys::procfs::cores() {
            metrics::gauge!("simmer_host_cores").set(cores as f64);
        }
        self.metrics.render()
    }

    pub(crate) fn span(&self, route: Option<&str>, request: &Request) -> spans::RequestSpan {
        spans::open(self.traces, route, request)
    }
}
