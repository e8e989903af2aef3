//! Watching folders with inotify.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use simmer_protocol::Failure;
use simmer_protocol::services::{Change, ChangeKind, Watch};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{JoinHandle, spawn_local};

use crate::account::Names;
use crate::connection::{Reader, Writer, give, hang_up};
use crate::entries;
use crate::failure::{Explain, Result, exhausted, missing};
use crate::files::{DRAFT, REPLACES, SCRIPT};

const MAX_WATCHES: usize = 32;
const MAX_UNREAD: usize = 10_000;

fn overflow() -> Failure {
    exhausted("changes came faster than they were read, and some are lost".into())
}

struct Watcher {
    inotify: AsyncFd<File>,
    root: PathBuf,
    options: Watch,
    /// Relative to the root, by watch descriptor.
    folders: BTreeMap<i32, PathBuf>,
    /// The cookie of the upload that is being renamed into place, and whether it replaces a file.
    upload: Option<(u32, bool)>,
}

impl Watcher {
    fn new(path: &str, options: Watch) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
            let (inotify, folders) = (simmer_sys::watch(inotify)?, BTreeMap::new());
            let mut watcher = Self { inotify, root: path.into(), options, folders, upload: None };
            watcher.add(PathBuf::new(), |_| {})?;
            Ok(watcher)
        };
        open().or_cannot(format_args!("watch {path:?}"))
    }

    /// `found` gets what was in the folder before its watch could see it come.
    fn add(&mut self, folder: PathBuf, mut found: impl FnMut(PathBuf)) -> io::Result<()> {
        let events = WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::ATTRIB;
        let events = events | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::ONLYDIR;
        let mut pending = vec![folder];
        while let Some(folder) = pending.pop() {
            let path = self.root.join(&folder);
            let descriptor = match inotify::add_watch(&self.inotify, &path, events) {
                Err(rustix::io::Errno::NOENT) if !self.folders.is_empty() => continue,
                added => added?,
            };
            let children = self.options.recursive.then(|| fs::read_dir(path).ok()).flatten();
            for child in children.into_iter().flatten().flatten() {
                let name = folder.join(child.file_name());
                if child.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(name.clone());
                }
                if !is_ours(child.file_name().as_bytes()) {
                    found(name);
                }
            }
            self.folders.insert(descriptor, folder);
        }
        Ok(())
    }

    /// This is safe to cancel.
    async fn next(&mut self) -> Result<Vec<Change>> {
        let read = |file: &File| {
            let mut buffer = [MaybeUninit::uninit(); 16 << 10];
            let (mut reader, mut events) = (inotify::Reader::new(file, &mut buffer), Vec::new());
            while events.is_empty() || !reader.is_buffer_empty() {
                let event = reader.next()?;
                let name = event.file_name().map(|name| name.to_bytes().to_vec());
                events.push((event.wd(), event.events(), event.cookie(), name));
            }
            Ok(events)
        };
        let events = self.inotify.async_io(Interest::READABLE, read).await.or_cannot("watch")?;
        let mut changes = Vec::new();
        // An upload may swap its draft with the file and back, which is one write.
        let is_draft = |name: &Option<Vec<u8>>| name.as_deref().is_some_and(is_ours);
        let swaps =
            events.iter().filter(|it| it.1.contains(ReadFlags::MOVED_TO) && is_draft(&it.3));
        let swaps: Vec<_> = swaps.map(|(_, _, cookie, _)| *cookie).collect();
        for (descriptor, flags, cookie, name) in events {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(overflow());
            } else if flags.contains(ReadFlags::IGNORED) {
                self.folders.remove(&descriptor);
            }
            let (Some(folder), Some(name)) = (self.folders.get(&descriptor), name) else {
                continue;
            };
            if swaps.contains(&cookie) {
                continue;
            } else if is_ours(&name) {
                if flags.contains(ReadFlags::MOVED_FROM) {
                    self.upload = Some((cookie, name.ends_with(REPLACES.as_bytes())));
                }
                continue;
            }
            let name = folder.join(OsStr::from_bytes(&name));
            let kinds = self.kinds(flags, cookie);
            changes.extend(kinds.iter().map(|kind| (name.clone(), *kind)));
            if self.options.recursive && flags.contains(ReadFlags::ISDIR) {
                self.track(name, kinds, &mut changes)?;
            }
        }
        if !swaps.is_empty() {
            changes.dedup();
        }
        let names = self.options.with_entries.then(Names::read);
        let describe = |name: &Path| entries::describe(&self.root.join(name), names.as_ref()?).ok();
        let change = |(name, kind): (PathBuf, _)| {
            let is_gone = matches!(kind, ChangeKind::Remove | ChangeKind::Rename);
            let entry = if is_gone { None } else { describe(&name) };
            Change { name: simmer_protocol::names::to_text(&name), kind, entry }
        };
        Ok(changes.into_iter().map(change).collect())
    }

    fn kinds(&self, flags: ReadFlags, cookie: u32) -> &'static [ChangeKind] {
        match self.upload.filter(|upload| upload.0 == cookie && cookie != 0) {
            Some((_, true)) => &[ChangeKind::Write],
            Some((_, false)) => &[ChangeKind::Create, ChangeKind::Write],
            _ if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) => &[ChangeKind::Create],
            _ if flags.contains(ReadFlags::MODIFY) => &[ChangeKind::Write],
            _ if flags.contains(ReadFlags::DELETE) => &[ChangeKind::Remove],
            _ if flags.contains(ReadFlags::MOVED_FROM) => &[ChangeKind::Rename],
            _ => &[ChangeKind::Chmod],
        }
    }

    /// Follows a subfolder in or out.
    fn track(
        &mut self,
        folder: PathBuf,
        kinds: &[ChangeKind],
        changes: &mut Vec<(PathBuf, ChangeKind)>,
    ) -> Result<()> {
        if kinds == [ChangeKind::Rename] {
            for (descriptor, _) in self.folders.extract_if(.., |_, path| path.starts_with(&folder))
            {
                let _ = inotify::remove_watch(&self.inotify, descriptor);
            }
        } else if kinds == [ChangeKind::Create] {
            let found = |name| changes.push((name, ChangeKind::Create));
            self.add(folder, found).or_cannot("watch a new folder")?;
        }
        Ok(())
    }
}

pub async fn follow(
    path: &str,
    options: Watch,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<()> {
    let (mut watcher, mut changes) = (Watcher::new(path, options)?, Vec::new());
    loop {
        give(writer, &changes).await?;
        changes.clear();
        while changes.is_empty() {
            changes = tokio::select! {
                changes = watcher.next() => changes?,
                () = hang_up(reader) => return Ok(()),
            };
        }
    }
}

type Unread = Rc<RefCell<Result<Vec<Change>>>>;

/// Watches that the host polls.
#[derive(Default)]
pub struct Watches {
    next: Cell<u64>,
    open: RefCell<BTreeMap<u64, (Unread, JoinHandle<()>)>>,
}

impl Watches {
    pub fn is_empty(&self) -> bool {
        self.open.borrow().is_empty()
    }

    pub fn start(&self, path: &str, options: Watch) -> Result<u64> {
        if self.open.borrow().len() >= MAX_WATCHES {
            return Err(exhausted(format!("the sandbox has {MAX_WATCHES} watchers: stop one")));
        }
        let (mut watcher, unread) = (Watcher::new(path, options)?, Rc::new(Ok(Vec::new()).into()));
        let inbox: Unread = Rc::clone(&unread);
        let task = spawn_local(async move {
            let failure = loop {
                match (watcher.next().await, &mut *inbox.borrow_mut()) {
                    (Ok(changes), Ok(all)) if all.len() < MAX_UNREAD => all.extend(changes),
                    (Err(failure), _) => break failure,
                    _ => break overflow(),
                }
            };
            *inbox.borrow_mut() = Err(failure);
        });
        let id = self.next.replace(self.next.get() + 1);
        self.open.borrow_mut().insert(id, (unread, task));
        Ok(id)
    }

    pub fn poll(&self, id: u64) -> Result<Vec<Change>> {
        let open = self.open.borrow();
        let (unread, _) = open.get(&id).ok_or_else(|| no_such(id))?;
        unread.borrow_mut().as_mut().map(std::mem::take).map_err(|failure| failure.clone())
    }

    pub fn end(&self, id: u64) -> Result<()> {
        self.open.borrow_mut().remove(&id).map(|(_, task)| task.abort()).ok_or_else(|| no_such(id))
    }
}

fn no_such(id: u64) -> Failure {
    missing(format!("there is no watcher {id}"))
}

fn is_ours(name: &[u8]) -> bool {
    [DRAFT, SCRIPT].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}
