//! Carrying a running program's input and output.

use std::fs::File;
use std::future::pending;
use std::io::{self, Read, Write};

use rustix::process::Pid;
use simmer_protocol::{Frame, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};

use super::child::{Child, Port, resize};
use super::reaper::Ended;
pub use crate::connection::Stream;
use crate::connection::{Reader, Writer};

/// What a pipe holds by default.
const PIPE: usize = 64 * 1024;
/// This is more than the kernel buffers for a terminal.
const TERMINAL_BACKLOG: u64 = 128 * 1024;

/// Relays until the program itself exits, whatever its children keep open.
///
/// `admit` says how many of some bytes of output to pass on.
pub async fn run(
    child: &mut Child,
    reader: &mut Reader,
    writer: &mut Writer,
    admit: impl Fn(usize) -> usize,
) -> Ended {
    let input = feed(child.stdin.take(), child.terminal, child.pid, reader);
    let mut sink = Some(writer);
    let pass_on =
        async |stream, data: &[u8]| forward(&mut sink, stream, &data[..admit(data.len())]).await;
    tokio::select! {
        biased;
        ended = output(child, pass_on) => ended,
        ended = input => ended,
    }
}

/// This never returns.
async fn feed(mut stdin: Option<Port>, terminal: bool, pid: Pid, reader: &mut Reader) -> Ended {
    while let Ok(Some(frame)) = reader.next().await {
        let Some(port) = &stdin else { continue };
        let written = match frame {
            Frame::Data(data) => write_all(port, &data).await,
            // A terminal has no half-close; its end-of-file is a key.
            Frame::Message(Request::CloseStdin) if terminal => write_all(port, b"\x04").await,
            Frame::Message(Request::CloseStdin) => Err(io::ErrorKind::BrokenPipe.into()),
            Frame::Message(Request::Resize(size)) if terminal => resize(port, size, pid),
            _ => Ok(()),
        };
        if written.is_err() {
            stdin = None;
        }
    }
    drop(stdin);
    pending().await
}

pub async fn write_all(port: &Port, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        let written = port.async_io(Interest::WRITABLE, |mut file: &File| file.write(data)).await?;
        data = &data[written..];
    }
    Ok(())
}

pub async fn output(child: &mut Child, mut pass_on: impl AsyncFnMut(Stream, &[u8])) -> Ended {
    let Child { stdout, stderr, exit, channel, terminal, .. } = child;
    let ended = async {
        tokio::select! {
            ended = &mut *exit => ended.unwrap_or(Ended::UNKNOWN),
            // A driver sends `X` when the program has succeeded and only teardown remains.
            Ok(b'X') = channel.read_u8() => if crate::guest::is_gvisor() {
                // It tells a process's peak memory only to the parent that reaps it.
                let _ = channel.shutdown().await;
                Ended { code: 0, signal: None, ..exit.await.unwrap_or_default() }
            } else {
                Ended::default()
            },
        }
    };
    let mut ended = std::pin::pin!(ended);
    let end = loop {
        let (stream, chunk) = tokio::select! {
            end = &mut ended => break end,
            chunk = read(stdout) => (Stream::Stdout, chunk),
            chunk = read(stderr) => (Stream::Stderr, chunk),
        };
        pass_on(stream, &chunk).await;
    };
    for (stream, port) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
        let Some(file) = port.as_ref().map(Port::get_ref) else { continue };
        // Only what is there now, since a background child may write for ever.
        let backlog = match terminal {
            true => TERMINAL_BACKLOG,
            false => rustix::io::ioctl_fionread(file).unwrap_or(0),
        };
        let mut rest = Vec::new();
        let _ = file.take(backlog).read_to_end(&mut rest);
        pass_on(stream, &rest).await;
    }
    end
}

/// Output is dropped once the host is gone, so that the program can go on.
async fn forward(sink: &mut Option<&mut Writer>, stream: Stream, data: &[u8]) {
    let Some(writer) = sink else { return };
    let sent = match stream {
        Stream::Stdout => writer.data(data).await,
        Stream::Stderr => writer.stderr(data).await,
    };
    if sent.is_err() {
        *sink = None;
    }
}

/// The next chunk. At the end of the stream this is empty, and later calls never return.
pub async fn read(port: &mut Option<Port>) -> Vec<u8> {
    let Some(open) = port else { return pending().await };
    let read = |file: &File| {
        let mut chunk = Vec::with_capacity(PIPE);
        rustix::io::read(file, rustix::buffer::spare_capacity(&mut chunk))?;
        Ok(chunk)
    };
    let chunk = open.async_io(Interest::READABLE, read).await.unwrap_or_default();
    if chunk.is_empty() {
        *port = None;
    }
    chunk
}

/// Keeps reading what background children write, since a closed pipe would kill them.
pub fn discard(stdout: Option<Port>, stderr: Option<Port>) {
    for mut port in [stdout, stderr] {
        tokio::task::spawn_local(async move {
            while port.is_some() {
                read(&mut port).await;
                tokio::task::yield_now().await;
            }
        });
    }
}
