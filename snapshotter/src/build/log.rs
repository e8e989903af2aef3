//! A build's log: a file of JSON lines that readers follow.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use simmer_protocol::unix_ms;
use tokio::sync::watch;

/// Past this, only our own lines are kept.
const MAX_BYTES: u64 = 16 << 20;
const MAX_LINE: usize = 8 << 10;
/// More than the longest line takes as JSON.
const READ_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogStream {
    Stdout,
    Stderr,
    System,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogLine {
    pub at_ms: u64,
    pub stream: LogStream,
    pub text: String,
}

#[derive(Default)]
struct State {
    /// `None` once the build has ended.
    file: Option<File>,
    bytes: u64,
    last_line: String,
    /// The unfinished lines of standard output and standard error.
    unfinished: [Vec<u8>; 2],
}

pub struct Log {
    pub path: PathBuf,
    state: watch::Sender<State>,
}

impl State {
    fn write(&mut self, stream: LogStream, text: &str) {
        let text = text[..text.floor_char_boundary(2 * MAX_LINE)].to_owned();
        self.last_line.clone_from(&text);
        let line = format!("{}\n", serde_json::json!(LogLine { at_ms: unix_ms(), stream, text }));
        // A full disk fails the build by itself, and with a better message.
        let _ = self.file.as_ref().map(|mut file| file.write_all(line.as_bytes()));
        self.bytes += line.len() as u64;
    }

    fn write_output(&mut self, stream: LogStream, all: bool) {
        let buffer = std::mem::take(&mut self.unfinished[stream as usize]);
        let mut rest = &buffer[..];
        while !rest.is_empty() && self.bytes < MAX_BYTES {
            let window = &rest[..rest.len().min(MAX_LINE)];
            let end = match window.iter().position(|byte| *byte == b'\n') {
                Some(newline) => newline + 1,
                None if rest.len() > MAX_LINE => {
                    let starts_a_character = |at: &usize| rest[*at] & 0xc0 != 0x80;
                    (MAX_LINE - 3..=MAX_LINE).rfind(starts_a_character).unwrap_or(MAX_LINE)
                }
                None if all => rest.len(),
                None => return self.unfinished[stream as usize] = rest.into(),
            };
            self.write(stream, &String::from_utf8_lossy(&rest[..end]));
            rest = &rest[end..];
            if self.bytes >= MAX_BYTES {
                self.write(LogStream::System, "the log is at 16 MiB, and keeps no more output\n");
            }
        }
    }
}

impl Log {
    pub(crate) fn create(path: PathBuf) -> anyhow::Result<Self> {
        let file = Some(simmer_runtime::disk::create(&path)?);
        Ok(Self { path, state: watch::Sender::new(State { file, ..State::default() }) })
    }

    pub(crate) fn ended(path: PathBuf) -> Self {
        Self { path, state: watch::Sender::default() }
    }

    pub(crate) fn say(&self, text: impl std::fmt::Display) {
        self.state.send_modify(|state| {
            state.write_output(LogStream::Stdout, true);
            state.write_output(LogStream::Stderr, true);
            state.write(LogStream::System, &format!("{text}\n"));
        });
    }

    pub(crate) fn output(&self, stream: LogStream, data: &[u8]) {
        self.state.send_modify(|state| {
            state.unfinished[stream as usize].extend(data);
            state.write_output(stream, false);
        });
    }

    pub(crate) fn last_line(&self) -> String {
        self.state.borrow().last_line.trim().into()
    }

    pub(crate) fn close(&self) {
        self.state.send_modify(|state| state.file = None);
    }

    pub(crate) async fn closed(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.file.is_none()).await;
    }

    /// Gives every line, from the first line until the build has ended.
    pub fn follow(&self) -> impl Stream<Item = LogLine> + use<> {
        let start = (File::open(&self.path).ok(), 0, self.state.subscribe());
        let batches = stream::unfold(start, async |(file, offset, mut state)| {
            loop {
                let has_ended = state.borrow_and_update().file.is_none();
                let mut text = vec![0; READ_BYTES];
                let length = file.as_ref()?.read_at(&mut text, offset).ok()?;
                if let Some(end) = text[..length].iter().rposition(|byte| *byte == b'\n') {
                    let lines = text[..end].split(|byte| *byte == b'\n');
                    let lines: Vec<_> = lines.flat_map(serde_json::from_slice).collect();
                    return Some((stream::iter(lines), (file, offset + end as u64 + 1, state)));
                }
                if has_ended || state.changed().await.is_err() {
                    return None;
                }
            }
        });
        batches.flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn output_replays_whole_however_it_was_cut() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::create(folder.path().join("log")).unwrap();
        let (early, text) = (log.follow(), format!("a\n{}no end", "🦀é".repeat(5000)));
        text.as_bytes().chunks(999).for_each(|piece| log.output(LogStream::Stdout, piece));
        log.say("done");
        log.close();
        for lines in [early, log.follow()] {
            assert_eq!(
                lines.map(|line| line.text).collect::<String>().await,
                format!("{text}done\n")
            );
        }
    }
}
