//! Multipart forms: no split changes the parts, and none holds a delimiter.

use futures_util::{FutureExt, StreamExt};
use simmer_gateway::parsers::Form;

type Parts = Vec<(Option<String>, Option<String>, Vec<u8>)>;

async fn read(input: &[u8], piece: usize) -> Option<Parts> {
    let (mut form, mut parts) =
        (Form::new(crate::in_pieces(input, piece).boxed(), "b"), Vec::new());
    while let Some(part) = form.next_part().await.ok()? {
        let mut content = Vec::new();
        while let Some(piece) = form.content().await.ok()? {
            content.extend(piece);
        }
        assert_eq!(memchr::memmem::find(&content, b"\r\n--b"), None);
        parts.push((part.name, part.file_name, content));
    }
    Some(parts)
}

pub fn check(input: &[u8]) -> bool {
    Form::boundary(&format!("multipart/form-data{}", String::from_utf8_lossy(input)));
    crate::however_split(|piece| read(input, piece).now_or_never().unwrap()).is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let head = "--b\r\nContent-Disposition: form-data; name=file; filename=\"a%22\"\r\n\r\n";
    vec![format!("{head}one\r\n-\r\n{head}\r\n--b--").into()]
}
