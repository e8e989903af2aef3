//! The mock internet's certificates.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::PrivateKeyDer;
use tokio_rustls::TlsAcceptor;

/// The file, among those served, that holds the trusted authority's certificate.
pub const AUTHORITY: &str = "authority.pem";

const NAMES: &str = "a.test *.a.test b.test *.b.test c.test six.test mirror.internal \
    api.anthropic.com api.openai.com";

/// A new authority's certificate, and a server that it vouches for.
pub fn authority(name: &str) -> (String, TlsAcceptor) {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, name);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();

    let names: Vec<_> = NAMES.split(' ').map(String::from).collect();
    let (mut server, key) = (CertificateParams::new(names).unwrap(), KeyPair::generate().unwrap());
    server.use_authority_key_identifier_extension = true;
    let chain = vec![server.signed_by(&key, &authority).unwrap().der().clone()];
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))
        .unwrap();
    (authority.pem(), Arc::new(config).into())
}
