//! An exec as clients send it: checking it, and starting it.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::stream;
use serde::Deserialize;
use simmer_egress::Rules;
use simmer_pool::{Execution, Overrides, Session};
use simmer_protocol::{Language, Manner, Program, WindowSize};
use simmer_runtime::agent::{Command, Input};
use simmer_sandboxes::check_secrets;
use simmer_snapshotter::{check_env, check_path};
use tokio::sync::mpsc;
use utoipa::ToSchema;

use super::Encoding;
use crate::call::{About, Call};
use crate::egress::{Network, bind};
use crate::error::{ApiError, Result, require};
use crate::ops::{
    DEFAULT_TIMEOUT, check_argument, check_source, check_timeout, open_fresh, open_session, resolve,
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    /// A script for `sh -c`.
    command: Option<String>,
    /// Give this with `code`, in place of `command`.
    language: Option<LanguageName>,
    code: Option<String>,
    /// Arguments for `code`.
    args: Option<Vec<String>>,
    stdin: Option<String>,
    env: Option<BTreeMap<String, String>>,
    working_dir: Option<String>,
    user: Option<String>,
    timeout_s: Option<f64>,
    pub output_encoding: Option<Encoding>,
    /// This is only for `/run` and tenants.
    pub template: Option<String>,
    /// Paths, and the text to write there first. Only `/run` takes this.
    files: Option<BTreeMap<String, String>>,
    /// This is only for `/run`.
    network: Option<Network>,
    /// Variables, and the name of the secret that each stands in for. Only `/run` takes this.
    secrets: Option<BTreeMap<String, String>>,
    /// This is only over a WebSocket.
    pty: Option<Size>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Language)]
pub enum LanguageName {
    Python,
    Javascript,
    Bash,
}

impl From<LanguageName> for Language {
    fn from(name: LanguageName) -> Self {
        match name {
            LanguageName::Python => Self::Python,
            LanguageName::Javascript => Self::Javascript,
            LanguageName::Bash => Self::Bash,
        }
    }
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

impl ExecRequest {
    pub fn language(&self) -> Option<Language> {
        self.language.map(Into::into)
    }

    /// Checks everything that can be refused without a sandbox.
    pub fn check(&self, about: About, over_socket: bool) -> Result<()> {
        for (field, given, applies) in [
            ("template", self.template.is_some(), about != About::Sandbox),
            ("files", self.files.is_some(), about == About::Run),
            ("network", self.network.is_some(), about == About::Run),
            ("secrets", self.secrets.is_some(), about == About::Run),
            ("pty", self.pty.is_some(), over_socket),
        ] {
            if given && !applies {
                return Err(ApiError::bad_request(format!(
                    "unknown field `{field}` for this route"
                )));
            }
        }
        match (&self.command, self.language(), &self.code) {
            (Some(command), None, None) => check_argument("command", command)?,
            (None, Some(_), Some(code)) => check_source("code", code, 1 << 20, "1 MiB")?,
            _ => return Err(ApiError::bad_request("give either command, or language with code")),
        }
        let args = self.args.as_deref().unwrap_or_default();
        require(args.is_empty() || self.code.is_some(), "args are only for code")?;
        check_argument("args", &args.join(" "))?;
        check_timeout(self.timeout_s)?;
        self.user.iter().try_for_each(|user| check_source("user", user, 256, "256 bytes"))?;
        self.env.iter().try_for_each(|env| check_env("env", env))?;
        self.working_dir.iter().try_for_each(|path| check_path("working_dir", path))?;
        require(
            self.files.iter().all(|files| files.len() <= 256),
            "files has more than 256 entries",
        )?;
        let mut paths = self.files.iter().flat_map(BTreeMap::keys);
        Ok(paths.try_for_each(|path| check_path("files: the path", &resolve("", path)))?)
    }

    /// Claims, creates or wakes the call's sandbox.
    pub async fn open(&self, call: &Call) -> Result<Session> {
        if call.about != About::Run {
            return open_session(call, self.template.clone(), self.language()).await;
        }
        let policy = self.network.as_ref().map(Network::policy).transpose()?.unwrap_or_default();
        let secrets = self.secrets.as_ref().map(|names| bind(call, names)).transpose()?;
        let (template, rules) =
            (self.template.as_deref(), Rules { policy, secrets: secrets.unwrap_or_default() });
        check_secrets(&rules, self.env.as_ref().unwrap_or(&BTreeMap::new()))?;
        open_fresh(call, template, self.language(), rules).await
    }

    /// `live_input` comes from a WebSocket, where there is no default timeout.
    pub async fn start(
        mut self,
        session: Session,
        live_input: Option<mpsc::Receiver<Input>>,
        is_watched: bool,
    ) -> Result<Execution> {
        let program = match (self.language(), self.code.take()) {
            (Some(language), Some(code)) => {
                let code = code.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(code);
                Program::Code { language, code, args: self.args.unwrap_or_default() }
            }
            _ => Program::Shell(self.command.unwrap_or_default()),
        };
        let env = self.env.unwrap_or_default();
        let context =
            session.context(Overrides { user: self.user, working_dir: self.working_dir, env });
        for (path, text) in self.files.unwrap_or_default() {
            let content = stream::iter([Ok::<_, ApiError>(text.into())]);
            session
                .write_file(
                    resolve(&context.working_dir, &path),
                    Some(context.user.clone()),
                    content,
                )
                .await?;
        }
        let default_timeout = live_input.is_none().then_some(DEFAULT_TIMEOUT);
        let timeout = self.timeout_s.map(Duration::from_secs_f64).or(default_timeout);
        let terminal = self.pty.map(|Size { cols, rows }| WindowSize { cols, rows });
        let has_whole_input = live_input.is_none() && self.stdin.is_some();
        let manner = Manner { has_whole_input, is_watched, ..Manner::default() };
        let input = live_input.or_else(|| {
            let (sender, receiver) = mpsc::channel(1);
            sender.try_send(Input::Data(self.stdin?.into())).ok().map(|()| receiver)
        });
        Ok(session
            .exec(Command { terminal, timeout, manner, ..Command::new(program, context) }, input)
            .await?)
    }

    pub fn take_stdin(&mut self) -> Option<String> {
        self.stdin.take()
    }
}
