//! Turning a program's bytes into JSON text.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use utoipa::ToSchema;

/// This limit is for both streams together, as they appear in the reply.
const LIMIT: usize = 8 << 20;
/// What standard error may keep however much standard output there is.
const STDERR_SHARE: usize = 1 << 20;

#[derive(Debug, Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Utf8,
    Base64,
}

impl Encoding {
    pub fn whole(self, data: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(data).into_owned(),
            Self::Base64 => STANDARD.encode(data),
        }
    }

    /// Gives as much of `data` as fits `room` in JSON: the text, its size there, and whether it was
    /// cut.
    fn fit(self, data: &[u8], room: usize) -> (String, usize, bool) {
        if let Self::Base64 = self {
            let kept = data.len().min(room / 4 * 3);
            return (STANDARD.encode(&data[..kept]), kept.div_ceil(3) * 4, kept < data.len());
        }
        let (mut text, mut size) = (String::from_utf8_lossy(data).into_owned(), 0);
        let overflow = text.bytes().position(|byte| {
            size += match byte {
                b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
                ..0x20 => 6,
                _ => 1,
            };
            size > room
        });
        if let Some(at) = overflow {
            text.truncate(text.floor_char_boundary(at));
        }
        (text, size.min(room), overflow.is_some())
    }
}

/// The start of both streams.
#[derive(Default)]
pub struct Capture {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

/// Keeps a little more than can be shown, so that the cut is noticed and splits no character.
fn keep(kept: &mut Vec<u8>, data: &[u8]) {
    kept.extend_from_slice(&data[..data.len().min(LIMIT + 4 - kept.len())]);
}

impl Capture {
    pub fn stdout(&mut self, data: &[u8]) {
        keep(&mut self.stdout, data);
    }

    pub fn stderr(&mut self, data: &[u8]) {
        keep(&mut self.stderr, data);
    }

    /// Standard output, standard error, and whether either was cut.
    pub fn finish(self, encoding: Encoding) -> (String, String, bool) {
        let (_, reserved, _) = encoding.fit(&self.stderr, STDERR_SHARE);
        let (stdout, size, stdout_cut) = encoding.fit(&self.stdout, LIMIT - reserved);
        let (stderr, _, stderr_cut) = encoding.fit(&self.stderr, LIMIT - size);
        (stdout, stderr, stdout_cut || stderr_cut)
    }
}

/// Encodes a stream piece by piece, holding back a character until it is whole.
pub struct Piecewise {
    encoding: Encoding,
    held: Vec<u8>,
}

impl Piecewise {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, held: Vec::new() }
    }

    pub fn push(&mut self, data: &[u8]) -> String {
        if let Encoding::Base64 = self.encoding {
            return STANDARD.encode(data);
        }
        self.held.extend_from_slice(data);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let rest =
            self.held.split_off(self.held.len() - if is_unfinished { tail.len() } else { 0 });
        String::from_utf8_lossy(&std::mem::replace(&mut self.held, rest)).into_owned()
    }

    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.held).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_limit_counts_escapes_and_spares_standard_error() {
        let mut capture = Capture::default();
        capture.stdout(&vec![0; LIMIT / 2]);
        capture.stderr(b"why\n");
        let (stdout, stderr, truncated) = capture.finish(Encoding::Utf8);
        assert_eq!((stdout.len(), &*stderr, truncated), ((LIMIT - 5) / 6, "why\n", true));
    }

    proptest! {
        #[test]
        fn pieces_read_as_the_whole_does(text: String, noise: Vec<u8>, size in 1..5usize) {
            let data = [text.as_bytes(), &noise, text.as_bytes()].concat();
            let mut stream = Piecewise::new(Encoding::Utf8);
            let pieces: String = data.chunks(size).map(|piece| stream.push(piece)).collect();
            prop_assert_eq!(pieces + &stream.finish(), String::from_utf8_lossy(&data));
        }
    }
}
