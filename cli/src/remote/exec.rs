//! `simmer run`, `exec` and `shell`

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::{attach, quoted, route, source};
use crate::client;
use crate::variables::Variables;

const SHELL: &str = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    variables: Variables,
    #[arg(short, long)]
    user: Option<String>,
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// End the program after this long
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// For a fresh sandbox, or a tenant that does not exist yet
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    #[command(flatten)]
    gateway: client::Args,
}

#[derive(clap::Args)]
pub struct Run {
    /// A file of code, which is built first if its language needs that
    #[arg(required_unless_present = "command")]
    script: Option<PathBuf>,
    /// For the script. Put -- before any that starts with a dash
    arguments: Vec<String>,
    /// A shell command, or with --language, code
    #[arg(short, long, conflicts_with = "script", allow_hyphen_values = true)]
    command: Option<String>,
    /// [default: from the script's extension]
    #[arg(long)]
    language: Option<String>,
    /// An address, CIDR or domain that it may reach
    #[arg(long, value_name = "RULE")]
    allow: Vec<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Exec {
    /// A sandbox's id or a tenant's key
    name: String,
    /// A program and its arguments. A single word is taken as a shell command
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
    /// Give it a terminal
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Shell {
    /// A sandbox's id or a tenant's key [default: a fresh sandbox, gone when you leave]
    name: Option<String>,
    #[command(flatten)]
    options: Options,
}

impl Options {
    async fn start(
        &self,
        name: Option<&str>,
        mut request: Value,
        has_terminal: bool,
    ) -> Result<u8> {
        request["env"] = json!(self.variables.read()?);
        request["user"] = json!(self.user);
        request["working_dir"] = json!(self.workdir);
        request["timeout_s"] = json!(self.timeout.map(|limit| limit.as_secs_f64()));
        request["template"] = json!(self.template);
        request["pty"] = json!(has_terminal.then(attach::window_size));
        let path = match name {
            Some(name) => route(&self.gateway, name).await + "/exec/connect",
            None => "/run/connect".into(),
        };
        attach::run(&self.gateway, &path, request, attach::own_input(), &mut std::io::stdout())
            .await
    }
}

pub async fn run(args: Run) -> Result<u8> {
    let mut request = match (&args.script, &args.language) {
        (None, None) => json!({"command": args.command}),
        (None, Some(language)) => json!({"language": language, "code": args.command}),
        (Some(script), language) => {
            let mut request = source::read(script, language.as_deref())?;
            request["args"] = json!(args.arguments);
            request
        }
    };
    request["network"] = json!({"allow_out": args.allow});
    args.options.start(None, request, false).await
}

pub async fn exec(args: Exec) -> Result<u8> {
    let command = match &args.command[..] {
        [script] => script.clone(),
        words => words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" "),
    };
    args.options.start(Some(&args.name), json!({"command": command}), args.tty).await
}

pub async fn shell(args: Shell) -> Result<u8> {
    let mut request = json!({"command": SHELL});
    if args.name.is_none() {
        request["network"] = json!({"allow_out": ["0.0.0.0/0"]});
    }
    args.options.start(args.name.as_deref(), request, std::io::stdin().is_terminal()).await
}
