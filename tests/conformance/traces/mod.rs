//! OpenTelemetry traces, as a collector receives them.

mod collector;

use std::time::{Duration, Instant};

use reqwest::Method;
use serde_json::json;
use tokio::net::TcpListener;

use self::collector::{Collector, Span};
use crate::harness::{Gateway, Reply, eventually};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

#[track_caller]
fn only<'a>(spans: &'a [Span], name: &str, parent: &str) -> &'a Span {
    let found: Vec<_> = spans.iter().filter(|it| it.name == name && it.parent == parent).collect();
    assert_eq!(found.len(), 1, "{name:?} below {parent:?} in {spans:#?}");
    found[0]
}

#[track_caller]
fn assert_has(span: &Span, attributes: &[(&str, &str)]) {
    for (key, value) in attributes {
        assert_eq!(span.attributes.get(*key).map(String::as_str), Some(*value), "{span:#?}");
    }
}

async fn get_in_trace(gateway: &Gateway, path: &str, traceparent: &str) {
    let request = gateway.request(Method::GET, path).header("traceparent", traceparent);
    Reply::of(request).await.expect(200);
}

#[apply(case)]
async fn a_request_joins_its_callers_trace_and_shows_no_secret() {
    let collector = Collector::start().await;
    // With an hour between batches, only the shutdown can have sent them.
    let builder = Gateway::builder().no_pool().env("OTEL_BSP_SCHEDULE_DELAY", "3600000");
    let mut gateway =
        builder.config(&format!("traces.endpoint = '{}'", collector.url)).start().await;
    let exec = json!({"command": "echo private-code; exit 3", "env": {"A": "private-value"}});
    let request = gateway.request(Method::POST, "/run").json(&exec);
    Reply::of(request.header("traceparent", format!("00-{TRACE}-{CALLER}-01"))).await.expect(200);
    let tenant = "/tenants/private-tenant";
    let slow = json!({"command": "sleep 1"});
    gateway.post(&format!("{tenant}/exec/stream"), slow).await.expect(200);
    gateway.get(&format!("{tenant}/files?path=/private-path")).await.error(404, "not_found");
    gateway.get("/private-route").await.error(404, "not_found");
    gateway.terminate().await;

    let spans = collector.spans();
    let run = only(&spans, "POST /run", CALLER);
    let (activation, execution) =
        (only(&spans, "activation", &run.id), only(&spans, "execution", &run.id));
    assert_eq!([&run.trace, &activation.trace, &execution.trace], [TRACE; 3]);
    assert_has(run, &[("http.response.status_code", "200"), ("service.name", "simmer")]);
    assert_has(activation, &[("simmer.template", "test"), ("simmer.source", "cold")]);
    assert_has(execution, &[("process.exit.code", "3"), ("simmer.timed_out", "false")]);
    let times = [activation.start_ns, activation.end_ns, execution.start_ns, execution.end_ns];
    assert!(times.is_sorted_by(|a, b| a < b) && execution.end_ns <= run.end_ns, "{spans:#?}");

    let stream = only(&spans, "POST /tenants/{key}/exec/stream", "");
    only(&spans, "activation", &stream.id);
    for span in [stream, only(&spans, "execution", &stream.id)] {
        assert!(span.end_ns - span.start_ns >= 1_000_000_000, "{span:#?} ended early");
    }
    assert_has(only(&spans, "GET /tenants/{key}/files", ""), &[("error.type", "not_found")]);
    assert_has(only(&spans, "GET", ""), &[("http.response.status_code", "404")]);
    for hidden in ["private", gateway.key(), "/ready"] {
        assert!(!collector.has_seen(hidden), "{hidden:?} was sent: {spans:#?}");
    }
}

#[apply(case)]
async fn the_variable_wins_and_a_caller_decides_on_sampling() {
    let (named, overridden) = (Collector::start().await, Collector::start().await);
    let settings = format!("traces = {{ endpoint = '{}', sample_ratio = 0.0 }}", overridden.url);
    let builder = Gateway::builder().no_pool().config(&settings);
    let mut gateway = builder.env("OTEL_EXPORTER_OTLP_ENDPOINT", &named.url).start().await;
    get_in_trace(&gateway, "/pools", &format!("00-{TRACE}-{CALLER}-01")).await;
    get_in_trace(&gateway, "/sandboxes", &format!("00-{TRACE}-{CALLER}-00")).await;
    get_in_trace(&gateway, "/templates", "not a trace").await;
    gateway.terminate().await;
    let names =
        |collector: Collector| Vec::from_iter(collector.spans().into_iter().map(|s| s.name));
    assert_eq!((names(named), names(overridden)), (vec!["GET /pools".into()], vec![]));
}

#[apply(case)]
async fn nothing_is_sent_unless_a_collector_is_named() {
    let _world = crate::network::world::World::new().await;
    let usual = std::net::TcpListener::bind("127.0.0.1:4318").unwrap();
    usual.set_nonblocking(true).unwrap();
    let mut gateway = Gateway::builder().no_pool().start().await;
    get_in_trace(&gateway, "/pools", &format!("00-{TRACE}-{CALLER}-01")).await;
    gateway.terminate().await;
    assert!(usual.accept().is_err(), "the gateway called a collector");

    gateway.configure("traces.endpoint = 'localhost:4318'");
    assert!(gateway.refusal().await.contains("must be a URL"));
    gateway.configure("traces = { endpoint = 'http://localhost:4318', sample_ratio = 2.0 }");
    assert!(gateway.refusal().await.contains("sample_ratio"));
}

#[apply(case)]
async fn a_collector_that_hangs_holds_up_nothing() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://user:password@{}", silent.local_addr().unwrap());
    let builder = Gateway::builder().no_pool().env("OTEL_EXPORTER_OTLP_ENDPOINT", &url);
    let builder = builder.env("OTEL_BSP_SCHEDULE_DELAY", "10").env("OTEL_BSP_MAX_QUEUE_SIZE", "8");
    let mut gateway = builder.start().await;
    gateway.get("/pools").await.expect(200);
    let held = silent.accept().await.unwrap();
    // Past a full queue. One request that waited for the collector would take its 10 s.
    for _ in 0..30 {
        let began = Instant::now();
        gateway.get("/pools").await.expect(200);
        assert!(began.elapsed() < Duration::from_secs(5), "a request took {:?}", began.elapsed());
    }
    drop((held, silent));
    eventually("a warning", async || {
        gateway.log().contains("cannot send traces").then_some(()).ok_or(gateway.log())
    })
    .await;
    gateway.terminate().await;
    assert!(!gateway.log().contains("password"), "{}", gateway.log());
}
