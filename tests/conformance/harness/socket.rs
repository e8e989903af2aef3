//! An exec over a WebSocket.

use futures_util::{SinkExt, StreamExt};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};

use super::{Api, patience};

/// Dropping it hangs up.
pub struct Socket {
    pub stream: WebSocketStream<MaybeTlsStream<TcpStream>>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    finished: Option<Value>,
}

impl Socket {
    pub async fn open(api: &Api, path: &str, exec: Value) -> Self {
        let mut socket = Self::upgrade(api, path).await;
        socket.control(exec).await;
        socket
    }

    /// Gives a terminal's greeting too.
    pub async fn terminal(api: &Api, path: &str) -> (Self, Value) {
        let mut socket = Self::upgrade(api, path).await;
        let greeting = socket.finish().await;
        (Self { finished: None, ..socket }, greeting)
    }

    async fn upgrade(api: &Api, path: &str) -> Self {
        let mut request = format!("ws://{}{path}", api.address()).into_client_request().unwrap();
        request.headers_mut().insert("x-api-key", api.key().parse().unwrap());
        let (stream, _) = connect_async(request).await.expect("an upgrade");
        Self { stream, stdout: Vec::new(), stderr: Vec::new(), finished: None }
    }

    pub async fn control(&mut self, message: Value) {
        self.stream.send(Message::text(message.to_string())).await.expect("an open socket");
    }

    pub async fn input(&mut self, bytes: &[u8]) {
        self.stream.send(Message::binary([&[0], bytes].concat())).await.expect("an open socket");
    }

    /// Standard output so far.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Takes in one frame. False once the exec or the connection has ended.
    async fn advance(&mut self) -> bool {
        let Ok(frame) = timeout(patience(), self.stream.next()).await else {
            panic!("the socket went silent after {:?}", self.text());
        };
        match frame {
            Some(Ok(Message::Binary(frame))) => match frame.split_first() {
                Some((1, bytes)) => self.stdout.extend_from_slice(bytes),
                Some((2, bytes)) => self.stderr.extend_from_slice(bytes),
                _ => panic!("a frame on no channel: {frame:?}"),
            },
            Some(Ok(Message::Text(text))) => self.finished = serde_json::from_str(&text).ok(),
            None | Some(Err(_) | Ok(Message::Close(_))) => return false,
            Some(Ok(_)) => {}
        }
        self.finished.is_none()
    }

    /// Reads until standard output has shown `text`.
    pub async fn wait_for(&mut self, text: &str) {
        while !self.text().contains(text) {
            let open = self.advance().await;
            assert!(open, "no {text:?} in {:?} before {:?}", self.text(), self.finished);
        }
    }

    /// Reads to the end, and returns the `finished` event.
    pub async fn finish(&mut self) -> Value {
        while self.finished.is_none() && self.advance().await {}
        self.finished.clone().unwrap_or_else(|| panic!("no last event after {:?}", self.text()))
    }
}
