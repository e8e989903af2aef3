//! Processes started ahead of the first request: interpreters, and one blank child.
//!
//! An interpreter has read files that a program might change, so it is offered only to the
//! sandbox's first exec, and only if a new one would have started the same way.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::process::Pid;
use simmer_protocol::{Exec, Failure, Language, Prestart, Program};
use tokio::io::AsyncReadExt;

use super::child::Child;
use super::footprint::Footprint;
use super::groups::Groups;
use super::launch::{Launch, arguments, flags};
use super::reaper::Reaper;
use super::script::Script;
use super::zygote::Zygote;
use crate::failure::{Explain, Result};
use crate::trust;

/// Variables that a loader, an interpreter or a common library reads only as it starts.
const READ_AT_START: &[&str] = &[
    "BLIS_",
    "CUDA_",
    "FORCE_COLOR",
    "GCONV_",
    "GLIBC_",
    "GOTO",
    "HOME",
    "ICU_",
    "LANG",
    "LC_",
    "LD_",
    "LOCPATH",
    "MALLOC_",
    "MKL_",
    "MPL",
    "NO_COLOR",
    "NODE_",
    "NPY_",
    "NUMPY_",
    "OMP_",
    "OPENBLAS_",
    "OPENSSL_",
    "PATH",
    "PYTHON",
    "SSL_",
    "TMPDIR",
    "TZ",
    "UV_",
    "VIRTUAL_ENV",
    "XDG_",
];

/// Folders whose files an interpreter may have read as it started.
const READ_FOLDERS: &[&str] = &["/bin", "/etc", "/lib", "/lib64", "/opt", "/sbin", "/usr"];

/// What a Python holds beyond this as it waits is its template's imports, which no program pays for.
const BARE_PYTHON_KIB: u64 = 8 << 10;

struct Interpreter {
    language: Language,
    launch: Launch,
    child: Child,
}

/// What a template has ready, from which an interpreter starts sooner.
pub struct Shortcuts {
    /// What they were made with.
    pub prestart: Prestart,
    pub zygote: Option<Zygote>,
    pub node_snapshot: Option<OwnedFd>,
}

/// How an exec can have its interpreter.
pub enum Offer {
    Waiting(Waiting),
    NodeSnapshot(OwnedFd),
}

pub struct Waiting {
    pub child: Child,
    /// The interpreter runs the code once this is written to its channel.
    pub request: String,
    pub imports_kib: u64,
}

#[derive(Default)]
pub struct Spares {
    blank: RefCell<Option<Child>>,
    interpreters: RefCell<Vec<Interpreter>>,
    /// These are given up at the first exec, so that no program runs beside an agent that can reach
    /// them.
    shortcuts: RefCell<Option<Shortcuts>>,
    stale: Cell<bool>,
    has_imports: Cell<bool>,
    /// What a Python that did its own imports held then. After a restore gVisor shows less, until it runs.
    imported_kib: Cell<u64>,
}

impl Spares {
    pub fn new(shortcuts: Option<Shortcuts>) -> Self {
        let has_imports =
            shortcuts.as_ref().is_some_and(|it| !it.prestart.preload.is_empty()).into();
        Self { shortcuts: shortcuts.into(), has_imports, ..Self::default() }
    }

    /// Starts what is missing. A language that the template lacks is no error.
    pub async fn fill(&self, wanted: &Prestart, groups: &Groups, reaper: &Reaper) -> Result<()> {
        let fork =
            |snapshot| Child::fork(groups, reaper, None, snapshot).or_cannot("start a process");
        self.has_imports.set(!wanted.preload.is_empty());
        if self.stale.get() {
            self.drop_stale(groups).await;
            self.stale.set(false);
        }
        for &language in wanted.languages.iter().filter(|wanted| **wanted != Language::Ipython) {
            if self.interpreters.borrow().iter().any(|spare| spare.language == language) {
                continue;
            }
            let mut launch = Launch::waiting(language, wanted)?;
            let (zygote, snapshot) = match (&mut *self.shortcuts.borrow_mut(), language) {
                (Some(shortcuts), Language::Python) => (shortcuts.zygote.take(), None),
                (Some(shortcuts), _) => (None, shortcuts.node_snapshot.take()),
                (None, _) => (None, None),
            };
            if let Some(zygote) = zygote
                && let Ok(child) = zygote.fork(&launch.account, wanted.rehearse, reaper).await
            {
                self.interpreters.borrow_mut().push(Interpreter { language, launch, child });
                continue;
            }
            if snapshot.is_some() {
                launch.use_node_snapshot();
            }
            let mut child = fork(snapshot)?;
            match child.start(&launch).await {
                Ok(()) => {
                    if language == Language::Python && self.has_imports.get() {
                        self.imported_kib.set(Footprint::of(child.pid).resident);
                    }
                    self.interpreters.borrow_mut().push(Interpreter { language, launch, child })
                }
                Err(failure) if language == Language::Python && !wanted.preload.is_empty() => {
                    let cause = last_words(child).await.unwrap_or(failure.message);
                    return Err(Failure::invalid(format!("cannot preload modules: {cause}")));
                }
                Err(_) => {}
            }
        }
        if !wanted.only_languages && self.blank.borrow().is_none() {
            self.blank.replace(Some(fork(None)?));
        }
        Ok(())
    }

    pub fn take_blank(&self) -> Option<Child> {
        self.blank.take().filter(Child::is_alive)
    }

    pub fn holds(&self, pid: Pid) -> bool {
        let (blank, interpreters) = (self.blank.borrow(), self.interpreters.borrow());
        blank.iter().chain(interpreters.iter().map(|it| &it.child)).any(|it| it.pid == pid)
    }

    /// Offers the exec a waiting interpreter, if one can run it as a new one would.
    pub async fn serve(
        &self,
        exec: &Exec,
        fresh: &Launch,
        script: Option<&Script>,
        reaper: &Reaper,
    ) -> Option<Offer> {
        let (shortcuts, was_stale) = (self.shortcuts.take(), self.stale.replace(true));
        let (&Program::Code { language, .. }, script) = (&exec.program, script?) else {
            return None;
        };
        if was_stale || exec.terminal.is_some() || exec.manner.merges_output {
            return None;
        }
        let index = self.interpreters.borrow().iter().position(|s| s.language == language);
        let (child, changed) = match (index, shortcuts) {
            (Some(index), _) => {
                let mut waiting = self.interpreters.borrow_mut();
                let changed = changed_variables(language, &waiting[index].launch, fresh)?;
                (waiting.swap_remove(index).child, changed)
            }
            (None, Some(Shortcuts { prestart, zygote, node_snapshot })) => {
                let changed = match exec.context == prestart.context {
                    true => Path::new(&fresh.working_dir).is_dir().then(Vec::new)?,
                    false => changed_variables(
                        language,
                        &Launch::waiting(language, &prestart).ok()?,
                        fresh,
                    )?,
                };
                match language {
                    Language::Python => {
                        (zygote?.fork(&fresh.account, false, reaper).await.ok()?, changed)
                    }
                    Language::Javascript => return node_snapshot.map(Offer::NodeSnapshot),
                    _ => return None,
                }
            }
            (None, None) => return None,
        };
        // The request: the file, flags, the working directory, `NAME=value` entries, and arguments
        // as entries with no name. It ends in an empty field.
        let arguments = arguments(exec).iter().map(|text| format!("={text}")).collect();
        let fields =
            [vec![script.path(), flags(exec), fresh.working_dir.clone()], changed, arguments];
        let imports_kib = match language == Language::Python && self.has_imports.get() {
            true => Footprint::of(child.pid)
                .resident
                .max(self.imported_kib.get())
                .saturating_sub(BARE_PYTHON_KIB),
            false => 0,
        };
        Some(Offer::Waiting(Waiting {
            child,
            request: fields.concat().join("\0") + "\0\0",
            imports_kib,
        }))
    }

    pub fn file_changed(&self, path: &str) {
        let path = Path::new(path);
        if READ_FOLDERS.iter().any(|folder| path.starts_with(folder))
            || path.iter().any(|part| part == "site-packages")
        {
            self.stale.set(true);
        }
    }

    pub async fn drop_stale(&self, groups: &Groups) {
        if self.stale.get() {
            let interpreters = self.interpreters.take().into_iter().map(|spare| spare.child);
            for child in interpreters.chain(self.blank.take()) {
                groups.kill_spare(child.group, child.is_alive().then_some(child.pid));
                let _ = child.exit.await;
            }
        }
    }

    pub async fn drop_all(&self, groups: &Groups) {
        self.stale.set(true);
        self.drop_stale(groups).await;
    }
}

/// The `NAME=value` entries that would make `started` like `fresh`. `None` if more than that differs.
fn changed_variables(language: Language, started: &Launch, fresh: &Launch) -> Option<Vec<String>> {
    let changed = fresh.env.iter().filter(|(name, new)| started.env.get(*name) != Some(new));
    let same = started.account == fresh.account
        && !changed.clone().any(|(name, _)| is_read_at_start(language, name))
        && Path::new(&fresh.working_dir).is_dir();
    same.then(|| changed.map(|(name, value)| format!("{name}={value}")).collect())
}

pub fn is_read_at_start(language: Language, name: &str) -> bool {
    // Python's driver knows whether it has loaded anything that reads these.
    let is_left_to_driver =
        language == Language::Python && trust::VARIABLES.iter().any(|(known, _)| *known == name);
    !is_left_to_driver && READ_AT_START.iter().any(|prefix| name.starts_with(prefix))
}

/// The last line that a failed child wrote to standard error.
pub async fn last_words(child: Child) -> Option<String> {
    let stderr = child.stderr?.into_inner();
    let mut text = String::new();
    let stderr = tokio::net::unix::pipe::Receiver::from_file(stderr).ok()?;
    stderr.take(16 << 10).read_to_string(&mut text).await.ok()?;
    text.lines().next_back().map(str::to_owned)
}
