//! Making the sandbox's TLS clients trust the host's extra authorities.

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use crate::small_files::{read_config, write_config};

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const OTHER_BUNDLES: [&str; 2] = ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];
/// `update-ca-certificates` puts what it finds here back into the bundle.
const EXTRA: &str = "/usr/local/share/ca-certificates/simmer.crt";

/// These variables are for clients that bring authorities of their own.
pub const VARIABLES: [(&str, &str); 4] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("GIT_SSL_CAINFO", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", EXTRA),
];

thread_local! {
    static INSTALLED: RefCell<String> = const { RefCell::new(String::new()) };
}

/// The files are the user's to break, and a command must run even then.
pub fn install(pem: &str) {
    if INSTALLED.with_borrow(|installed| installed.starts_with(pem)) {
        return;
    }
    let write = |path: &str, text: &str| {
        Path::new(path).parent().map(fs::create_dir_all).transpose()?;
        write_config(path, text)
    };
    let mut is_done = write(EXTRA, pem).is_ok();
    let others = || OTHER_BUNDLES.into_iter().filter(|path| Path::new(path).exists());
    for path in [BUNDLE].into_iter().chain(others()) {
        let mut texts = [path].into_iter().chain(others()).map(read_config);
        let bundle = texts.find(|text| !text.is_empty()).unwrap_or_default();
        if !bundle.contains(pem) || !Path::new(path).exists() {
            is_done &= write(path, &format!("{bundle}\n{pem}")).is_ok();
        }
    }
    if is_done {
        INSTALLED.set(pem.into());
    }
}
