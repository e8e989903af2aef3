//! An activation is timed from its request's arrival, so its span can only be made in hindsight.

use std::fmt::Debug;
use std::time::{Duration, SystemTime};

use opentelemetry::KeyValue;
use opentelemetry::trace::{Span, Tracer};
use opentelemetry_sdk::trace::SdkTracer;
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

pub struct Activations(pub SdkTracer);

impl<S: Subscriber> Layer<S> for Activations {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let (mut fields, now) = (Fields::default(), SystemTime::now());
        event.record(&mut fields);
        let span = self.0.span_builder("activation").with_start_time(now - fields.took);
        span.with_attributes(fields.attributes).start(&self.0).end_with_timestamp(now);
    }
}

#[derive(Default)]
struct Fields {
    took: Duration,
    attributes: Vec<KeyValue>,
}

impl Visit for Fields {
    fn record_u64(&mut self, _: &Field, took_us: u64) {
        self.took = Duration::from_micros(took_us);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.attributes.push(KeyValue::new(field.name(), value.to_owned()));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
