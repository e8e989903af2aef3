//! What a build does, whether a [`BuildSpec`] or a Dockerfile asked for it.
//!
//! Its text still has references to variables, since those depend on the images that are pulled.

use simmer_protocol::Env;

use crate::{BuildSpec, Step};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    pub stages: Vec<Stage>,
    pub target: usize,
    /// The arguments that were declared before the first stage.
    pub globals: Env,
    /// The values that the build was given for its arguments.
    pub given: Env,
    /// Whether an image's shell, entry point and triggers apply.
    pub is_dockerfile: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Stage {
    /// This is in lower case.
    pub name: Option<String>,
    pub from: String,
    pub tasks: Vec<Task>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Task {
    /// This is for the log. It has the line, if there is one.
    pub title: String,
    pub op: Op,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Op {
    Run(Run),
    /// Every value sees the variables as they were before.
    Env(Vec<(String, String)>),
    /// Names, each perhaps with a default.
    Arg(Vec<(String, Option<String>)>),
    Workdir(String),
    User {
        name: String,
        sudo: bool,
        creates: bool,
    },
    Copy(Copy),
    Shell(Vec<String>),
    Entrypoint(Command),
    Cmd(Command),
    /// An instruction for the stages that start from this one.
    OnBuild(String),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Command {
    /// This is for the stage's shell.
    Text(String),
    Exec(Vec<String>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Run {
    pub command: Command,
    pub mounts: Vec<Mount>,
    pub is_offline: bool,
}

/// Something that is at `target` during one step, and is no part of what that makes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Mount {
    pub kind: MountKind,
    pub target: Option<String>,
    pub from: Option<String>,
    pub source: Option<String>,
    pub id: Option<String>,
    /// The variable that holds a secret.
    pub env: Option<String>,
    pub is_required: bool,
    pub uid: Option<String>,
    pub gid: Option<String>,
    pub mode: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum MountKind {
    #[default]
    Bind,
    Cache,
    Tmpfs,
    Secret,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Copy {
    /// A stage or an image, in place of the context.
    pub from: Option<String>,
    pub sources: Vec<String>,
    /// Here-documents, with their names.
    pub documents: Vec<(String, String)>,
    pub destination: String,
    pub owner: Option<String>,
    /// This is in octal.
    pub mode: Option<String>,
    pub keeps_links: bool,
    pub keeps_parents: bool,
    pub excluded: Vec<String>,
    /// Whether it takes URLs, and unpacks archives.
    pub is_add: bool,
    /// This is in place of the rule that only local archives are unpacked.
    pub unpacks: Option<bool>,
    pub checksum: Option<String>,
}

impl Op {
    /// The stages and images that it reads from.
    pub fn sources(&self) -> Vec<&String> {
        match self {
            Self::Run(run) => run.mounts.iter().flat_map(|mount| &mount.from).collect(),
            Self::Copy(copy) => copy.from.iter().collect(),
            _ => Vec::new(),
        }
    }
}

impl Plan {
    /// The stage of that name among the first `count`.
    pub fn find(&self, name: &str, count: usize) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.stages[..count].iter().position(|stage| stage.name == name)
    }

    /// What the target, or the first of the stages beneath it, starts from.
    pub fn base(&self) -> &str {
        let mut at = self.target;
        while let Some(earlier) = self.find(&self.stages[at].from, at) {
            at = earlier;
        }
        &self.stages[at].from
    }

    /// Every name that it may start or copy from.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let tasks = self.stages.iter().flat_map(|stage| &stage.tasks);
        self.stages.iter().map(|stage| &stage.from).chain(tasks.flat_map(|task| task.op.sources()))
    }
}

impl From<&BuildSpec> for Plan {
    fn from(spec: &BuildSpec) -> Self {
        let tasks = spec.steps.iter().cloned().map(Task::from).collect();
        Self {
            stages: vec![Stage { name: None, from: spec.from.clone(), tasks }],
            ..Self::default()
        }
    }
}

impl From<Step> for Task {
    fn from(step: Step) -> Self {
        let (title, op) = match step {
            Step::Run(text) => {
                let command = Command::Text(text.clone());
                (
                    format!("run {text}"),
                    Op::Run(Run { command, mounts: Vec::new(), is_offline: false }),
                )
            }
            Step::Env { key, value } => (format!("env {key}"), Op::Env(vec![(key, value)])),
            Step::Arg { key, value } => (format!("arg {key}"), Op::Arg(vec![(key, Some(value))])),
            Step::Workdir(path) => (format!("workdir {path}"), Op::Workdir(path)),
            Step::User { name, sudo, existing } => {
                (format!("user {name}"), Op::User { name, sudo, creates: !existing })
            }
            Step::Copy { sources, destination, owner, mode, keep_links } => {
                let (title, mode) = (
                    format!("copy {} {destination}", sources.join(" ")),
                    mode.map(|it| format!("{it:o}")),
                );
                (
                    title,
                    Op::Copy(Copy {
                        sources,
                        destination,
                        owner,
                        mode,
                        keeps_links: keep_links,
                        ..Copy::default()
                    }),
                )
            }
        };
        Self { title: format!("{title:.300}"), op }
    }
}

/// What an image or a stage says about how commands are run, and hands down.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Inherited {
    pub shell: Option<Vec<String>>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub triggers: Vec<String>,
    /// Whether a stage has set the entry point or the command. An image's alone start nothing.
    pub names_a_process: bool,
}

impl Inherited {
    pub fn arguments(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(arguments) => arguments.clone(),
            Command::Text(text) => {
                let usual = || vec!["/bin/sh".into(), "-c".into()];
                [self.shell.clone().unwrap_or_else(usual), vec![text.clone()]].concat()
            }
        }
    }

    /// Gives the command as a script for `sh -c`.
    pub fn start_cmd(&self) -> Option<String> {
        match &[&self.entrypoint[..], &self.cmd].concat()[..] {
            [] => None,
            [shell, flag, text] if shell == "/bin/sh" && flag == "-c" => Some(text.clone()),
            arguments => Some(quoted(arguments)),
        }
        .filter(|_| self.names_a_process)
    }
}

/// A shell command that runs exactly these arguments.
pub(crate) fn quoted(arguments: &[String]) -> String {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "_-./:,+@".contains(c);
    let quote = |word: &String| match !word.is_empty() && word.chars().all(is_safe) {
        true => word.clone(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    arguments.iter().map(quote).collect::<Vec<_>>().join(" ")
}
