//! Starting a group's zygote, and remembering why a template has none.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use simmer_protocol::Language;
use simmer_protocol::launch::{self, Job};
use simmer_sys::passing;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::unix::pipe;

use super::resident::Resident;
use crate::agent::PRESTART_PATIENCE;
use crate::mounted::describe;
use crate::{Image, Process, blocking};

/// How long a refusal spares other groups the same imports.
const REFUSAL_HOLDS: Duration = Duration::from_secs(600);
const MAX_OUTPUT: u64 = 16 << 10;

/// A reason that another try would only find again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

/// Why a template's sandboxes each start their own Python.
pub struct Obstacle {
    /// This obstacle was found in the template's settings.
    fixed: Option<&'static str>,
    has_python: bool,
    /// Why the last zygote did not start, and until when none will be tried.
    met: Mutex<Option<(String, Instant)>>,
}

impl Obstacle {
    pub fn of(image: &Image) -> Self {
        let fixed = if !image.is_admins {
            Some("only a template that an admin made has a zygote")
        } else if image.service.start_cmd.is_some() {
            Some("start_cmd may change the files that Python reads as it starts")
        } else {
            None
        };
        let has_python = image.prestart.languages.contains(&Language::Python);
        Self { fixed, has_python, met: Mutex::default() }
    }

    pub fn reason(&self) -> Option<String> {
        let met = || self.met.lock().as_ref().map(|(reason, _)| reason.clone());
        self.fixed.map(Into::into).or_else(met).filter(|_| self.has_python)
    }

    pub fn is_in_force(&self) -> bool {
        let holds = self.met.lock().as_ref().is_some_and(|(_, until)| Instant::now() < *until);
        holds || self.fixed.is_some() || !self.has_python
    }

    /// Records how a start went.
    pub fn note(&self, template: &str, failure: Option<&anyhow::Error>) {
        *self.met.lock() = failure.map(|error| {
            let reason = format!("{error:#}");
            tracing::warn!(template, reason, "each sandbox starts its own Python");
            let holds = if error.is::<Refusal>() { REFUSAL_HOLDS } else { Duration::ZERO };
            (reason, Instant::now() + holds)
        });
    }
}

/// Starts a zygote as `resident`'s process, and gives the socket on which it takes orders.
pub async fn launch(
    resident: &Resident,
    image: &Image,
    id_base: u32,
    users: OwnedFd,
) -> Result<OwnedFd> {
    let (host, id, limits) = (resident.host().clone(), resident.id.clone(), image.resources);
    let cgroup = blocking(move || host.create_cgroup(&id, &limits, false)).await?;
    let (host, id) = (resident.host(), &resident.id);
    let sandbox = describe(host, id, image, id_base, cgroup);
    let job = Job::Zygote(launch::Resident { sandbox, prestart: image.prestart.clone() });
    let ((orders, theirs), (output, printed)) = (passing::pair()?, std::io::pipe()?);
    let given = vec![users, theirs, printed.into()];
    let process = Process::launch(host, id, id_base, job, given).await?;
    let process = resident.process.get_or_init(|| process);

    let ready = tokio::time::timeout(PRESTART_PATIENCE, until_ready(orders, output.into()));
    let ready = match resident.residents.until_closing(ready).await {
        Some(Ok(ready)) => ready,
        Some(Err(_)) => Err(Refusal("the preload takes too long".into()).into()),
        None => Err(anyhow::anyhow!("the gateway is shutting down")),
    };
    if ready.is_err() {
        process.group.kill();
    }
    ready
}

async fn until_ready(orders: OwnedFd, output: OwnedFd) -> Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&orders, true)?;
    let orders = simmer_sys::watch(orders)?;
    let mut output = pipe::Receiver::from_owned_fd(output)?;
    let answer = async {
        let receive = |socket: &File| passing::receive(socket);
        orders.async_io(Interest::READABLE, receive).await.map(|message| message.bytes)
    };
    let mut printed = Vec::new();
    let floods = async {
        let _ = (&mut output).take(MAX_OUTPUT).read_to_end(&mut printed).await;
        if (printed.len() as u64) < MAX_OUTPUT {
            std::future::pending().await
        }
    };
    let answer = tokio::select! {
        answer = answer => answer?,
        () = floods => Vec::new(),
    };
    // What it printed before it answered may not have been read yet.
    let _ = File::from(output.into_nonblocking_fd()?).take(MAX_OUTPUT).read_to_end(&mut printed);
    let is_cut_off = printed.len() as u64 >= MAX_OUTPUT;
    let printed = String::from_utf8_lossy(&printed);
    let last_line = printed.lines().next_back();
    let reason = match (answer.split_first(), last_line) {
        (Some((b'R', _)), None) => return Ok(orders.into_inner().into()),
        (Some((b'E', reason)), _) => String::from_utf8_lossy(reason).into(),
        (None, Some(line)) if !is_cut_off => format!("it cannot start on a read-only root: {line}"),
        (_, Some(_)) => "a preloaded module prints as it is imported".into(),
        (_, None) => bail!("the zygote ended as it started"),
    };
    Err(Refusal(reason).into())
}
