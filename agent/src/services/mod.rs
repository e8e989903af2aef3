//! Answering [`Service`] requests.

mod matches;
mod measure;

use std::rc::Rc;

use simmer_protocol::services::{FileCall, Service};

use crate::account::Account;
use crate::connection::{Reader, Writer, give};
use crate::exec::Processes;
use crate::failure::{Explain, Result};
use crate::guest::Kernel;
use crate::{drives, entries, watch};

pub async fn answer(
    service: Service,
    processes: &Rc<Processes>,
    kernel: Kernel,
    reader: &mut Reader,
    writer: &mut Writer,
) -> Result<()> {
    let (owner, path, call) = match service {
        Service::Job(call) => return processes.job(call, reader, writer).await,
        Service::Kernel(call) => return processes.kernel(call, reader, writer).await,
        Service::Supervise(call) => return processes.supervise(call, reader, writer).await,
        Service::ReviewFiles(dropped) => {
            return give(writer, &drives::review(&dropped).or_cannot("review the disk")?).await;
        }
        Service::PollWatch(id) => return give(writer, &processes.watches.poll(id)?).await,
        Service::EndWatch(id) => return processes.watches.end(id),
        Service::Measure => return give(writer, &measure::take(processes, kernel)?).await,
        Service::Glob { folder, patterns } => {
            return give(writer, &matches::find(&folder, &patterns)?).await;
        }
        Service::Files { user, path, call } => {
            let owner = Account::find(&user)?;
            let path = owner.resolve(&path);
            (owner, path, call)
        }
    };
    match call {
        FileCall::Resolve => give(writer, &path).await,
        FileCall::Stat => give(writer, &entries::stat(&path)?).await,
        FileCall::List(depth) => give(writer, &entries::list(&path, depth).await?).await,
        FileCall::MakeDir => give(writer, &entries::make_dir(&path, &owner)?).await,
        FileCall::Move(to) => {
            let to = owner.resolve(&to);
            [&path, &to].into_iter().for_each(|path| processes.file_changed(path));
            give(writer, &entries::rename(&path, &to, &owner)?).await
        }
        FileCall::Remove => {
            processes.file_changed(&path);
            entries::remove(&path).await
        }
        FileCall::Annotate(notes) => give(writer, &entries::annotate(&path, &notes)?).await,
        FileCall::Follow(options) => watch::follow(&path, options, reader, writer).await,
        FileCall::Watch(options) => give(writer, &processes.watches.start(&path, options)?).await,
    }
}
