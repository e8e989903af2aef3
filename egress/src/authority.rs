//! The certificate authority with which the gateway ends TLS for a secret's hosts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;

use crate::secrets::Vault;

const DAY: Duration = Duration::from_secs(86_400);
const MAX_CACHED: usize = 1024;

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
    cache: Mutex<HashMap<String, (Instant, Arc<ServerConfig>)>>,
}

fn parameters(name: &str, hosts: Vec<String>, days: u32) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + DAY * days).into();
    Ok(parameters)
}

fn own_parameters() -> Result<CertificateParams> {
    let mut parameters = parameters("Simmer sandbox authority", Vec::new(), 30 * 365)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(parameters)
}

impl Authority {
    /// It lasts, because running programs have loaded it.
    pub async fn open(vault: &Vault) -> Result<Self> {
        let create = || {
            let key = KeyPair::generate()?;
            Ok(format!("{}\0{}", own_parameters()?.self_signed(&key)?.pem(), key.serialize_pem()))
        };
        let stored = vault.authority(create).await?;
        let (certificate, key) = stored.split_once('\0').context("the authority is damaged")?;
        let issuer = Issuer::new(own_parameters()?, KeyPair::from_pem(key)?);
        Ok(Self { certificate: certificate.into(), issuer, cache: Mutex::default() })
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn server_for(&self, host: &str) -> Result<Arc<ServerConfig>> {
        if let Some((_, config)) = self.cache.lock().get(host).filter(|(at, _)| at.elapsed() < DAY)
        {
            return Ok(config.clone());
        }
        let (key, mut leaf) = (KeyPair::generate()?, parameters("Simmer", vec![host.into()], 30)?);
        // Python 3.13 checks certificates strictly, and wants this.
        leaf.use_authority_key_identifier_extension = true;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![leaf.signed_by(&key, &self.issuer)?.into()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
        let (config, mut cache) = (Arc::new(config), self.cache.lock());
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        cache.insert(host.into(), (Instant::now(), config.clone()));
        Ok(config)
    }
}
