//! Reading gzip, bzip2, xz and zstd, told apart by their first bytes.

use std::io::{self, BufRead, Read};

/// Passes other data through as it is.
pub fn decompress<'a>(mut source: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(liblzma::bufread::XzDecoder::new(source)),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(source))
        }
        // The second is a frame to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(source)?)
        }
        _ => Box::new(source),
    })
}
