//! A DNS server that records every name that it is asked, and a UDP port that only counts.

use std::net::IpAddr;
use std::sync::Arc;

use tokio::net::UdpSocket;

use super::{Mocks, ROUTER};

const HEADER: usize = 12;
const NO_SUCH_NAME: u8 = 3;

pub async fn start(mocks: &Arc<Mocks>) {
    let (server, shared) = (UdpSocket::bind((ROUTER, 53)).await.unwrap(), mocks.clone());
    tokio::spawn(async move {
        let mut query = [0; 4096];
        while let Ok((size, peer)) = server.recv_from(&mut query).await {
            match answer(&shared, &query[..size]) {
                Some(reply) => drop(server.send_to(&reply, peer).await),
                None => shared.asked.lock().unwrap().push("a malformed question".into()),
            }
        }
    });
    let (counter, shared) = (UdpSocket::bind("[::]:7").await.unwrap(), mocks.clone());
    tokio::spawn(async move {
        while counter.recv(&mut [0]).await.is_ok() {
            *shared.datagrams.lock().unwrap() += 1;
        }
    });
}

fn answer(mocks: &Mocks, query: &[u8]) -> Option<Vec<u8>> {
    let (mut labels, mut at) = (Vec::new(), HEADER);
    while let length @ 1.. = usize::from(*query.get(at)?) {
        labels.push(String::from_utf8_lossy(query.get(at + 1..=at + length)?).to_lowercase());
        at += 1 + length;
    }
    let question = query.get(HEADER..at + 5)?;
    let kind = &query[at + 1..at + 3];
    mocks.asked.lock().unwrap().push(labels.join("."));

    let zone = mocks.zone.lock().unwrap();
    let known = (0..labels.len()).find_map(|skipped| zone.get(&labels[skipped..].join(".")));
    let records = known.into_iter().flatten().filter_map(|address| match (address, kind) {
        (IpAddr::V4(address), [0, 1]) => Some(address.octets().to_vec()),
        (IpAddr::V6(address), [0, 28]) => Some(address.octets().to_vec()),
        _ => None,
    });
    let records: Vec<_> = records.collect();
    let code = if known.is_some() { 0 } else { NO_SUCH_NAME };
    let counts = [0, 1, 0, records.len() as u8, 0, 0, 0, 0];
    let mut reply = [&query[..2], &[0x85, 0x80 | code], &counts, question].concat();
    for data in records {
        // A time to live of zero, so that a test can change a name.
        let rest = [0, 1, 0, 0, 0, 0, 0, data.len() as u8];
        reply.extend([&[0xc0, HEADER as u8], kind, &rest, &data].concat());
    }
    Some(reply)
}
