//! Connect's envelopes: no split changes the messages, and a fault is the client's.

use futures_util::FutureExt;
use serde_json::Value;
use simmer_gateway::parsers::Requests;

fn read(input: &[u8], piece: usize) -> (Vec<Value>, bool) {
    let (mut requests, mut messages) = (Requests::new(crate::in_pieces(input, piece)), Vec::new());
    loop {
        match requests.next::<Value>().now_or_never().unwrap() {
            Ok(Some(message)) => messages.push(message),
            Ok(None) => return (messages, true),
            Err(error) => {
                assert!(error.status.is_client_error(), "{error:?}");
                return (messages, false);
            }
        }
    }
}

pub fn check(input: &[u8]) -> bool {
    let (messages, is_whole) = crate::however_split(|piece| read(input, piece));
    assert!(messages.iter().all(Value::is_object) && messages.len() <= input.len() / 5);
    is_whole
}

pub fn seeds() -> Vec<Vec<u8>> {
    let wrap =
        |json: &str| [&[0][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat();
    vec![
        [r#"{"start":{"process":{"pid":1}}}"#, "", r#"{"data":["é",1.5,null]}"#].map(wrap).concat(),
    ]
}
