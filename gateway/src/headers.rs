//! Reading a request's headers.

use axum::http::header;
use axum::http::request::Parts;

pub fn header_text<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

/// Gives what follows `prefix` in a subprotocol. A browser's WebSocket can send no other header.
pub fn offered_protocol<'a>(head: &'a Parts, prefix: &str) -> Option<&'a str> {
    let lists = head.headers.get_all(header::SEC_WEBSOCKET_PROTOCOL).iter();
    let mut offers = lists.flat_map(|list| list.to_str()).flat_map(|list| list.split(','));
    offers.find_map(|offer| offer.trim().strip_prefix(prefix))
}
