//! The link between hosts is closed to others, and unreadable.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use reqwest::{Client, Identity};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType};
use tokio::net::TcpStream;

use super::site::Cluster;
use super::support::{host_becomes, noted_tenant};
use crate::harness::{Namespace, Reply, patience};
use crate::lifecycle::support::text;

/// Holds a copy of each packet that enters or leaves one of the test's namespaces.
struct Capture(OwnedFd);

impl Capture {
    fn of(namespace: &Namespace) -> Self {
        let _visit = namespace.enter();
        let socket = net::socket(AddressFamily::PACKET, SocketType::DGRAM, Some(net::eth::ALL));
        let socket = socket.expect("a packet socket");
        net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).unwrap();
        Self(socket)
    }

    /// The IPv4 packets so far: those that have `port` at one end, and the others.
    fn split_by(self, port: u16) -> [String; 2] {
        let (mut sorts, mut buffer) = ([String::new(), String::new()], vec![0; 1 << 16]);
        while let Ok((length, _)) = net::recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT) {
            let packet = &buffer[..length];
            if let [0x45, ..] = packet {
                let has_port = packet[20..24].chunks(2).any(|end| end == port.to_be_bytes());
                sorts[usize::from(!has_port)] += &String::from_utf8_lossy(packet);
            }
        }
        sorts
    }
}

#[apply(case)]
async fn it_refuses_strangers_and_carries_no_plain_text() {
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b] = cluster.clients();
    let link: SocketAddr = text(&host_becomes(&b, "a", "up").await, "address").parse().unwrap();
    let (acme, _) = noted_tenant(&a, "acme").await;

    let capture = Capture::of(cluster.network.namespace(0));
    let words = "forwarded-words ".repeat(1000);
    assert_eq!(acme.via(&b).sh(&format!("echo {words}")).await, words.trim_end());
    acme.sh("echo direct-words").await;
    let [on_the_link, elsewhere] = capture.split_by(link.port());
    assert!(elsewhere.contains("direct-words"), "the capture is blind");
    assert!(on_the_link.len() > 2 * words.len(), "the call took another way");
    assert!(!elsewhere.contains("forwarded-words"));
    for plain in ["forwarded-words", "/tenants/", a.key()] {
        assert!(!on_the_link.contains(plain), "{plain} crossed the link");
    }

    TcpStream::connect(link).await.expect("the link is within the test's reach");
    let own = rcgen::generate_simple_self_signed(["simmer".into(), link.ip().to_string()]).unwrap();
    let own = Identity::from_pem((own.cert.pem() + &own.signing_key.serialize_pem()).as_bytes());
    let client = || {
        let trusting = Client::builder().tls_danger_accept_invalid_certs(true);
        trusting.no_proxy().timeout(patience())
    };
    for (scheme, client) in
        [("http", client()), ("https", client()), ("https", client().identity(own.unwrap()))]
    {
        let request = client.build().unwrap().get(format!("{scheme}://{link}/tenants/acme"));
        match Reply::attempt(request.header("x-api-key", a.key())).await {
            Ok(reply) => panic!("a stranger was answered: {reply}"),
            Err(error) => assert!(!error.is_timeout(), "{error:?}"),
        }
    }
    acme.via(&b).has_note("acme", true).await;
}
