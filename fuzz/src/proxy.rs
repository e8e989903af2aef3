//! What passes the proxy: a name is one that was sent, and a secret never shows.

use std::sync::Arc;

use memchr::memmem;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use simmer_egress::parsers::{Mask, Opening, Sniffer};

const SECRET: &str = "sk-sk/1\"2";

fn hide(input: &[u8], piece: usize) -> Vec<u8> {
    let mut mask = Mask::default();
    mask.hide(SECRET);
    let shown: Vec<_> = input.chunks(piece).flat_map(|piece| mask.push(piece)).collect();
    [shown, mask.finish()].concat()
}

pub fn check(input: &[u8]) -> bool {
    let (before, after) = input.split_at(input.len() / 2);
    let response = [before, SECRET.as_bytes(), after].concat();
    for shown in crate::PIECES.map(|piece| hide(&response, piece)) {
        assert_eq!((shown.len(), memmem::find(&shown, SECRET.as_bytes())), (response.len(), None));
    }

    let names = crate::PIECES.map(|piece| {
        let mut sniffer = Sniffer::default();
        match input.chunks(piece).find_map(|piece| sniffer.push(piece))? {
            Opening::Tls(name) | Opening::Http(name) => name,
            Opening::Other | Opening::Malformed => None,
        }
    });
    let mut found = names.iter().flatten();
    let Some(name) = found.next() else { return false };
    assert!(found.all(|other| other == name), "{names:?}");
    let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_');
    assert!((1..=253).contains(&name.len()) && name.bytes().all(is_plain), "{name:?}");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config =
        config.unwrap().with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    let client = ClientConnection::new(config.into(), "api.test".try_into().unwrap());
    let mut hello = Vec::new();
    client.unwrap().write_tls(&mut hello).unwrap();
    vec![hello, b"POST /sk-sk HTTP/1.1\r\nHost: Api.Test:8080\r\nAccept: */*\r\n\r\n".into()]
}
