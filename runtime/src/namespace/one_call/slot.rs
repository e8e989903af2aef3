//! One slot, and the gateway's side of the talk with its launcher.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use simmer_protocol::launch::{self, Job, Order, Report};
use simmer_sys::passing::{self, Message};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::group::{Group, Seat};
use super::resident::Resident;
use crate::agent::{Agent, Endpoint, REPLY_TIMEOUT, renewal};
use crate::mounted::describe;
use crate::saved::DISK;
use crate::{Control, Process, Resources, Sandboxes, blocking, disk};

/// What has once reached a disk's image keeps its room there, so one that has grown is replaced.
/// The journal alone comes to half of this.
const MAX_IMAGE_BYTES: u64 = 64 << 20;

pub struct Slot {
    seat: Arc<Seat>,
    launcher: Resident,
    orders: AsyncFd<File>,
    /// Whether the gateway has been in its last sandbox's network namespace.
    pub was_wired: bool,
    may_be_background: bool,
}

/// A pair of sockets, of which ours is watched.
fn channel() -> Result<(AsyncFd<File>, OwnedFd)> {
    let (ours, theirs) = passing::pair()?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok((simmer_sys::watch(ours)?, theirs))
}

async fn receive(socket: &AsyncFd<File>) -> Result<Message> {
    let message = socket.async_io(Interest::READABLE, |socket| passing::receive(socket));
    Ok(tokio::time::timeout(REPLY_TIMEOUT, message)
        .await
        .context("the launcher does not answer")??)
}

impl Slot {
    pub async fn create(seat: Seat, background: bool) -> Result<Self> {
        let (users, id_base) = seat.create_users().await?;
        let seat = Arc::new(seat);
        let image = &seat.group.image;
        let launcher = Resident::new(&seat.group.resident.residents, Some(seat.clone()));
        // The launcher and the view's server are not the sandbox's to pay for.
        let limits = Resources { pids: image.resources.pids + 2, ..image.resources };
        let (host, id) = (launcher.host().clone(), launcher.id.clone());
        let cgroup = blocking(move || {
            host.create(&id, limits.disk_mib)?;
            let placement = host.create_cgroup(&id, &limits, background)?;
            host.group(&id).cgroup().context("no cgroup")?.admit_zygotes()?;
            Ok(placement)
        })
        .await?;
        let (host, id) = (launcher.host(), &launcher.id);
        let sandbox = describe(host, id, image, id_base, cgroup);
        let job = Job::Launcher(launch::Resident { sandbox, prestart: image.prestart.clone() });
        let (orders, theirs) = channel()?;
        let process = Process::launch(host, id, id_base, job, vec![users, theirs]).await?;
        launcher.process.get_or_init(|| process).limit_loop_disks();
        Ok(Self { seat, launcher, orders, was_wired: false, may_be_background: background })
    }

    pub fn group(&self) -> &Arc<Group> {
        &self.seat.group
    }

    pub fn is_usable(&self) -> bool {
        !self.launcher.has_died() && !self.group().has_expired()
    }

    /// Starts the sandbox `id`. After a failure the slot must be dropped.
    pub async fn start(
        &mut self,
        id: &str,
        background: bool,
        node_snapshot: Option<&File>,
    ) -> Result<(Process, Arc<Agent>)> {
        let launcher = self.launcher.process.get().context("the slot has no launcher")?;
        if std::mem::replace(&mut self.may_be_background, background) || background {
            launcher.set_background(background)?;
        }
        let ((socket, theirs), zygote) = (channel()?, self.group().zygote());
        let given = [&theirs].into_iter().chain(zygote).map(AsFd::as_fd);
        let given: Vec<_> = given.chain(node_snapshot.map(AsFd::as_fd)).collect();
        let order = Order {
            renewal: renewal(id, false),
            was_wired: self.was_wired,
            has_zygote: zygote.is_some(),
            has_node_snapshot: node_snapshot.is_some(),
        };
        passing::send(&self.orders, &serde_json::to_vec(&order)?, &given)?;
        drop(theirs);
        let Message { bytes, mut descriptors } = receive(&socket).await?;
        match (serde_json::from_slice(&bytes), descriptors.pop()) {
            (Ok(Report::Ready), Some(pidfd)) => {
                Ok((launcher.child(id, pidfd)?, Agent::new(Endpoint::Passing(socket))))
            }
            (Ok(Report::Failed { message, errno }), _) => {
                Err(crate::helper::failure(message, errno))
            }
            _ => bail!("the sandbox ended as it started"),
        }
    }

    /// Waits until the slot's sandbox has ended. Returns whether nothing is left of it.
    pub async fn is_emptied(&self) -> bool {
        let image = self.launcher.host().dir(&self.launcher.id).join(DISK);
        receive(&self.orders).await.is_ok_and(|answer| !answer.bytes.is_empty())
            && disk::allocated_bytes(&image) <= MAX_IMAGE_BYTES
    }
}
