//! Telling from a connection's first bytes what it speaks, and to whom.

use hyper::http::uri::Authority;
use rustls::server::Acceptor;

use crate::policy::host_name;

const HANDSHAKE: u8 = 22;
const MAX_OPENING: usize = 32 << 10;
const METHODS: [&str; 9] =
    ["GET ", "HEAD ", "POST ", "PUT ", "PATCH ", "DELETE ", "OPTIONS ", "TRACE ", "CONNECT "];

#[derive(Debug, PartialEq)]
pub enum Opening {
    Tls(Option<String>),
    /// This has the host, if the whole head has come.
    Http(Option<String>),
    Other,
    /// It starts as TLS or HTTP does, and is neither.
    Malformed,
}

/// The name in a `Host` header. `None` for an address.
pub fn host_in(header: &[u8]) -> Option<String> {
    host_name(Authority::try_from(header).ok()?.host())
}

#[derive(Default)]
pub struct Sniffer {
    pub seen: Vec<u8>,
    hello: Acceptor,
}

impl Sniffer {
    /// `None` until it has seen enough.
    pub fn push(&mut self, mut bytes: &[u8]) -> Option<Opening> {
        self.seen.extend(bytes);
        if self.seen.first() == Some(&HANDSHAKE) {
            while !bytes.is_empty() {
                let read = self.hello.read_tls(&mut bytes);
                match (read, self.hello.accept()) {
                    (Ok(_), Ok(Some(hello))) => {
                        return Some(Opening::Tls(
                            hello.client_hello().server_name().and_then(host_name),
                        ));
                    }
                    (Ok(1..), Ok(None)) => {}
                    _ => return Some(Opening::Malformed),
                }
            }
        } else {
            let text = self.seen.trim_ascii_start();
            let starts_alike = |method: &&str| method.bytes().zip(text).all(|(a, b)| a == *b);
            if !METHODS.iter().any(starts_alike) {
                return Some(Opening::Other);
            }
            if !text.is_empty() && bytes.contains(&b'\n') {
                let line = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
                return Some(match memchr::memmem::find(line, b"HTTP/") {
                    Some(_) => Opening::Http(first_host(text)),
                    None => Opening::Other,
                });
            }
        }
        (self.seen.len() > MAX_OPENING).then_some(Opening::Malformed)
    }
}

fn first_host(head: &[u8]) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; 100];
    httparse::Request::new(&mut headers).parse(head).ok()?;
    host_in(headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"))?.value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rustls::{ClientConnection, RootCertStore};

    use super::*;

    fn sniff(bytes: &[u8], piece: usize) -> Option<Opening> {
        let mut sniffer = Sniffer::default();
        bytes.chunks(piece).find_map(|chunk| sniffer.push(chunk))
    }

    fn hello() -> Vec<u8> {
        let config = crate::dialer::client_config(RootCertStore::empty());
        let mut client = ClientConnection::new(config, "Yes.Test".try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn openings_are_told_apart_however_they_are_split() {
        let request = b"\r\nGET / HTTP/1.1\r\nhost: Yes.Test:81\r\n\r\n";
        assert_eq!(sniff(request, 100), Some(Opening::Http(Some("yes.test".into()))));
        assert_eq!(sniff(request, 1), Some(Opening::Http(None)));
        for piece in [1, 7, 10_000] {
            assert_eq!(sniff(&hello(), piece), Some(Opening::Tls(Some("yes.test".into()))));
            assert_eq!(sniff(b"GET key\r\n", piece), Some(Opening::Other));
            assert_eq!(sniff(b"PING", piece), Some(Opening::Other));
            assert_eq!(sniff(b"\x16\x03\x01\x00\x04junk", piece), Some(Opening::Malformed));
        }
    }

    proptest! {
        #[test]
        fn a_damaged_hello_is_judged_within_the_limit(at: prop::sample::Index, byte: u8) {
            let mut bytes = hello();
            *at.get_mut(&mut bytes) = byte;
            bytes.resize(MAX_OPENING + 1, 0);
            prop_assert!(sniff(&bytes, 4096).is_some());
        }
    }
}
