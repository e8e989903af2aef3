//! Accepting the host's connections and dispatching its requests.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use rustix::net::SocketFlags;
use simmer_protocol::{Failure, Frame, MAX_REQUEST, Reply, Request};
use simmer_sys::passing;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::task::{LocalSet, spawn_local};

use crate::connection::{Reader, Writer};
use crate::exec::{Groups, Processes, Shortcuts};
use crate::failure::{Explain, Result};
use crate::guest::{self, Kernel};
use crate::oom_killer::OomKiller;
use crate::{dial, disks, drives, files, identity, trust, volumes};

pub fn serve(world: World) -> anyhow::Result<Infallible> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let World { listener, groups, shortcuts, kernel, oom_killer } = world;
        drop(oom_killer.map(|killer| spawn_local(killer.watch())));
        let processes = Processes::new(groups, shortcuts)?;
        let is_passed = matches!(listener, Listener::Receiving(_));
        let (Listener::Accepting(socket) | Listener::Receiving(socket)) = listener;
        rustix::io::ioctl_fionbio(&socket, true)?;
        let socket = simmer_sys::watch(socket)?;
        loop {
            match if is_passed { receive(&socket).await } else { accept(&socket).await } {
                Ok(stream) if !kernel.admits(stream.as_fd()) => {}
                Ok(stream) => {
                    drop(spawn_local(serve_connection(stream, processes.clone(), kernel)))
                }
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(error)?,
                // Out of memory or descriptors, which passes when a program ends.
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    })
}

async fn receive(socket: &AsyncFd<File>) -> io::Result<UnixStream> {
    let mut message = socket.async_io(Interest::READABLE, |file| passing::receive(file)).await?;
    if message.bytes.is_empty() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    UnixStream::from_std(message.descriptors.pop().ok_or(io::ErrorKind::OutOfMemory)?.into())
}

/// A vsock or TCP stream reads and writes as a Unix one does, so one type serves all.
async fn accept(listener: &AsyncFd<File>) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let accept = |listener: &File| Ok(rustix::net::accept_with(listener, flags)?);
    UnixStream::from_std(listener.async_io(Interest::READABLE, accept).await?.into())
}

async fn serve_connection(stream: UnixStream, processes: Rc<Processes>, kernel: Kernel) {
    let (reader, writer) = stream.into_split();
    let (mut reader, mut writer) = (Reader::new(reader, MAX_REQUEST), Writer::new(writer));
    while let Ok(Some(frame)) = reader.next().await {
        let request = match frame {
            Frame::Message(Request::CloseStdin | Request::Resize(_) | Request::EndOfFile)
            | Frame::Data(_)
            | Frame::Stderr(_) => continue, // Input for an operation that has already ended.
            Frame::Message(Request::Dial { port }) => {
                return drop(dial::carry(port, reader, writer).await);
            }
            Frame::Message(Request::LendFreeBlocks) => {
                return drop(drives::lend_free_blocks(reader, writer));
            }
            Frame::Message(request) => request,
        };
        let reply = answer(request, &processes, kernel, &mut reader, &mut writer).await;
        if writer.message(&reply.unwrap_or_else(Reply::Failed)).await.is_err() {
            return;
        }
        reader.shrink();
    }
}

async fn answer(
    request: Request,
    processes: &Rc<Processes>,
    kernel: Kernel,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<Reply> {
    match request {
        Request::Exec(exec) => {
            if kernel == Kernel::MicroVm {
                identity::follow_clock(exec.unix_ms);
            }
            if let Some(pem) = &exec.context.trust {
                trust::install(pem);
            }
            return processes.run(exec, reader, writer).await.map(Reply::Exited);
        }
        Request::Usage => return processes.usage().map(Reply::Usage),
        Request::IsBare(names) => {
            return Ok(Reply::Bare(processes.is_empty() && identity::is_untouched(&names)));
        }
        Request::Renew(renewal) => {
            let renewed = identity::renew(&renewal, kernel);
            // A guest's root can unmount the cgroups, and then nothing was held.
            let _ = (kernel == Kernel::MicroVm).then(|| guest::hold_programs(false));
            renewed?;
        }
        Request::HoldPrograms(held) => guest::hold_programs(held).or_cannot("stop programs")?,
        Request::LimitDisks { growth } => {
            drives::limit(growth).or_cannot("limit the disks")?;
            return Ok(Reply::Used { bytes: disks::used_bytes() });
        }
        Request::Prestart(prestart) => processes.prestart(prestart).await?,
        Request::DropSpares => {
            processes.drop_spares().await;
            simmer_sys::process::trim_heap();
        }
        Request::Signal { exec, signal } => processes.signal(exec, signal)?,
        Request::Kill { exec } => processes.kill(exec),
        Request::WriteFile(request) => {
            processes.file_changed(&request.path);
            files::receive(&request, reader).await?;
        }
        Request::ReadFile { path } => files::send(&path, writer).await?,
        Request::Service { service, unix_ms } => {
            if kernel == Kernel::MicroVm {
                identity::follow_clock(unix_ms);
            }
            crate::services::answer(service, processes, kernel, reader, writer).await?;
        }
        Request::Sync => disks::flush().or_cannot("flush the disks")?,
        Request::ProbeDisks => disks::probe().or_cannot("write to the disks")?,
        Request::Mount { slot, path } => {
            processes.file_changed(&path);
            let refusal = |error| Failure::invalid(format!("cannot mount on {path:?}: {error:#}"));
            volumes::mount(kernel, slot, &path).await.map_err(refusal)?;
        }
        Request::Ping
        | Request::CloseStdin
        | Request::Resize(_)
        | Request::EndOfFile
        | Request::LendFreeBlocks
        | Request::Dial { .. } => {}
    }
    Ok(Reply::Done)
}

/// What a booted agent serves with.
pub struct World {
    pub listener: Listener,
    pub groups: Groups,
    pub shortcuts: Option<Shortcuts>,
    pub kernel: Kernel,
    pub oom_killer: Option<OomKiller>,
}

impl World {
    pub fn new(listener: Listener, groups: Groups, kernel: Kernel) -> Self {
        Self { listener, groups, shortcuts: None, kernel, oom_killer: None }
    }
}

/// Where the host's connections come from.
pub enum Listener {
    Accepting(OwnedFd),
    /// Each message on this socket carries one. The sandbox ends when the host closes it.
    Receiving(OwnedFd),
}
