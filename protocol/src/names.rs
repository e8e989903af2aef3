//! File names that are not UTF-8, as text that leads back to them.
//!
//! Each stray byte becomes the character U+10FF00 plus that byte, which is for private use. So do
//! the bytes of any such character that a name really has.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

const FIRST: u32 = 0x10_ff00;

fn byte_of(character: char) -> Option<u8> {
    u8::try_from(u32::from(character).checked_sub(FIRST)?).ok().filter(|byte| !byte.is_ascii())
}

fn stand_in(byte: &u8) -> char {
    char::from_u32(FIRST + u32::from(*byte)).unwrap_or_default()
}

/// Reads bytes from a client, whose substitute characters stay as they are.
pub fn from_bytes(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    chunks
        .flat_map(|chunk| chunk.valid().chars().chain(chunk.invalid().iter().map(stand_in)))
        .collect()
}

pub fn to_text(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match byte_of(character) {
                Some(_) => text.extend(character.to_string().as_bytes().iter().map(stand_in)),
                None => text.push(character),
            }
        }
        text.extend(chunk.invalid().iter().map(stand_in));
    }
    text
}

pub fn to_path(text: &str) -> PathBuf {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match byte_of(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_comes_back() {
        for name in
            [&b"caf\xe9.txt"[..], "café".as_bytes(), "\u{10ffe9}".as_bytes(), b"\xf4\x8f\xbf"]
        {
            let path = PathBuf::from(OsString::from_vec(name.into()));
            assert_eq!(to_path(&to_text(&path)), path);
        }
        assert_eq!(from_bytes(b"caf\xe9"), "caf\u{10ffe9}");
    }
}
