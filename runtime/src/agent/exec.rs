//! A program running in a sandbox.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use simmer_protocol::{
    Attachment, Context, Exec, Exit, Frame, Limits, Manner, Program, Reply, Request, WindowSize,
    starved_after,
};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::connection::{Connection, Reader, Writer};
use super::{Agent, AgentError, REPLY_TIMEOUT, Result, unix_ms, within};

/// More frames than the buffers between a killed program and us can hold.
const FRAMES_AFTER_TIMEOUT: u32 = 4096;

#[derive(Debug, Clone)]
pub struct Command {
    pub program: Program,
    pub context: Context,
    pub terminal: Option<WindowSize>,
    pub timeout: Option<Duration>,
    pub is_internal: bool,
    pub manner: Manner,
    pub limits: Limits,
    /// They replace any of their names, and go when the program ends.
    pub attachments: Vec<File>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct File {
    pub path: String,
    pub mode: Option<u32>,
    pub content: Bytes,
}

impl Command {
    pub fn new(program: Program, context: Context) -> Self {
        Self {
            program,
            context,
            terminal: None,
            timeout: None,
            is_internal: false,
            manner: Manner::default(),
            limits: Limits::default(),
            attachments: Vec::new(),
        }
    }
}

/// Closing the channel closes standard input too.
pub enum Input {
    Data(Bytes),
    Close,
    Resize(WindowSize),
}

pub enum Event {
    Stdout(Bytes),
    Stderr(Bytes),
    Exit(Exit),
}

enum Outgoing {
    Feeding(Pin<Box<dyn Future<Output = Option<Writer>> + Send>>),
    Finished(Option<Writer>),
}

impl Outgoing {
    /// Feeds the input while it waits for a frame. Safe to cancel.
    async fn beside(&mut self, reader: &mut Reader) -> Result<Option<Frame<Reply>>> {
        if let Self::Feeding(feeding) = self {
            tokio::select! {
                biased;
                writer = feeding => *self = Self::Finished(writer),
                frame = reader.next() => return Ok(frame?),
            }
        }
        Ok(reader.next().await?)
    }
}

/// Dropped before its exit, this ends the program and everything that it started.
pub struct Running {
    pub prestarted: bool,
    handle: KillOnDrop,
    reader: Option<Reader>,
    outgoing: Outgoing,
    generation: u64,
    deadline: Option<Instant>,
    late_frames: u32,
}

#[derive(Clone)]
pub struct Signaller {
    agent: Arc<Agent>,
    exec: u64,
}

struct KillOnDrop {
    target: Signaller,
    armed: bool,
}

impl Agent {
    /// Returns once the program has started. Without `input` it reads end-of-file.
    pub async fn exec(
        self: &Arc<Self>,
        command: Command,
        input: Option<mpsc::Receiver<Input>>,
    ) -> Result<Running> {
        let Command {
            program,
            context,
            terminal,
            timeout,
            is_internal,
            manner,
            limits,
            attachments,
        } = command;
        let describe = |File { path, mode, content }: &File| Attachment {
            path: path.clone(),
            mode: mode.unwrap_or(0o644),
            size: content.len() as u64,
        };
        let (id, stdin) = (rand::random(), input.is_some());
        let timeout_ms = timeout.map(|limit| limit.as_millis() as u64);
        let exec = Exec {
            id,
            program,
            context,
            stdin,
            terminal,
            timeout_ms,
            is_internal,
            unix_ms: unix_ms(),
            manner,
            limits,
            attachments: attachments.iter().map(describe).collect(),
        };
        let mut handle =
            KillOnDrop { target: Signaller { agent: self.clone(), exec: id }, armed: true };
        let started = within(REPLY_TIMEOUT, async {
            let Connection { mut reader, writer, generation } =
                self.open(&Request::Exec(exec)).await?;
            let mut outgoing = match input.is_some() || !attachments.is_empty() {
                true => Outgoing::Feeding(Box::pin(feed(writer, attachments, input))),
                false => Outgoing::Finished(Some(writer)),
            };
            match outgoing.beside(&mut reader).await? {
                Some(Frame::Message(Reply::Started { prestarted })) => {
                    Ok((reader, outgoing, generation, prestarted))
                }
                other => Err(self.unexpected(other)),
            }
        });
        let (reader, outgoing, generation, prestarted) =
            started.await.inspect_err(|_| handle.armed = false)?;
        let longest =
            timeout.map(|limit| if manner.excuses_waiting { starved_after(limit) } else { limit });
        let deadline = longest.map(|limit| Instant::now() + limit);
        let reader = Some(reader);
        Ok(Running { prestarted, handle, reader, outgoing, generation, deadline, late_frames: 0 })
    }
}

async fn feed(
    mut writer: Writer,
    attachments: Vec<File>,
    input: Option<mpsc::Receiver<Input>>,
) -> Option<Writer> {
    for file in attachments {
        writer.data(&file.content).await.ok()?;
    }
    let Some(mut input) = input else { return Some(writer) };
    while let Some(input) = input.recv().await {
        match input {
            Input::Data(data) => writer.data(&data).await,
            Input::Close => writer.message(&Request::CloseStdin).await,
            Input::Resize(size) => writer.message(&Request::Resize(size)).await,
        }
        .ok()?;
    }
    writer.message(&Request::CloseStdin).await.ok()?;
    Some(writer)
}

impl Running {
    /// This also passes input on, so it must be called for input to flow. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        let frame = match self.deadline {
            None => self.next_frame().await?,
            Some(deadline) => {
                let left = deadline.saturating_duration_since(Instant::now());
                self.late_frames += u32::from(left.is_zero());
                if self.late_frames > FRAMES_AFTER_TIMEOUT {
                    return Err(AgentError::Lost("output went on after the timeout".into()));
                }
                within(left + REPLY_TIMEOUT, self.next_frame()).await?
            }
        };
        match frame {
            Some(Frame::Data(data)) => Ok(Event::Stdout(data)),
            Some(Frame::Stderr(data)) => Ok(Event::Stderr(data)),
            Some(Frame::Message(Reply::Exited(exit))) => {
                self.detach();
                let outgoing = std::mem::replace(&mut self.outgoing, Outgoing::Finished(None));
                if let (Some(reader), Outgoing::Finished(Some(writer))) =
                    (self.reader.take(), outgoing)
                {
                    self.handle.target.agent.keep(Connection {
                        reader,
                        writer,
                        generation: self.generation,
                    });
                }
                Ok(Event::Exit(exit))
            }
            other => Err(self.handle.target.agent.unexpected(other)),
        }
    }

    async fn next_frame(&mut self) -> Result<Option<Frame<Reply>>> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        self.outgoing.beside(reader).await
    }

    /// Lets the program go on after this is dropped.
    pub fn detach(&mut self) {
        self.handle.armed = false;
    }

    pub fn signaller(&self) -> Signaller {
        self.handle.target.clone()
    }
}

impl Signaller {
    /// Goes by another connection, so that unread input cannot hold it up.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        self.agent.tell(&Request::Signal { exec: self.exec, signal }).await
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let (true, Ok(runtime)) = (self.armed, tokio::runtime::Handle::try_current()) {
            let Signaller { agent, exec } = self.target.clone();
            runtime.spawn(async move { agent.tell(&Request::Kill { exec }).await });
        }
    }
}
