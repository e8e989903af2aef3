//! Progress bars, which show only on a terminal.

use std::fs::File;

use futures_util::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio_util::io::ReaderStream;

pub fn bytes(total: Option<u64>) -> ProgressBar {
    let (bar, layout) = match total {
        Some(total) => (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {eta} left"),
        None => (ProgressBar::new_spinner(), "{spinner} {bytes} at {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(layout).expect("a sound template");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn upload(file: File) -> std::io::Result<reqwest::Body> {
    let bar = bytes(Some(file.metadata()?.len()));
    let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 256 << 10);
    Ok(reqwest::Body::wrap_stream(chunks.inspect_ok(move |chunk| bar.inc(chunk.len() as u64))))
}
