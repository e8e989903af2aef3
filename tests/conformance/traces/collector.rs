//! A collector on loopback, and as much of OTLP's protobuf as the tests read.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::routing::post;
use tokio::net::TcpListener;

pub struct Collector {
    pub url: String,
    received: Arc<Mutex<Vec<u8>>>,
}

#[derive(Debug, Default)]
pub struct Span {
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub name: String,
    pub start_ns: u64,
    pub end_ns: u64,
    /// Its own and its resource's.
    pub attributes: BTreeMap<String, String>,
}

impl Collector {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let received = Arc::<Mutex<Vec<u8>>>::default();
        let all = received.clone();
        // Protobuf messages that are joined read as one.
        let take = async move |body: Bytes| all.lock().unwrap().extend(body);
        let routes = Router::new().route("/v1/traces", post(take));
        tokio::spawn(async { axum::serve(listener, routes).await });
        Self { url, received }
    }

    pub fn has_seen(&self, text: &str) -> bool {
        self.received.lock().unwrap().windows(text.len()).any(|bytes| bytes == text.as_bytes())
    }

    pub fn spans(&self) -> Vec<Span> {
        let (received, mut spans) = (self.received.lock().unwrap(), Vec::new());
        for of_resource in fields(&received, 1) {
            let resource = fields(field(of_resource, 1), 1);
            for span in fields(of_resource, 2).into_iter().flat_map(|scope| fields(scope, 2)) {
                let [trace, id, parent] = [1, 2, 4].map(|number| hex::encode(field(span, number)));
                let [start_ns, end_ns] = [7, 8]
                    .map(|number| u64::from_le_bytes(field(span, number).try_into().unwrap()));
                let pairs = [fields(span, 9), resource.clone()].concat();
                let attributes = pairs.into_iter().map(attribute).collect();
                let name = text(field(span, 5));
                spans.push(Span { trace, id, parent, name, start_ns, end_ns, attributes });
            }
        }
        spans
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn attribute(pair: &[u8]) -> (String, String) {
    let value = match [1, 2, 3].map(|kind| field(field(pair, 2), kind)) {
        [_, [flag], _] => (*flag == 1).to_string(),
        [_, _, mut number @ [_, ..]] => varint(&mut number).to_string(),
        [string, ..] => text(string),
    };
    (text(field(pair, 1)), value)
}

fn varint(bytes: &mut &[u8]) -> usize {
    let length = bytes.iter().position(|byte| *byte < 0x80).expect("a whole number") + 1;
    let digits = bytes.split_off(..length).unwrap();
    digits.iter().rev().fold(0, |value, digit| value << 7 | usize::from(digit & 0x7f))
}

fn fields(mut message: &[u8], wanted: usize) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let tag = varint(&mut message);
        let length = match tag & 7 {
            0 => message.iter().position(|byte| *byte < 0x80).unwrap() + 1,
            1 => 8,
            2 => varint(&mut message),
            _ => 4,
        };
        let value = message.split_off(..length).expect("a whole field");
        found.extend((tag >> 3 == wanted).then_some(value));
    }
    found
}

fn field(message: &[u8], wanted: usize) -> &[u8] {
    fields(message, wanted).pop().unwrap_or_default()
}
