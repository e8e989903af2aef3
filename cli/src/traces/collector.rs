//! Finding the collector, and saying when it stops taking spans.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use opentelemetry_otlp::{WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use reqwest::Url;

use crate::config::variable;

const ANSWER_WITHIN: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Collector {
    exporter: opentelemetry_otlp::SpanExporter,
    /// This is for the log, since the whole URL may hold a password.
    origin: String,
    is_failing: AtomicBool,
}

impl Collector {
    /// The standard variables override `endpoint`.
    pub fn find(endpoint: Option<&str>) -> Result<Option<Self>> {
        let base = variable("OTEL_EXPORTER_OTLP_ENDPOINT").or(endpoint.map(Into::into));
        let url = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
            .or(base.map(|base| format!("{}/v1/traces", base.trim_end_matches('/'))));
        let is =
            |name, value: &str| variable(name).is_some_and(|it| it.eq_ignore_ascii_case(value));
        let is_off = is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none");
        let Some(url) = url.filter(|_| !is_off) else { return Ok(None) };

        let url = Url::parse(&url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url =
            url.context("the traces' endpoint must be a URL, such as http://localhost:4318")?;
        let protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
            .or_else(|| variable("OTEL_EXPORTER_OTLP_PROTOCOL"));
        ensure!(
            protocol.is_none_or(|protocol| protocol == "http/protobuf"),
            "traces are sent only as http/protobuf: unset OTEL_EXPORTER_OTLP_PROTOCOL, and name \
             the collector's HTTP port"
        );
        let mut client = reqwest::blocking::Client::builder().no_proxy().timeout(ANSWER_WITHIN);
        if url.scheme() == "http" {
            // A host need not have any authorities.
            client = client.tls_certs_only([]);
        }
        let exporter = opentelemetry_otlp::SpanExporter::builder()
            .with_http()
            .with_http_client(client.build()?)
            .with_endpoint(url.as_str())
            .build()
            .context("cannot set up traces")?;
        let origin = url.origin().ascii_serialization();
        Ok(Some(Self { exporter, origin, is_failing: false.into() }))
    }
}

impl SpanExporter for Collector {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let (sent, collector) = (self.exporter.export(batch).await, &self.origin);
        match (self.is_failing.swap(sent.is_err(), Relaxed), &sent) {
            (false, Err(error)) => tracing::warn!(collector, %error, "cannot send traces"),
            (true, Ok(())) => tracing::info!(collector, "sending traces again"),
            _ => {}
        }
        sent
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
