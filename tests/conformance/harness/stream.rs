//! Server-sent events, read no faster than the test asks for them.

use std::io::{BufRead, Cursor};

use reqwest::{RequestBuilder, Response};
use serde_json::Value;

use super::Exec;

/// An exec's stream. Dropping it hangs up.
pub struct Events {
    response: Response,
    chunk: Cursor<Vec<u8>>,
}

impl Events {
    pub(super) async fn open(request: RequestBuilder) -> Self {
        let response = request.send().await.expect("a stream");
        if response.status() != 200 {
            panic!("no stream: {} {:?}", response.status(), response.text().await);
        }
        let kind = response.headers()["content-type"].to_str().unwrap();
        assert!(kind.starts_with("text/event-stream"), "a stream of {kind}");
        Self { response, chunk: Cursor::default() }
    }

    /// The next event, or `None` once the connection has closed or broken.
    pub async fn next(&mut self) -> Option<Value> {
        let mut line = Vec::new();
        loop {
            self.chunk.read_until(b'\n', &mut line).unwrap();
            if !line.ends_with(b"\n") {
                self.chunk = Cursor::new(self.response.chunk().await.ok()??.into());
                continue;
            }
            if let Some(data) = line.strip_prefix(b"data:") {
                return Some(serde_json::from_slice(data).expect("an event is JSON"));
            }
            line.clear();
        }
    }

    /// Reads until standard output has shown `text`.
    pub async fn wait_for(&mut self, text: &str) {
        let mut seen = String::new();
        while !seen.contains(text) {
            let event = self.next().await.unwrap_or_else(|| panic!("no {text:?} in {seen:?}"));
            assert!(event["finished"] != true, "no {text:?} in {seen:?} before {event}");
            seen += event["stdout"].as_str().unwrap_or_default();
        }
    }

    /// The `finished` event, with the rest of the output added as `stdout` and `stderr`.
    pub async fn finish(mut self) -> Exec {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        loop {
            let mut event = self.next().await.expect("the stream ends with a `finished` event");
            if event["finished"] == true {
                event["stdout"] = stdout.into();
                event["stderr"] = stderr.into();
                return Exec(event);
            }
            stdout += event["stdout"].as_str().unwrap_or_default();
            stderr += event["stderr"].as_str().unwrap_or_default();
        }
    }
}
