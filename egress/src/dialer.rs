//! Resolving names and connecting, on anyone's behalf, to what is not closed.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use parking_lot::Mutex;
use reqwest::Url;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::{PemObject, SectionKind};
use rustls::{ClientConfig, RootCertStore};
use simmer_sys::netlink::Netlink;
use tokio::net::TcpStream;

use crate::settings::{Opening, Resolver};
use crate::upstream::Proxy;
use crate::{Settings, closed};

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
pub(crate) const CLOSED: &str = "closed address";

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// This has the rule that blocked it.
    #[error("it is blocked: {0}")]
    Blocked(String),
    /// This has a code for the log.
    #[error("{0}: {1}")]
    Failed(&'static str, String),
}

pub struct Dialer {
    pub(crate) resolver: TokioResolver,
    routes: Mutex<Netlink>,
    open: Vec<Opening>,
    own_port: u16,
    proxy: Option<Proxy>,
    extra_authorities: String,
    tls: OnceLock<Arc<ClientConfig>>,
}

impl Dialer {
    pub fn new(settings: &Settings, own_port: u16) -> Result<Self> {
        let mut extra_authorities = String::new();
        for path in &settings.ca_certificates {
            let read =
                std::fs::read(path).map_err(Into::into).and_then(|pem| only_certificates(&pem));
            extra_authorities += &read.with_context(|| format!("cannot use {path:?}"))?;
        }
        let proxy = settings.proxy.as_deref().map(Proxy::parse).transpose();
        Ok(Self {
            resolver: resolver(&settings.resolvers).context("cannot set up DNS")?,
            routes: Netlink::open()?.into(),
            open: settings.open.clone(),
            proxy: proxy.context("egress.proxy must look like http://name:password@host:port")?,
            tls: OnceLock::new(),
            extra_authorities,
            own_port,
        })
    }

    pub(crate) fn extra_authorities(&self) -> &str {
        &self.extra_authorities
    }

    /// Built at first use, since reading the host's authorities would slow every start.
    pub fn tls(&self) -> Arc<ClientConfig> {
        let build = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let extra = CertificateDer::pem_slice_iter(self.extra_authorities.as_bytes());
            roots.add_parsable_certificates(extra.flatten());
            client_config(roots)
        };
        self.tls.get_or_init(build).clone()
    }

    pub(crate) async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>, NetError> {
        // The final dot keeps the host's search domains out of it.
        let found = self.resolver.lookup_ip(format!("{name}.")).await?;
        Ok(found.iter().map(|address| address.to_canonical()).collect())
    }

    pub(crate) async fn resolve(&self, name: &str) -> Result<Vec<IpAddr>, Refusal> {
        self.lookup(name).await.map_err(|error| Refusal::Failed("dns_failed", error.to_string()))
    }

    fn is_private(&self, address: IpAddr) -> bool {
        closed::is_special(address) || self.is_own(address)
    }

    fn is_own(&self, address: IpAddr) -> bool {
        let routes = self.routes.lock();
        let mut forms = [address, closed::unwrapped(address)].into_iter();
        address.is_unspecified() || forms.any(|form| routes.is_local(form).unwrap_or(true))
    }

    pub(crate) fn opens_by_name(&self, name: &str) -> bool {
        self.open.iter().any(|opening| opening.rule.matches(Some(name), None))
    }

    /// `name` is what the address was resolved from. With no `port`, whether any port is open.
    pub(crate) fn admits(&self, name: Option<&str>, address: IpAddr, port: Option<u16>) -> bool {
        let opens = |opening: &Opening| {
            opening.rule.matches(name, Some(address))
                && opening.port.zip(port).is_none_or(|(open, wanted)| open == wanted)
        };
        !self.is_private(address)
            || (self.open.iter().any(opens)
                && !(port == Some(self.own_port) && self.is_own(address)))
    }

    /// Call this only for an address that it admits.
    pub(crate) async fn connect(&self, to: SocketAddr) -> Result<TcpStream, Refusal> {
        let attempt = async {
            let stream = match self.proxy.as_ref().filter(|_| !self.is_private(to.ip())) {
                Some(proxy) => proxy.tunnel(&self.resolver, to).await?,
                None => TcpStream::connect(to).await?,
            };
            stream.set_nodelay(true).map(|()| stream)
        };
        let connected = tokio::time::timeout(CONNECT_WITHIN, attempt).await;
        let connected = connected.unwrap_or_else(|late| Err(late.into()));
        connected.map_err(|error| Refusal::Failed("connect_failed", error.to_string()))
    }

    /// A client for one URL's origin that can reach nothing else. An admin's may reach closed ones.
    pub async fn client(&self, url: &Url, is_admin: bool) -> Result<reqwest::Client> {
        let host = url.host_str().context("the URL has no host")?;
        let port = url.port_or_known_default().context("the URL is not HTTP")?;
        let (name, mut addresses) = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => (None, vec![address.to_canonical()]),
            Err(_) => (Some(host), self.resolve(host).await?),
        };
        addresses.retain(|address| is_admin || self.admits(name, *address, Some(port)));
        ensure!(
            !addresses.is_empty(),
            "{host} is at a closed address, which only the operator can open"
        );
        let pinned: Vec<_> =
            addresses.iter().map(|address| SocketAddr::new(*address, port)).collect();
        let mut client = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_WITHIN)
            .tls_backend_preconfigured((*self.tls()).clone())
            .resolve_to_addrs(host, &pinned);
        if let Some(proxy) = self.proxy.as_ref().filter(|_| !self.is_private(addresses[0])) {
            let addresses = proxy.addresses(&self.resolver).await?;
            client = client.proxy(proxy.for_reqwest()?).resolve_to_addrs(&proxy.host, &addresses);
        }
        Ok(client.build()?)
    }
}

pub(crate) fn client_config(roots: RootCertStore) -> Arc<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().expect("the provider has ciphers");
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Files of authorities often hold a private key too, which must not reach a sandbox.
fn only_certificates(pem: &[u8]) -> Result<String> {
    let mut text = String::new();
    let pem = pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(pem);
    for section in <(SectionKind, Vec<u8>)>::pem_slice_iter(pem) {
        if let (SectionKind::Certificate, der) = section? {
            let lines: Vec<_> = der.chunks(48).map(|line| STANDARD.encode(line)).collect();
            let body = lines.join("\n");
            text += &format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
        }
    }
    ensure!(!text.is_empty(), "it holds no certificate in PEM");
    Ok(text)
}

fn resolver(servers: &[Resolver]) -> Result<TokioResolver> {
    let with = |servers: &[Resolver]| {
        let servers = servers.iter().map(|Resolver(address)| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        });
        let config = ResolverConfig::from_name_servers(servers.collect());
        TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
    };
    let mut builder = match servers {
        // As the C library does when the host names no server.
        [] => TokioResolver::builder_tokio()
            .unwrap_or_else(|_| with(&[Resolver((Ipv4Addr::LOCALHOST, 53).into())])),
        _ => with(servers),
    };
    builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4thenIpv6;
    Ok(builder.build()?)
}
