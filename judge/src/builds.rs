//! Building a source into a program, once for all who ask for the same.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use simmer_common::{Error, Result, new_id};
use simmer_pool::{Overrides, Session};
use simmer_protocol::services::{FileCall, Service};
use simmer_protocol::{Limits, Manner, absolute};
use simmer_runtime::agent::File;

use crate::collect::collect;
use crate::languages::{Language, Values};
use crate::lender::{Caller, Lender};
use crate::process::Output;
use crate::program::{Form, Invocation, Place, Program};

/// It is the same each time, so that equal sources give equal programs.
const FRESH_FOLDER: &str = "/tmp/build";
const MAX_MESSAGES: usize = 256 << 10;
const MAX_PRINTED: u64 = 64 << 20;
/// Longer code goes to the sandbox as a file, since it might not fit in one request to the agent.
const MAX_INLINE: usize = 1 << 20;
const NOT_FOUND: i32 = 127;

#[derive(Clone)]
pub struct Source {
    pub language: Language,
    pub code: Bytes,
    /// Both the build and the program find these.
    pub files: Vec<File>,
    /// These are for the compiler.
    pub flags: Vec<String>,
    /// This replaces the operator's limit on the build's time, if it is lower.
    pub timeout: Option<Duration>,
    /// These apply to a build in a fresh sandbox.
    pub overrides: Overrides,
}

#[derive(Clone)]
pub struct Compile {
    pub output: Output,
    pub is_cached: bool,
}

pub enum Build {
    /// There is no [`Compile`] for a language that needs none.
    Ready(Box<Program>, Option<Compile>),
    Failed(Compile),
}

/// What a build printed, and the files that it made.
type Made = Arc<(Output, Vec<File>)>;

#[derive(Clone)]
struct BySize;

impl Weighter<blake3::Hash, Made> for BySize {
    fn weight(&self, _: &blake3::Hash, made: &Made) -> u64 {
        let files: usize =
            made.1.iter().map(|file| 128 + file.path.len() + file.content.len()).sum();
        (1024 + made.0.stdout.len() + made.0.stderr.len() + files) as u64
    }
}

pub struct Builds {
    lender: Arc<Lender>,
    cache: Cache<blake3::Hash, Made, BySize>,
    timeout: Duration,
}

/// Removes a build's folder from a lasting sandbox.
struct Leftovers(Arc<Session>, String);

impl Drop for Leftovers {
    fn drop(&mut self) {
        let (session, path) = (self.0.clone(), self.1.clone());
        tokio::spawn(async move {
            session
                .ask::<()>(Service::Files { user: "root".into(), path, call: FileCall::Remove })
                .await
        });
    }
}

impl Source {
    pub fn new(language: Language, code: impl Into<Bytes>, files: Vec<File>) -> Self {
        Self {
            language,
            code: code.into(),
            files,
            flags: Vec::new(),
            timeout: None,
            overrides: Overrides::default(),
        }
    }

    fn text(&self) -> Bytes {
        self.code.slice(if self.code.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 }..)
    }

    /// Gives the class that its commands name, and its file.
    fn saved(&self) -> (String, File) {
        let class = self.language.class(&self.text());
        let mode = self.language.spec.run.starts_with("{file}").then_some(0o755);
        (class.clone(), File { path: self.language.file(&class), mode, content: self.text() })
    }

    fn interpreted(&self) -> Option<Box<Program>> {
        if self.code.len() > MAX_INLINE {
            return None;
        }
        let (language, code) = (self.language.clone(), String::from_utf8(self.text().into()).ok()?);
        Some(Box::new(Program {
            form: Form::Code { interpreter: language.interpreter?, language, code },
            files: self.files.clone(),
        }))
    }

    fn program(self, class: String, place: Place) -> Box<Program> {
        Box::new(Program {
            form: Form::Files { language: self.language, class, place },
            files: self.files,
        })
    }

    fn key(&self, Caller { owner, template, .. }: &Caller) -> blake3::Hash {
        let Self { language, code, files, flags, timeout, overrides } = self;
        let names: Vec<_> =
            files.iter().map(|file| (&file.path, file.mode, file.content.len())).collect();
        // This text has every length, so no two sources run together into the same bytes.
        let all = (
            &owner.team_id,
            &template.image.name,
            &template.version,
            &language.spec,
            flags,
            timeout,
            overrides,
            names,
            code.len(),
        );
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{all:?}").as_bytes()).update(code);
        files.iter().for_each(|file| _ = hasher.update(&file.content));
        hasher.finalize()
    }
}

impl Builds {
    pub fn new(lender: Arc<Lender>, cache_bytes: u64, timeout: Duration) -> Self {
        // With more shards, a large program would fit in none.
        let options = OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(4096)
            .weight_capacity(cache_bytes)
            .build();
        let options = options.expect("both capacities are given");
        let cache = Cache::with_options(
            options,
            BySize,
            DefaultHashBuilder::default(),
            DefaultLifecycle::default(),
        );
        Self { lender, cache, timeout }
    }

    /// Builds it in a fresh sandbox, for fresh sandboxes.
    pub async fn build(&self, caller: &Caller, source: Source) -> Result<Build> {
        if let Some(program) = source.interpreted() {
            return Ok(Build::Ready(program, None));
        }
        let (class, file) = source.saved();
        if source.language.spec.build.is_none() {
            return Ok(Build::Ready(source.program(class, Place::Attached(vec![file])), None));
        }
        let (key, mut is_cached) = (source.key(caller), true);
        let make = async {
            is_cached = false;
            self.make(caller, &source).await.map(Arc::new)
        };
        let made = self.cache.get_or_insert_async(&key, Box::pin(make)).await?;
        let (output, files) = (*made).clone();
        if output.exit.limit.is_some() {
            // Another try might just pass.
            self.cache.remove(&key);
        }
        metrics::counter!("simmer_builds_total", "cached" => is_cached.to_string()).increment(1);
        Ok(outcome(source.program(class, Place::Attached(files)), Compile { output, is_cached }))
    }

    async fn make(&self, caller: &Caller, source: &Source) -> Result<(Output, Vec<File>)> {
        let session = self.lender.lend(caller, None, Default::default()).await?;
        let mut overrides = source.overrides.clone();
        let folder = overrides.working_dir.get_or_insert(FRESH_FOLDER.into()).clone();
        let mut output = self.compile(&session, source, overrides).await?;
        if !output.has_succeeded() {
            return Ok((output, Vec::new()));
        }
        let (mut files, is_cut) = collect(&session, &folder, &["**/*".into()]).await?;
        if is_cut {
            output.stderr =
                [&output.stderr[..], b"simmer: a build may leave 1,024 files and 64 MiB\n"]
                    .concat()
                    .into();
            output.exit.code = 1;
            files.clear();
        }
        // The program is given these anyway.
        let is_given = |made: &File| {
            source.files.iter().any(|given| {
                absolute("/", &given.path)[1..] == made.path
                    && given.mode.or(Some(0o644)) == made.mode
                    && given.content == made.content
            })
        };
        files.retain(|made| !is_given(made));
        Ok((output, files))
    }

    /// Builds it in a lasting sandbox, whose own files and tools it may need. So nothing is cached.
    pub async fn build_in(
        &self,
        session: &Arc<Session>,
        source: Source,
        overrides: &Overrides,
    ) -> Result<Build> {
        if let Some(program) = source.interpreted() {
            return Ok(Build::Ready(program, None));
        }
        let ((class, file), folder) = (source.saved(), format!("/tmp/.simmer-build-{}", new_id()));
        let overrides = Overrides { working_dir: Some(folder.clone()), ..overrides.clone() };
        let place = Place::Folder(folder.clone(), Arc::new(Leftovers(session.clone(), folder)));
        if source.language.spec.build.is_none() {
            session.place(&file, &session.context(overrides)).await?;
            return Ok(Build::Ready(source.program(class, place), None));
        }
        let output = self.compile(session, &source, overrides).await?;
        Ok(outcome(source.program(class, place), Compile { output, is_cached: false }))
    }

    /// Runs the language's build command in the folder that `overrides` names.
    async fn compile(
        &self,
        session: &Arc<Session>,
        source: &Source,
        overrides: Overrides,
    ) -> Result<Output> {
        let (Source { language, flags, .. }, (class, file)) = (source, source.saved());
        let values = Values {
            dir: "",
            class: &class,
            flags,
            memory_mib: u64::from(session.resources.memory_mib) * 3 / 4,
        };
        let script = language.expand(language.spec.build.as_deref().unwrap_or_default(), &values);
        let invocation = Invocation {
            overrides,
            timeout: Some(source.timeout.map_or(self.timeout, |own| own.min(self.timeout))),
            limits: Limits {
                output_bytes: (!session.tenure.is_lasting()).then_some(MAX_PRINTED),
                ..Limits::default()
            },
            manner: Manner { excuses_waiting: true, ..Manner::default() },
            ..Invocation::default()
        };
        let build = Program::shell(script, source.files.iter().cloned().chain([file]).collect());
        let output = build.start(session.clone(), invocation).await?.output(MAX_MESSAGES).await?;
        if output.exit.code == NOT_FOUND {
            let cause = String::from_utf8_lossy(&output.stderr);
            return Err(Error::Invalid(format!(
                "the template has no toolchain for {}: {:.200}",
                language.name,
                cause.trim()
            )));
        }
        Ok(output)
    }
}

fn outcome(program: Box<Program>, compile: Compile) -> Build {
    match compile.output.has_succeeded() {
        true => Build::Ready(program, Some(compile)),
        false => Build::Failed(compile),
    }
}
