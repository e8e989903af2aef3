//! One connection from a sandbox, from its first bytes to its entry in the log.

mod http;
pub mod mask;
mod relay;
pub mod sniff;
mod swap;

use std::io::Cursor;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt::set_socket_linger;
use simmer_protocol::RESOLVER;
use simmer_store::{NetworkEntry, Verdict};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use self::relay::Counts;
use self::sniff::{Opening, Sniffer};
use crate::gate::Route;
use crate::policy::Target;
use crate::traffic::Counted;
use crate::{Gate, Refusal, dns};

/// After this long in silence, the server may be the one to speak first.
const CLIENT_FIRST: Duration = Duration::from_millis(2);
const OPEN_WITHIN: Duration = Duration::from_secs(30);
/// How long a connection that cannot be made by its address is given to name an allowed server.
const NAME_WITHIN: Duration = Duration::from_secs(5);
/// Where no rule needs a name, an unfinished opening is taken for another protocol after this.
const GUESS_AFTER: Duration = Duration::from_millis(250);
const MAX_ATTEMPTS: usize = 3;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// Logged when dropped, since a connection can be cut at any point.
struct Connection {
    gate: Arc<Gate>,
    dialled: SocketAddr,
    counts: Counts,
    entry: Mutex<NetworkEntry>,
    /// Where it really goes, once that is decided.
    target: Mutex<Option<Target>>,
    /// This connection was made before the sandbox had said anything.
    early: Mutex<Option<(SocketAddr, TcpStream)>>,
}

pub async fn serve(gate: Arc<Gate>, mut guest: TcpStream, permit: Option<OwnedSemaphorePermit>) {
    let Ok(dialled) = guest.local_addr() else { return };
    if dialled == (RESOLVER, 53).into() && permit.is_some() {
        return drop(dns::serve_stream(&gate, &mut guest).await);
    }
    // Unless it ends well it is reset, so that a cut cannot pass for the end of the data.
    let _ = set_socket_linger(&guest, Some(Duration::ZERO));
    let mut changes = gate.rules.subscribe();
    let entry = NetworkEntry {
        host: gate.name_of(dialled, None),
        dst_ip: Some(dialled.ip()),
        dst_port: dialled.port(),
        ..NetworkEntry::default()
    };
    let (counts, (target, early)) = (Counts::new(&gate.traffic), Default::default());
    let connection =
        Arc::new(Connection { gate, dialled, entry: entry.into(), counts, target, early });
    let forbidden = async {
        while changes.changed().await.is_ok() {
            connection.still_allowed()?;
        }
        Ok(())
    };
    let ended = match permit {
        None => Err(Refusal::Blocked("too many connections".into())),
        Some(_) => tokio::select! {
            biased;
            cut = forbidden => cut,
            ended = connection.carry(guest) => ended,
        },
    };
    if let Err(refusal) = ended {
        refusal.describe(&mut connection.entry.lock());
    }
}

impl Refusal {
    fn describe(&self, entry: &mut NetworkEntry) {
        match self {
            Self::Blocked(rule) => {
                (entry.verdict, entry.match_rule) = (Verdict::Blocked, Some(rule.clone()))
            }
            Self::Failed(code, _) => {
                (entry.verdict, entry.error_code) = (Verdict::Failed, Some((*code).into()))
            }
        }
    }

    fn malformed() -> Self {
        Self::Failed("malformed", "the sandbox sent neither whole TLS nor whole HTTP".into())
    }
}

impl Connection {
    fn still_allowed(&self) -> Result<(), Refusal> {
        let judged =
            self.target.lock().as_ref().map(|target| self.gate.rules().policy.verdict(target));
        judged.transpose().map(drop).map_err(Refusal::Blocked)
    }

    async fn routes(&self, claimed: Option<&str>) -> Result<Vec<Route>, Refusal> {
        let name = self.gate.name_of(self.dialled, claimed);
        self.entry.lock().host.clone_from(&name);
        self.gate.routes(self.dialled, name.as_deref()).await
    }

    async fn connect(&self, claimed: Option<&str>) -> Result<(SocketAddr, TcpStream), Refusal> {
        let (mut routes, mut early) = (self.routes(claimed).await?, self.early.lock().take());
        let address = |route: &Route| SocketAddr::new(route.target.address, self.dialled.port());
        routes.sort_by_key(|route| early.as_ref().map(|(to, _)| *to) != Some(address(route)));
        let mut connected = Err(Refusal::Blocked(String::new()));
        for route in routes.into_iter().take(MAX_ATTEMPTS) {
            let to = address(&route);
            *self.target.lock() = Some(route.target);
            // The rules may have changed while the name was resolved.
            self.still_allowed()?;
            connected = match early.take().filter(|(early, _)| *early == to) {
                Some(early) => Ok(early),
                None => self.gate.egress.dialer.connect(to).await.map(|stream| (to, stream)),
            };
            if connected.is_ok() {
                let mut entry = self.entry.lock();
                (entry.verdict, entry.match_rule, entry.dst_ip) =
                    (Verdict::Allowed, route.rule, Some(to.ip()));
                break;
            }
        }
        connected
    }

    /// Waits for either side to speak. Returns whether the server did.
    async fn server_speaks_first(
        &self,
        guest: &TcpStream,
        needs_name: bool,
    ) -> Result<bool, Refusal> {
        let mut byte = [0];
        if timeout(CLIENT_FIRST, guest.peek(&mut byte)).await.is_ok() {
            return Ok(false);
        }
        let (to, server) = match self.connect(None).await {
            Ok(early) => early,
            // A name may yet change that.
            Err(refusal) if needs_name => {
                return timeout(NAME_WITHIN, guest.peek(&mut byte))
                    .await
                    .map(|_| false)
                    .or(Err(refusal));
            }
            Err(refusal) => return Err(refusal),
        };
        let mut other = [0];
        let is_server = tokio::select! {
            biased;
            _ = guest.peek(&mut byte) => false,
            _ = server.peek(&mut other) => true,
        };
        *self.early.lock() = Some((to, server));
        Ok(is_server)
    }

    async fn carry(self: &Arc<Self>, mut guest: TcpStream) -> Result<(), Refusal> {
        let rules = self.gate.rules();
        let has_domains = rules.policy.has_domains();
        let needs_name =
            has_domains || rules.ends_tls() || crate::gate::is_stand_in(self.dialled.ip());
        let mut sniffer = Sniffer::default();
        let opening = match self.server_speaks_first(&guest, needs_name).await? {
            true => Opening::Other,
            false => {
                let patience = if needs_name { OPEN_WITHIN } else { GUESS_AFTER };
                timeout(patience, sniff(&mut guest, &mut sniffer))
                    .await
                    .unwrap_or(Opening::Malformed)
            }
        };
        let seen = sniffer.seen;
        let claimed = match opening {
            Opening::Tls(Some(name)) if self.gate.changes_requests_to(&name) => {
                return self.end_tls(name, self.replay(seen, guest)).await;
            }
            Opening::Http(_) if has_domains => {
                return http::serve(self, self.replay(seen, guest), None).await;
            }
            // Or a made-up method would open a tunnel to every site at an allowed one's address.
            Opening::Other if has_domains && self.dialled.port() == 80 => {
                return http::serve(self, self.replay(seen, guest), None).await;
            }
            Opening::Malformed if has_domains => return Err(Refusal::malformed()),
            Opening::Tls(name) | Opening::Http(name) => name,
            Opening::Other | Opening::Malformed => None,
        };
        let (_, mut server) = self.connect(claimed.as_deref()).await?;
        self.counts.sent.add(seen.len()).await;
        let relayed = async {
            server.write_all(&seen).await?;
            relay::both_ways(&mut guest, &mut server, &self.counts).await
        };
        if relayed.await.is_ok() {
            let _ = set_socket_linger(&guest, None);
        }
        Ok(())
    }

    /// The stream from its start again, counted. HTTP's own framing shows a cut.
    fn replay(self: &Arc<Self>, seen: Vec<u8>, guest: TcpStream) -> impl Stream {
        let _ = set_socket_linger(&guest, None);
        let ((reader, writer), Counts { sent, received }) = (guest.into_split(), &self.counts);
        let reader = Counted::new(Cursor::new(seen).chain(reader), sent);
        tokio::io::join(reader, Counted::new(writer, received))
    }

    async fn end_tls(self: &Arc<Self>, name: String, guest: impl Stream) -> Result<(), Refusal> {
        self.routes(Some(&name)).await?;
        let failed = |cause: String| Refusal::Failed("client_tls_failed", cause);
        let config =
            self.gate.egress.authority.server_for(&name).map_err(|e| failed(e.to_string()))?;
        let accepted = timeout(OPEN_WITHIN, TlsAcceptor::from(config).accept(guest)).await;
        let guest =
            accepted.unwrap_or_else(|late| Err(late.into())).map_err(|e| failed(e.to_string()))?;
        http::serve(self, guest, Some(name)).await
    }
}

async fn sniff(guest: &mut TcpStream, sniffer: &mut Sniffer) -> Opening {
    let mut buffer = vec![0; 4096];
    loop {
        let opening = match guest.read(&mut buffer).await {
            Ok(0) | Err(_) if sniffer.seen.is_empty() => Some(Opening::Other),
            Ok(0) | Err(_) => Some(Opening::Malformed),
            Ok(length) => sniffer.push(&buffer[..length]),
        };
        if let Some(opening) = opening {
            return opening;
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (bytes_sent, bytes_recv) = (self.counts.sent.get(), self.counts.received.get());
        self.gate.log(NetworkEntry {
            bytes_sent,
            bytes_recv,
            ..std::mem::take(self.entry.get_mut())
        });
    }
}
