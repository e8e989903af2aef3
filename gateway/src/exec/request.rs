//! An exec as clients send it: checking it, and starting it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use simmer_egress::Rules;
use simmer_judge::{Build, Caller, Invocation, Language, Program, Source, Stdin, check_limits};
use simmer_pool::{Overrides, Session};
use simmer_protocol::{Manner, WindowSize};
use simmer_runtime::agent::Input;
use simmer_sandboxes::check_secrets;
use simmer_snapshotter::{Languages, check_env, check_path};
use tokio::sync::mpsc;
use utoipa::ToSchema;

use super::input::{Content, Files, LimitsRequest, files};
use super::output::Encoding;
use super::run::Run;
use crate::call::{About, Call};
use crate::egress::{Network, bind};
use crate::error::{ApiError, Result, require};
use crate::ops::{
    DEFAULT_TIMEOUT, caller, check_argument, check_code, check_source, check_timeout, open_session,
};

use crate::mounts::Mount;

const MAX_GLOBS: usize = 64;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"command": "echo hello"}))]
pub struct ExecRequest {
    /// A script for `sh -c`, of up to 127 KiB.
    command: Option<String>,
    /// Give this with `code`, in place of `command`. `GET /languages` lists them.
    language: Option<String>,
    /// A program in `language`, of up to 1 MiB.
    code: Option<String>,
    /// Arguments for `code`, up to 127 KiB in all. The default is none.
    args: Option<Vec<String>>,
    /// The program's input. By default it reads end-of-file.
    pub(super) stdin: Option<Content>,
    /// Variables beyond the sandbox's own: 127 KiB each, and 1 MiB in all.
    env: Option<BTreeMap<String, String>>,
    /// An absolute path. The default is the template's, or else `/home/user`.
    working_dir: Option<String>,
    /// A name or a uid, with an optional `:group`. The default is the template's, or else `root`.
    user: Option<String>,
    /// The seconds after which it is killed, up to 86,400. The default is 30, and none over a WebSocket.
    timeout_s: Option<f64>,
    /// Limits for this exec. By default it has only the sandbox's.
    limits: Option<LimitsRequest>,
    /// `base64` gives exact bytes. The default is `utf8`.
    pub output_encoding: Option<Encoding>,
    /// The template, for `/run` or a tenant that this call creates. The default is the gateway's.
    template: Option<String>,
    /// Up to 256 paths, and what to write there first. Only `/run` takes this.
    #[schema(value_type = Option<BTreeMap<String, Content>>)]
    files: Option<Files>,
    /// Up to 64 globs of the files to give back, up to 1,024 files and 64 MiB. Only `/run` takes this.
    collect: Option<Vec<String>>,
    /// What the sandbox may reach. The default is nothing. Only `/run` takes this.
    network: Option<Network>,
    /// Variables, and the name of the secret that each stands in for. Only `/run` takes this.
    secrets: Option<BTreeMap<String, String>>,
    /// Up to 4 versions of workspaces, which are read-only. Only `/run` takes this.
    mounts: Option<Vec<Mount>>,
    /// Whether the sandbox is kept from its idle pause for as long as anything that this starts is running.
    /// The default is false. `/run` does not take it.
    keep_awake: Option<bool>,
    /// Runs it on a terminal of this size. Only a WebSocket takes this.
    pty: Option<Size>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Size {
    /// The width, in characters.
    cols: u16,
    /// The height, in lines.
    rows: u16,
}

/// How an exec has come in.
#[derive(Default)]
pub struct How {
    pub is_watched: bool,
    /// This is a WebSocket's, where there is no default timeout.
    pub live_input: Option<mpsc::Receiver<Input>>,
    /// The sandbox, if it has been woken already.
    pub session: Option<Session>,
    /// Whether it waits for a turn, where a call would be refused.
    pub is_job: bool,
}

impl ExecRequest {
    /// Checks everything that can be refused without a template.
    fn check(&self, about: About, over_socket: bool) -> Result<()> {
        for (field, given, applies) in [
            ("template", self.template.is_some(), about != About::Sandbox),
            ("files", self.files.is_some(), about == About::Run),
            ("collect", self.collect.is_some(), about == About::Run),
            ("network", self.network.is_some(), about == About::Run),
            ("secrets", self.secrets.is_some(), about == About::Run),
            ("mounts", self.mounts.is_some(), about == About::Run),
            ("keep_awake", self.keep_awake.is_some(), about != About::Run),
            ("pty", self.pty.is_some(), over_socket),
        ] {
            if given && !applies {
                return Err(ApiError::bad_request(format!(
                    "unknown field `{field}` for this route"
                )));
            }
        }
        match (&self.command, &self.language, &self.code) {
            (Some(command), None, None) => check_argument("command", command)?,
            (None, Some(_), Some(code)) => check_code("code", code)?,
            _ => return Err(ApiError::bad_request("give either command, or language with code")),
        }
        let args = self.args.as_deref().unwrap_or_default();
        require(args.is_empty() || self.code.is_some(), "args are only for code")?;
        check_argument("args", &args.join(" "))?;
        check_timeout(self.timeout_s)?;
        self.user.iter().try_for_each(|user| check_source("user", user, 256, "256 bytes"))?;
        self.env.iter().try_for_each(|env| check_env("env", env))?;
        self.working_dir.iter().try_for_each(|path| check_path("working_dir", path))?;
        let globs = self.collect.as_deref().unwrap_or_default();
        require(globs.len() <= MAX_GLOBS, "collect has more than 64 globs")?;
        for glob in globs {
            check_path("collect: the glob", &crate::ops::resolve("", glob))?;
            glob::Pattern::new(glob).map_err(|error| {
                ApiError::bad_request(format!("collect: {glob:?}: {}", error.msg))
            })?;
        }
        let are_read_only = self.mounts.iter().flatten().all(|mount| mount.version.is_some());
        require(
            are_read_only,
            "mounts: give each a version, since only a lasting sandbox can write to a workspace",
        )?;
        files(self.files.as_ref())?;
        LimitsRequest::checked(self.limits).map(drop)
    }

    /// Checks a call to `/run` against its template, and gives whom it is for.
    pub async fn check_fresh(&self, call: &Call, over_socket: bool) -> Result<(Caller, Rules)> {
        self.check(About::Run, over_socket)?;
        let policy = self.network.as_ref().map(Network::policy).transpose()?.unwrap_or_default();
        let secrets = self.secrets.as_ref().map(|names| bind(call, names)).transpose()?;
        let rules = Rules { policy, secrets: secrets.unwrap_or_default(), headers: None };
        check_secrets(&rules, self.env.as_ref().unwrap_or(&BTreeMap::new()))?;
        let caller = caller(call, self.template.as_deref()).await?;
        self.language.iter().try_for_each(|name| {
            Language::find(&caller.template.settings.languages, name).map(drop)
        })?;
        let input = self.stdin.as_ref().map_or(0, |it| it.bytes().len());
        check_limits(
            &LimitsRequest::checked(self.limits)?,
            input,
            &caller.template.image.resources,
        )?;
        Ok((caller, rules))
    }

    fn source(&mut self, languages: &Languages) -> Result<Option<Source>> {
        let Some((name, code)) = self.language.as_ref().zip(self.code.take()) else {
            return Ok(None);
        };
        Ok(Some(Source::new(Language::find(languages, name)?, code, files(self.files.as_ref())?)))
    }

    fn shell(&mut self) -> Result<Build> {
        Ok(Build::Ready(
            Program::shell(self.command.take().unwrap_or_default(), files(self.files.as_ref())?)
                .into(),
            None,
        ))
    }

    fn overrides(&self) -> Overrides {
        Overrides {
            user: self.user.clone(),
            working_dir: self.working_dir.clone(),
            env: self.env.clone().unwrap_or_default(),
        }
    }

    /// A call that waits for a build's turn holds its body meanwhile.
    fn share(&self, call: &Call, source: &Source) -> Result<simmer_judge::Share> {
        let files = source.files.iter().map(|file| file.content.len());
        let variables = self.env.iter().flatten().map(|(name, value)| name.len() + value.len());
        let input = self.stdin.as_ref().map_or(0, |it| it.bytes().len());
        let mut share = call.app.runner.intake.admit(&call.owner.team_id)?;
        share.cover(source.code.len() + input + files.chain(variables).sum::<usize>())?;
        Ok(share)
    }

    /// Builds first, so that no sandbox is held meanwhile. There is none after a failed build.
    async fn prepare_fresh(
        &mut self,
        call: &Call,
        how: &How,
    ) -> Result<(Build, Option<Arc<Session>>)> {
        let (app, (caller, network)) =
            (&call.app, self.check_fresh(call, how.live_input.is_some()).await?);
        let plan = app
            .mounter
            .plan(&caller.owner.team_id, &Mount::all(None, self.mounts.as_ref()))
            .await?;
        let build = match self.source(&caller.template.settings.languages)? {
            Some(source) => {
                let waits = source.language.interpreter.is_none() && !how.is_job;
                let _share = waits.then(|| self.share(call, &source)).transpose()?;
                app.runner.builds.build(&caller, source).await?
            }
            None => self.shell()?,
        };
        let Build::Ready(program, compile) = &build else { return Ok((build, None)) };
        let (language, arrived) =
            (program.interpreter(), if compile.is_some() { Instant::now() } else { call.arrived });
        let needs_lasting = !plan.is_empty();
        let session = match how.is_job && !needs_lasting {
            true => app.runner.lender.lend(&caller, language, network).await?,
            false => {
                let run = simmer_pool::Run {
                    language,
                    network,
                    needs_lasting,
                    is_internal: false,
                    arrived,
                };
                app.pools.run(&caller.owner, &caller.template, run).await?.into()
            }
        };
        plan.attach_versions(&*session.machine).await?;
        Ok((build, Some(session)))
    }

    async fn prepare_lasting(
        &mut self,
        call: &Call,
        how: &mut How,
    ) -> Result<(Build, Option<Arc<Session>>)> {
        self.check(call.about, how.live_input.is_some())?;
        let templates = &call.app.templates;
        // An unknown language must not wake a sandbox, or create a tenant.
        let languages = match call.sandbox() {
            _ if self.language.is_none() => Arc::default(),
            Ok(sandbox) => {
                let (key, version) =
                    sandbox.read(|it| (it.template.key.clone(), it.template.version.clone()));
                call.app.builder.languages(key, version).await?
            }
            Err(_) => {
                let name = templates.name_or_default(self.template.as_deref());
                let template = templates.ready(&call.owner.team_id, &name);
                template.map(|it| it.settings.languages.clone()).unwrap_or_default().into()
            }
        };
        let source = self.source(&languages)?;
        let session = Arc::new(match how.session.take() {
            Some(session) => session,
            None => {
                open_session(
                    call,
                    self.template.clone(),
                    source.as_ref().and_then(|it| it.language.interpreter),
                )
                .await?
            }
        });
        let build = match source {
            Some(source) => {
                call.app.runner.builds.build_in(&session, source, &self.overrides()).await?
            }
            None => self.shell()?,
        };
        Ok((build, Some(session)))
    }

    /// Claims, creates or wakes the call's sandbox, and starts the program there.
    pub async fn start(mut self, call: &Call, mut how: How) -> Result<Run> {
        let prepared = match call.about {
            About::Run => self.prepare_fresh(call, &how).await?,
            _ => Box::pin(self.prepare_lasting(call, &mut how)).await?,
        };
        let (program, compile, session) = match prepared {
            (Build::Failed(compile), _) => return Ok(Run::not_built(compile)),
            (Build::Ready(program, compile), session) => {
                (program, compile, session.expect("a program has a sandbox"))
            }
        };
        let (overrides, default_timeout) =
            (self.overrides(), how.live_input.is_none().then_some(DEFAULT_TIMEOUT));
        let folder = || {
            overrides.working_dir.clone().unwrap_or_else(|| session.defaults.working_dir.clone())
        };
        let collecting = self.collect.map(|globs| (folder(), globs));
        let invocation = Invocation {
            args: self.args.unwrap_or_default(),
            stdin: how
                .live_input
                .map(Stdin::Live)
                .or(self.stdin.map(|it| Stdin::Whole(it.bytes())))
                .unwrap_or_default(),
            limits: LimitsRequest::checked(self.limits)?,
            timeout: self.timeout_s.map(Duration::from_secs_f64).or(default_timeout),
            terminal: self.pty.map(|Size { cols, rows }| WindowSize { cols, rows }),
            manner: Manner {
                is_watched: how.is_watched,
                keeps_awake: self.keep_awake == Some(true),
                ..Manner::default()
            },
            attachments: Vec::new(),
            overrides,
        };
        Ok(Run::new(program.start(session, invocation).await?, compile, collecting))
    }
}
