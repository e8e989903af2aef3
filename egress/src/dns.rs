//! Answering a sandbox's DNS questions. None is passed on as it came: we ask our own, so that
//! nothing but an allowed name can leave.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use hickory_resolver::net::NetError;
use simmer_store::{NetworkEntry, Verdict};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;

use crate::Gate;
use crate::dialer::CLOSED;
use crate::policy::host_name;

const MAX_QUESTIONS: usize = 64;
const MAX_QUESTION: usize = 1232;
/// Short, so that a change of rules soon reaches programs that cache.
const TTL: u32 = 30;
const IDLE: Duration = Duration::from_secs(10);

/// For a name whose real addresses the sandbox cannot dial: IPv6, or the host's loopback.
fn stand_in(name: &str) -> Ipv4Addr {
    let hash =
        name.bytes().fold(0u16, |hash, byte| hash.wrapping_mul(257).wrapping_add(byte.into()));
    let [high, low] = hash.to_be_bytes();
    Ipv4Addr::new(198, 18, high, low)
}

pub async fn serve_datagrams(gate: &Arc<Gate>, socket: UdpSocket) {
    let (socket, mut answering) = (Arc::new(socket), JoinSet::new());
    loop {
        let mut question = vec![0; MAX_QUESTION];
        let Ok((length, asker)) = socket.recv_from(&mut question).await else { continue };
        while answering.try_join_next().is_some() {}
        if answering.len() < MAX_QUESTIONS {
            let (gate, socket) = (gate.clone(), socket.clone());
            answering.spawn(async move {
                let answer = answer(&gate, &question[..length], true).await?;
                socket.send_to(&answer, asker).await.ok()
            });
        }
    }
}

pub async fn serve_stream(gate: &Gate, stream: &mut TcpStream) -> io::Result<()> {
    loop {
        let exchange = async {
            let mut question = vec![0; usize::from(stream.read_u16().await?).min(MAX_QUESTION)];
            stream.read_exact(&mut question).await?;
            let answer = answer(gate, &question, false).await.ok_or(io::ErrorKind::InvalidData)?;
            stream.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat()).await
        };
        tokio::time::timeout(IDLE, exchange).await??;
    }
}

async fn answer(gate: &Gate, question: &[u8], is_datagram: bool) -> Option<Vec<u8>> {
    let question = Message::from_vec(question).ok()?;
    let ([query], MessageType::Query) = (&question.queries[..], question.metadata.message_type)
    else {
        return None;
    };
    let mut reply = Message::response(question.metadata.id, OpCode::Query);
    reply.metadata.recursion_desired = question.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.add_query(query.clone());
    match records(gate, query).await {
        Ok(records) => reply.answers = records,
        Err(code) => reply.metadata.response_code = code,
    }
    let whole = reply.to_vec().ok()?;
    match is_datagram && whole.len() > question.max_payload().into() {
        true => reply.truncate().to_vec().ok(),
        false => Some(whole),
    }
}

async fn records(gate: &Gate, query: &Query) -> Result<Vec<Record>, ResponseCode> {
    let (dialer, kind) = (&gate.egress.dialer, query.query_type);
    let name = host_name(&query.name.to_ascii()).ok_or(ResponseCode::NXDomain)?;
    let refuse = |rule: String| {
        // It comes paired with a question for A.
        if kind != RecordType::AAAA {
            let (host, match_rule, verdict) = (Some(name.clone()), Some(rule), Verdict::Blocked);
            gate.log(NetworkEntry {
                host,
                dst_port: 53,
                verdict,
                match_rule,
                ..Default::default()
            });
        }
        ResponseCode::NXDomain
    };
    gate.rules().policy.judge_lookup(&name).map_err(refuse)?;
    let failed = |error: NetError| match error {
        _ if error.is_nx_domain() => ResponseCode::NXDomain,
        _ if error.is_no_records_found() => ResponseCode::NoError,
        _ => ResponseCode::ServFail,
    };
    let data: Vec<RData> = match kind {
        RecordType::A => {
            let mut addresses = dialer.lookup(&name).await.map_err(failed)?;
            addresses.retain(|address| dialer.admits(Some(&name), *address, None));
            addresses.first().ok_or_else(|| refuse(CLOSED.into()))?;
            let dialable = |address| match address {
                IpAddr::V4(address) if !address.is_loopback() => Some(address),
                _ => None,
            };
            let mut addresses: Vec<_> = addresses.into_iter().filter_map(dialable).collect();
            if addresses.is_empty() {
                addresses.push(stand_in(&name));
            }
            addresses.iter().for_each(|address| gate.remember(&name, (*address).into()));
            addresses.into_iter().map(|address| RData::A(address.into())).collect()
        }
        RecordType::CAA
        | RecordType::CNAME
        | RecordType::MX
        | RecordType::NS
        | RecordType::SOA
        | RecordType::SRV
        | RecordType::TXT => {
            let found = dialer.resolver.lookup(format!("{name}."), kind).await.map_err(failed)?;
            let of_kind = found.answers().iter().filter(|record| record.record_type() == kind);
            of_kind.map(|record| record.data.clone()).collect()
        }
        // HTTPS records would offer a way to hide the server name, and PTR the host's neighbours.
        _ => Vec::new(),
    };
    Ok(data.into_iter().map(|data| Record::from_rdata(query.name.clone(), TTL, data)).collect())
}
