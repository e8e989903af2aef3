//! A build's own work, done in a child of the agent so that an image needs no tools for it.

mod changes;
mod files;
mod users;

use std::io;

use simmer_protocol::BuildTask;

pub fn run(task: &BuildTask) -> io::Result<()> {
    match task {
        BuildTask::Changes { except } => changes::report(except),
        BuildTask::Clear { path, folder } => files::clear(path, folder.as_ref()),
        BuildTask::Copy(copy) => files::copy(copy),
        BuildTask::AddUser { name, sudo } => users::add(name, *sudo),
    }
}

fn find_account(name: &str) -> io::Result<crate::account::Account> {
    crate::account::Account::find(name).map_err(|failure| io::Error::other(failure.message))
}
