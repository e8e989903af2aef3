//! Sending the gateway's spans to an OpenTelemetry collector.

mod activations;
mod collector;

use std::time::Duration;

use anyhow::{Result, ensure};
use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use reqwest::header::HeaderMap;
use simmer_runtime::spans;
use tracing::{Level, Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::registry::LookupSpan;

use self::activations::Activations;
use self::collector::Collector;
use crate::config::{TraceSettings, variable};

/// How long a collector that does not answer may hold up a shutdown.
const FLUSH_WITHIN: Duration = Duration::from_secs(3);

pub struct Traces(SdkTracerProvider);

impl Traces {
    /// `None` if they are off. Not for an async thread.
    pub fn start(settings: &TraceSettings) -> Result<Option<Self>> {
        ensure!(
            settings.sample_ratio.is_none_or(|ratio| (0.0..=1.0).contains(&ratio)),
            "traces.sample_ratio must be from 0 to 1"
        );
        let Some(collector) = Collector::find(settings.endpoint.as_deref())? else {
            return Ok(None);
        };
        let resource = Resource::builder()
            .with_service_name(variable("OTEL_SERVICE_NAME").unwrap_or("simmer".into()))
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        // Batches leave on a thread of their own, and spans that find its queue full are dropped.
        let mut provider = SdkTracerProvider::builder()
            .with_batch_exporter(collector)
            .with_resource(resource.build());
        if let (Some(ratio), None) = (settings.sample_ratio, variable("OTEL_TRACES_SAMPLER")) {
            let roots = Sampler::TraceIdRatioBased(ratio);
            provider = provider.with_sampler(Sampler::ParentBased(roots.into()));
        }
        Ok(Some(Self(provider.build())))
    }

    /// Takes only what was made for traces. Log lines can quote what clients sent.
    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        let (tracer, only) =
            (self.0.tracer("simmer"), |target| Targets::new().with_target(target, Level::DEBUG));
        let spans = tracing_opentelemetry::layer()
            .with_tracer(tracer.clone())
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false);
        spans
            .with_filter(only(spans::TARGET))
            .and_then(Activations(tracer).with_filter(only(spans::ACTIVATION)))
    }

    pub fn flush(self) {
        if let Err(error) = self.0.shutdown_with_timeout(FLUSH_WITHIN) {
            tracing::warn!(%error, "the last traces were not sent");
        }
    }
}

/// Puts `span` in the trace that the W3C headers name. Malformed ones start a new trace.
pub fn join(span: &Span, headers: &HeaderMap) {
    let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
    let context: std::collections::HashMap<_, _> =
        ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    // It fails only for a span that has been entered.
    let _ = span.set_parent(TraceContextPropagator::new().extract(&context));
}
