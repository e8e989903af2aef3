//! The link's TLS. Hosts show, and trust, one certificate, which the first put in the database.

use std::sync::Arc;

use anyhow::Result;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use simmer_store::Store;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub const NAME: &str = "host.simmer.internal";

pub async fn open(store: &Store) -> Result<(TlsAcceptor, TlsConnector)> {
    let make = || {
        let made = rcgen::generate_simple_self_signed([NAME.into()])?;
        Ok(made.cert.pem() + &made.signing_key.serialize_pem())
    };
    let pem = store.setting_or("link_certificate", make).await?;
    let certificate = CertificateDer::from_pem_slice(pem.as_bytes())?;
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())?;
    let (mut roots, provider) = (RootCertStore::empty(), Arc::new(default_provider()));
    roots.add(certificate.clone())?;
    let roots = Arc::new(roots);
    let peers = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(peers.build()?)
        .with_single_cert(vec![certificate.clone()], key.clone_key())?;
    let client = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![certificate], key)?;
    Ok((Arc::new(server).into(), Arc::new(client).into()))
}
