//! Naming, compressing and encrypting one object.
//!
//! An object is a random nonce, then zstd data under AES-256-GCM. Its key is derived from its
//! name, so it opens nowhere else. Hashes are keyed, so that names reveal no known content.

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

pub struct Sealer {
    for_hashes: [u8; 32],
    for_objects: [u8; 32],
}

impl Sealer {
    pub fn new(key: [u8; 32]) -> Self {
        let derive = |purpose| blake3::derive_key(purpose, &key);
        Self { for_hashes: derive("simmer chunk hash"), for_objects: derive("simmer object key") }
    }

    pub fn hash(&self, content: &[u8]) -> String {
        blake3::keyed_hash(&self.for_hashes, content).to_string()
    }

    fn cipher(&self, name: &str) -> Option<LessSafeKey> {
        let key = blake3::keyed_hash(&self.for_objects, name.as_bytes());
        UnboundKey::new(&AES_256_GCM, key.as_bytes()).ok().map(LessSafeKey::new)
    }

    pub fn seal(&self, name: &str, content: &[u8]) -> Result<Vec<u8>> {
        let (mut body, nonce) = (zstd::bulk::compress(content, 1)?, rand::random());
        self.cipher(name)
            .context("unusable key")?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut body)
            .map_err(|_| anyhow!("cannot encrypt"))?;
        Ok([&nonce, &body[..]].concat())
    }

    /// `None` unless it is what was sealed under this name.
    pub fn open(&self, name: &str, object: &[u8]) -> Option<Vec<u8>> {
        let (nonce, body) = object.split_first_chunk::<NONCE_LEN>()?;
        let (nonce, mut body) = (Nonce::assume_unique_for_key(*nonce), body.to_vec());
        let packed = self.cipher(name)?.open_in_place(nonce, Aad::empty(), &mut body).ok()?;
        zstd::decode_all(&*packed).ok().filter(|content| name.ends_with(&self.hash(content)))
    }
}
