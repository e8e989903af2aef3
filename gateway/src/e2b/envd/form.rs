//! Reading `multipart/form-data` in flat memory. The usual library reads ahead without bound.

use bytes::{Buf, Bytes, BytesMut};
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use memchr::memmem;

use crate::error::{ApiError, Result, require};

const MAX_HEAD: usize = 16 << 10;

pub struct Form {
    body: BoxStream<'static, Result<Bytes>>,
    buffer: BytesMut,
    delimiter: Vec<u8>,
    /// Whether content comes before the next delimiter.
    in_content: bool,
}

pub struct Part {
    pub name: Option<String>,
    pub file_name: Option<String>,
}

/// A parameter of a header, such as `name` in `form-data; name="value"`.
fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header.split_once(';')?.1;
    loop {
        let (name, after) = rest.split_once('=')?;
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_at(after.find(';').unwrap_or(after.len())),
        };
        if name.trim().eq_ignore_ascii_case(wanted) {
            // Browsers and the SDKs escape them in this way.
            let escapes = [("%22", "\""), ("%0A", "\n"), ("%0D", "\r"), (r"\\", r"\")];
            return Some(
                escapes.iter().fold(value.into(), |all, (from, to)| all.replace(from, to)),
            );
        }
        rest = after.split_once(';')?.1;
    }
}

impl Form {
    /// `None` for any other media type.
    pub fn boundary(media_type: &str) -> Option<String> {
        let is_form = media_type.to_ascii_lowercase().starts_with("multipart/form-data");
        is_form.then(|| parameter(media_type, "boundary").unwrap_or_default())
    }

    pub fn new(body: BoxStream<'static, Result<Bytes>>, boundary: &str) -> Self {
        // With this line end, the first delimiter is like the rest.
        let (buffer, delimiter) = ("\r\n".into(), format!("\r\n--{boundary}").into());
        Self { body, buffer, delimiter, in_content: true }
    }

    async fn fill(&mut self) -> Result<()> {
        let chunk = self.body.try_next().await?;
        self.buffer.extend_from_slice(
            &chunk.ok_or_else(|| ApiError::bad_request("the form was cut off"))?,
        );
        Ok(())
    }

    /// The next piece of the current part.
    pub async fn content(&mut self) -> Result<Option<Bytes>> {
        while self.in_content {
            let found = memmem::find(&self.buffer, &self.delimiter);
            match found.unwrap_or(self.buffer.len().saturating_sub(self.delimiter.len())) {
                0 if found.is_some() => {
                    self.buffer.advance(self.delimiter.len());
                    self.in_content = false;
                }
                0 => self.fill().await?,
                length => return Ok(Some(self.buffer.split_to(length).freeze())),
            }
        }
        Ok(None)
    }

    pub async fn next_part(&mut self) -> Result<Option<Part>> {
        while self.content().await?.is_some() {}
        let length = loop {
            if self.buffer.starts_with(b"--") {
                return Ok(None);
            } else if let Some(at) = memmem::find(&self.buffer, b"\r\n\r\n") {
                break at + 4;
            }
            require(self.buffer.len() <= MAX_HEAD, "a part's headers are larger than 16 KiB")?;
            self.fill().await?;
        };
        self.in_content = true;
        let head = self.buffer.split_to(length);
        let head = String::from_utf8_lossy(&head);
        let is_wanted = |line: &&str| line.to_ascii_lowercase().starts_with("content-disposition:");
        let line = head.lines().find(is_wanted).unwrap_or_default();
        Ok(Some(Part { name: parameter(line, "name"), file_name: parameter(line, "filename") }))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, StreamExt, stream};
    use proptest::prelude::*;

    use super::*;

    fn parts(body: &[u8], chunk: usize) -> Result<Vec<(Option<String>, Vec<u8>)>> {
        let chunks: Vec<_> = body.chunks(chunk).map(Bytes::copy_from_slice).map(Ok).collect();
        let (mut form, mut parts) = (Form::new(stream::iter(chunks).boxed(), "b"), Vec::new());
        let read = async {
            while let Some(part) = form.next_part().await? {
                let mut content = Vec::new();
                while let Some(piece) = form.content().await? {
                    content.extend(piece);
                }
                parts.push((part.file_name, content));
            }
            Ok(parts)
        };
        read.now_or_never().expect("the body is all there")
    }

    proptest! {
        #[test]
        fn parts_survive_any_split_and_no_cut(content in "[\r\na-]{0,40}", chunk in 1..99usize) {
            let head = "--b\r\nContent-Disposition: form-data; name=file; filename=\"a;%22\"\r\n\r\n";
            let body = format!("{head}{content}\r\n{head}\r\n--b--");
            let name = Some("a;\"".to_owned());
            let expected = [(name.clone(), content.into_bytes()), (name, Vec::new())];
            prop_assert_eq!(parts(body.as_bytes(), chunk).unwrap(), expected);
            prop_assert!(parts(&body.as_bytes()[..body.len() - chunk], chunk).is_err());
        }
    }
}
