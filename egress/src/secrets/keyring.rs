//! The keys that seal stored values. The file has one per line: the current one, and during a
//! rotation the one before it.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use simmer_runtime::disk;

pub type Key = [u8; 32];

/// The result opens only under the same `label`, so it cannot be moved to another record.
pub fn seal(key: &Key, label: &str, value: &str) -> Result<String> {
    let nonce = rand::random::<[u8; 24]>();
    let payload = Payload { msg: value.as_bytes(), aad: label.as_bytes() };
    let sealed = XChaCha20Poly1305::new(key.into()).encrypt(&nonce.into(), payload);
    Ok(STANDARD.encode([&nonce, &sealed.map_err(|_| anyhow!("cannot encrypt"))?[..]].concat()))
}

pub fn unseal(key: &Key, label: &str, sealed: &str) -> Option<String> {
    let sealed = STANDARD.decode(sealed).ok()?;
    let (nonce, msg) = sealed.split_first_chunk::<24>()?;
    let payload = Payload { msg, aad: label.as_bytes() };
    String::from_utf8(XChaCha20Poly1305::new(key.into()).decrypt(nonce.into(), payload).ok()?).ok()
}

/// Unless there is one.
pub fn create_key_file(file: &std::path::Path) -> Result<()> {
    let mut keyring = Keyring::read(file.into())?;
    if keyring.is_empty() { keyring.add_key() } else { Ok(()) }
}

pub struct Keyring {
    pub file: PathBuf,
    keys: Vec<Key>,
}

impl Keyring {
    /// A missing file gives no keys.
    pub fn read(file: PathBuf) -> Result<Self> {
        let text = match std::fs::read_to_string(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text.with_context(|| format!("cannot read {file:?}"))?,
        };
        let lines = text.trim_start_matches('\u{feff}').split_whitespace();
        let keys = lines.map(|line| hex::decode(line).ok()?.try_into().ok()).collect::<Option<_>>();
        let keys = keys.with_context(|| format!("{file:?} must hold 64 hexadecimal digits"))?;
        Ok(Self { file, keys })
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    fn save(&mut self, keys: Vec<Key>) -> Result<()> {
        let text: String = keys.iter().map(|key| hex::encode(key) + "\n").collect();
        disk::write_atomically(&self.file, text.as_bytes())?;
        self.keys = keys;
        Ok(())
    }

    pub fn add_key(&mut self) -> Result<()> {
        self.save([&[rand::random()], &self.keys[..]].concat())
    }

    pub fn drop_new_key(&mut self) -> Result<()> {
        self.save(self.keys[1..].into())
    }

    pub fn drop_old_keys(&mut self) -> Result<()> {
        self.save(self.keys[..1].into())
    }

    pub fn seal(&self, label: &str, value: &str) -> Result<String> {
        seal(self.keys.first().context("there is no key")?, label, value)
    }

    pub fn unseal(&self, label: &str, sealed: &str) -> Result<String> {
        self.keys.iter().find_map(|key| unseal(key, label, sealed)).with_context(|| {
            format!(
                "{:?} is missing, or is not the key of the stored secrets: restore it",
                self.file
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_cut_short_loses_nothing_and_a_finished_one_retires_the_key() {
        let folder = tempfile::tempdir().unwrap();
        let read = || Keyring::read(folder.path().join("secrets.key")).unwrap();
        read().add_key().unwrap();
        let old = read().seal("a", "value").unwrap();
        read().add_key().unwrap();
        let new = read().seal("a", "value").unwrap();
        assert_eq!(read().unseal("a", &old).unwrap(), "value");
        read().drop_old_keys().unwrap();
        assert_eq!(read().unseal("a", &new).unwrap(), "value");
        assert!(read().unseal("a", &old).is_err());
        assert!(read().unseal("b", &new).is_err());
    }
}
