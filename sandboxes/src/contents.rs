//! Reading and writing the files of a workspace, whether or not a sandbox has it.
//!
//! One that is attached is reached through its sandbox. Any other is mounted in a throwaway sandbox,
//! which the calls that overlap share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use rustix::io::Errno;
use simmer_common::{Error, KeyedLocks, Result, Tasks};
use simmer_pool::{Execution, Session};
use simmer_protocol::contents::{Operation, Stat, Task};
use simmer_protocol::services::MAX_ITEM;
use simmer_protocol::{Context, Program, WORKSPACE};
use simmer_runtime::agent::{Command, Event, Input};
use tokio::sync::{mpsc, oneshot};

use crate::record::Record;
use crate::registry::Registry;
use crate::sandboxes::Sandboxes;
use crate::uploader::Uploader;
use crate::workspace::Locked;
use crate::workspaces::Workspaces;

const WITHIN: Duration = Duration::from_secs(3600);
/// A copy costs as much as the whole workspace, so it waits this long for the next read.
const COPY_KEPT: Duration = Duration::from_secs(5);

pub struct Contents {
    pub(crate) registry: Arc<Registry>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) uploader: Arc<Uploader>,
    /// They are kept by the workspace's id, which is locked while one is opened. A copy's key also says of when it is.
    pub(crate) visits: Mutex<HashMap<String, Weak<Visit>>>,
    pub(crate) opening: KeyedLocks,
    pub(crate) tasks: Tasks,
}

/// A sandbox that has the workspace mounted.
pub(crate) struct Visit {
    session: Arc<Session>,
    root: String,
    /// Dropping this stops a throwaway sandbox, and then frees the workspace.
    _leave: Option<oneshot::Sender<()>>,
}

/// What a task prints.
pub struct Output {
    execution: Execution,
    path: String,
    _visit: Arc<Visit>,
}

impl Output {
    /// Gives `None` once the task has succeeded.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut complaint = String::new();
        let code = loop {
            match self.execution.next().await? {
                Event::Stdout(data) => return Ok(Some(data)),
                Event::Stderr(text) => complaint = String::from_utf8_lossy(&text).trim().into(),
                Event::Exit(exit) if exit.code == 0 => return Ok(None),
                Event::Exit(exit) => break exit.code.clamp(1, 255),
            }
        };
        let path = &self.path;
        Err(match Errno::from_raw_os_error(code) {
            Errno::NOENT => Error::no_such("path", path),
            Errno::EXIST => Error::Conflict(format!("{path:?} exists")),
            Errno::BUSY => Error::Conflict("its sandbox has yet to mount it: restart that".into()),
            Errno::NOSPC => Error::DiskFull("the workspace is full".into()),
            Errno::IO => Error::SandboxFailed("the workspace's disk has lost a write".into()),
            _ => Error::Invalid(format!("{path:?}: {complaint}")),
        })
    }

    async fn stats(mut self) -> Result<Vec<Stat>> {
        let mut json = Vec::new();
        while let Some(data) = self.next().await?.filter(|_| json.len() < MAX_ITEM) {
            json.extend_from_slice(&data);
        }
        serde_json::from_slice(&json)
            .map_err(|_| Error::SandboxFailed("its answer made no sense".into()))
    }
}

impl Contents {
    async fn visit(&self, team_id: &str, name: &str, writes: bool) -> Result<Arc<Visit>> {
        let id = self.workspaces.view(team_id, name)?.record.id;
        let _opening = self.opening.lock(&id).await;
        if let Some(visit) = self.find(&id) {
            return Ok(visit);
        }
        let workspace = self.registry.lock_workspace(team_id, name).await?;
        let Some(holder) = workspace.attached_to() else {
            return Ok(self.share(id, self.mount(team_id, workspace).await?));
        };
        let sandbox = self.registry.sandbox(team_id, &holder).map_err(|_| Error::Interrupted)?;
        if !sandbox.read(Record::is_held) {
            drop(workspace);
            let session = self.sandboxes.enter(&sandbox, Instant::now()).await?.into();
            let root = sandbox.read(|record| record.mounts.workspace_path().into());
            return Ok(Visit { session, root, _leave: None }.into());
        } else if writes {
            // What it has cached of the disk would no longer be true.
            return Err(Error::Conflict(format!(
                "the paused sandbox {holder} has it mounted: resume or delete that"
            )));
        }
        // Nothing can be written before the sandbox next wakes.
        let key = format!("{id} {holder} {:?}", sandbox.read(|record| record.woke_ms));
        let visit = match self.find(&key) {
            Some(visit) => visit,
            None => {
                let copy = self.workspaces.copy(&workspace, None).await?;
                let session = self.workspaces.mount(team_id.into(), &copy).await?.into();
                self.share(key, Visit { session, root: WORKSPACE.into(), _leave: None }.into())
            }
        };
        let (kept, closing) = (visit.clone(), self.tasks.closing().clone());
        self.tasks.spawn(async move {
            closing.run_until_cancelled(tokio::time::sleep(COPY_KEPT)).await;
            drop(kept);
        });
        Ok(visit)
    }

    fn find(&self, key: &str) -> Option<Arc<Visit>> {
        self.visits.lock().get(key).and_then(Weak::upgrade)
    }

    fn share(&self, key: String, visit: Arc<Visit>) -> Arc<Visit> {
        let mut visits = self.visits.lock();
        visits.retain(|_, other| other.strong_count() > 0);
        visits.insert(key, Arc::downgrade(&visit));
        visit
    }

    async fn mount(&self, team_id: &str, workspace: Locked) -> Result<Arc<Visit>> {
        workspace.fetch_image().await?;
        let session = Arc::new(self.workspaces.mount(team_id.into(), &workspace.image()).await?);
        let ((leave, left), own) = (oneshot::channel(), session.clone());
        let closing = self.tasks.closing().clone();
        self.tasks.spawn(async move {
            closing.run_until_cancelled(left).await;
            // The workspace must be unmounted before anyone else may have it.
            if let Err(error) = own.machine.stop().await {
                tracing::error!(error = format!("{error:#}"), "cannot unmount a workspace");
            }
            workspace.backlog.lock().mark();
        });
        let visit = Visit { session, root: WORKSPACE.into(), _leave: Some(leave) };
        visit.session.machine.make_durable().await?;
        Ok(visit.into())
    }

    async fn start(
        &self,
        team_id: &str,
        name: &str,
        task: Task,
        input: Option<mpsc::Receiver<Input>>,
    ) -> Result<Output> {
        let (visit, path) =
            (self.visit(team_id, name, task.operation.writes()).await?, task.path.clone());
        let context =
            Context { user: "root".into(), working_dir: visit.root.clone(), ..Context::default() };
        let command = Command {
            timeout: Some(WITHIN),
            is_internal: true,
            ..Command::new(Program::Contents(task), context)
        };
        Ok(Output {
            execution: visit.session.clone().exec(command, input).await?,
            path,
            _visit: visit,
        })
    }

    pub async fn read(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        path: String,
    ) -> Result<Output> {
        let (this, task) = (self.clone(), Task { path, operation: Operation::Read });
        self.tasks.finish(async move { this.start(&team_id, &name, task, None).await }).await
    }

    /// Does a task that takes no content.
    pub async fn ask(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        task: Task,
    ) -> Result<Vec<Stat>> {
        self.perform(team_id, name, task, stream::empty::<Result<Bytes>>()).await
    }

    /// Content that is cut off changes nothing.
    pub async fn perform<E: From<Error> + Send + 'static>(
        self: &Arc<Self>,
        team_id: String,
        name: String,
        task: Task,
        content: impl Stream<Item = std::result::Result<Bytes, E>> + Send + 'static,
    ) -> std::result::Result<Vec<Stat>, E> {
        let (this, (input, queue), writes) =
            (self.clone(), mpsc::channel(2), task.operation.writes());
        let feed = async move {
            let pieces =
                content.filter(|it| std::future::ready(!it.as_ref().is_ok_and(Bytes::is_empty)));
            let mut pieces = std::pin::pin!(pieces.chain(stream::iter([Ok(Bytes::new())])));
            while let Some(piece) = pieces.next().await.transpose()? {
                let framed = [&(piece.len() as u32).to_be_bytes()[..], &piece].concat();
                if input.send(Input::Data(framed.into())).await.is_err() {
                    break;
                }
            }
            Ok::<_, E>(())
        };
        let work = async move {
            let output = this.start(&team_id, &name, task, Some(queue)).await?;
            let (fed, stats) = tokio::join!(feed, output.stats());
            let is_awaited = writes && this.uploader.settings.waits_for_upload;
            if let Some(workspace) = this
                .registry
                .workspace(&team_id, &name)
                .filter(|it| is_awaited && it.attached_to().is_none())
            {
                workspace.backlog.lock().mark();
                this.uploader.upload_workspace_if_changed(&workspace).await;
            }
            Ok(fed.and(stats.map_err(E::from)))
        };
        self.tasks.finish(work).await?
    }
}
