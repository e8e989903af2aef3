//! A program that has started, and the limits that only its last words reveal.

use std::sync::Arc;

use bytes::Bytes;
use memchr::memmem;
use simmer_common::{Error, Result};
use simmer_pool::Execution;
use simmer_protocol::{Exit, Limit};
use simmer_runtime::agent::Event;

/// This much of the end of standard error is searched.
const LAST_WORDS: usize = 8 << 10;
const SIGXFSZ: i32 = 25;

pub struct Process {
    pub execution: Execution,
    /// Each is a text that says, after a failure, that the program met a limit.
    clues: Vec<(String, Limit)>,
    last_words: Vec<u8>,
    _files: Option<Arc<dyn Send + Sync>>,
}

/// What a program printed, up to some size, and how it ended.
#[derive(Clone, Default)]
pub struct Output {
    pub stdout: Bytes,
    pub stderr: Bytes,
    /// Each stretch says whether it is of standard error, and has its length.
    order: Vec<(bool, usize)>,
    pub is_cut: bool,
    pub exit: Exit,
}

impl Output {
    /// Gives both streams in the order in which they came.
    pub fn interleaved(&self) -> Vec<u8> {
        let (mut rests, mut all) = ([&self.stdout[..], &self.stderr[..]], Vec::new());
        for (is_error, length) in &self.order {
            all.extend(rests[usize::from(*is_error)].split_off(..*length).unwrap_or_default());
        }
        [&all, rests[0], rests[1]].concat()
    }

    /// Keeps only the start of each stream, and lets go of the rest's memory.
    pub(crate) fn cut(self, most: usize) -> Self {
        let is_cut = self.is_cut || self.stdout.len().max(self.stderr.len()) > most;
        let [stdout, stderr] =
            [self.stdout, self.stderr].map(|it| Bytes::copy_from_slice(&it[..it.len().min(most)]));
        Self { stdout, stderr, is_cut, order: Vec::new(), exit: self.exit }
    }

    pub fn has_succeeded(&self) -> bool {
        self.exit.code == 0 && self.exit.limit.is_none()
    }
}

impl From<Execution> for Process {
    fn from(execution: Execution) -> Self {
        Self::new(execution, Vec::new(), None)
    }
}

impl Process {
    /// `files` is kept for as long as the program may need them.
    pub(crate) fn new(
        execution: Execution,
        clues: Vec<(String, Limit)>,
        files: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        Self { execution, clues, last_words: Vec::new(), _files: files }
    }

    /// This is safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        match self.execution.next().await? {
            Event::Exit(Exit { limit: Some(Limit::Starved), .. }) => {
                Err(Error::Overloaded("the host is too busy to time the program").refused("queue"))
            }
            Event::Exit(exit) => Ok(Event::Exit(Exit {
                limit: exit.limit.or_else(|| self.hidden_limit(exit)),
                ..exit
            })),
            Event::Stderr(data) if !self.clues.is_empty() => {
                self.last_words.extend_from_slice(&data[data.len().saturating_sub(LAST_WORDS)..]);
                self.last_words.drain(..self.last_words.len().saturating_sub(LAST_WORDS));
                Ok(Event::Stderr(data))
            }
            output => Ok(output),
        }
    }

    /// A runtime that is refused memory, or room in a file, fails like any other.
    fn hidden_limit(&self, exit: Exit) -> Option<Limit> {
        let is_shown = |(text, limit): &&(String, Limit)| {
            memmem::find(&self.last_words, text.as_bytes()).is_some()
                || (*limit == Limit::File && exit.code == 128 + SIGXFSZ)
        };
        self.clues.iter().filter(|_| exit.code != 0).find(is_shown).map(|(_, limit)| *limit)
    }

    /// Waits for its end, and keeps up to `most` bytes of each stream.
    pub async fn output(&mut self, most: usize) -> Result<Output> {
        self.output_of_each([most; 2]).await
    }

    /// This is `output` with one size for standard output, and another for standard error.
    pub(crate) async fn output_of_each(&mut self, most: [usize; 2]) -> Result<Output> {
        let (mut streams, mut output) = ([Vec::new(), Vec::new()], Output::default());
        loop {
            let (is_error, data) = match self.next().await? {
                Event::Stdout(data) => (false, data),
                Event::Stderr(data) => (true, data),
                Event::Exit(exit) => {
                    let [stdout, stderr] = streams.map(Bytes::from);
                    return Ok(Output { stdout, stderr, exit, ..output });
                }
            };
            let stream = &mut streams[usize::from(is_error)];
            let kept = data.len().min(most[usize::from(is_error)] - stream.len());
            stream.extend_from_slice(&data[..kept]);
            output.is_cut |= kept < data.len();
            match output.order.last_mut() {
                Some((last, length)) if *last == is_error => *length += kept,
                _ => output.order.extend((kept > 0).then_some((is_error, kept))),
            }
        }
    }
}
