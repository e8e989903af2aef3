//! Tokens that need no record, since each is a signature of what it opens.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

pub struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(secret: &str) -> Self {
        Self(Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length"))
    }

    pub fn sign(&self, subject: &str) -> String {
        URL_SAFE_NO_PAD.encode(self.0.clone().chain_update(subject).finalize().into_bytes())
    }

    pub fn verifies(&self, token: &str, subject: &str) -> bool {
        let expected = self.0.clone().chain_update(subject);
        URL_SAFE_NO_PAD.decode(token).is_ok_and(|tag| expected.verify_slice(&tag).is_ok())
    }

    /// `EXPIRY.SIGNATURE`, where an expiry of 0 is never.
    pub fn sign_until(&self, subject: &str, expires_ms: Option<u64>) -> String {
        let expires = expires_ms.unwrap_or(0);
        format!("{expires}.{}", self.sign(&format!("{subject}:{expires}")))
    }

    pub fn verifies_at(&self, token: &str, subject: &str, now_ms: u64) -> bool {
        // The expiry is verified as it is spelt, so that a token has one spelling.
        token.split_once('.').is_some_and(|(expires, tag)| {
            expires.parse().is_ok_and(|at: u64| at == 0 || at > now_ms)
                && self.verifies(tag, &format!("{subject}:{expires}"))
        })
    }
}
