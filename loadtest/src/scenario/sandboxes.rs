//! The scenarios that take sandboxes through their lifecycle.

use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::{Mutex, MutexGuard};

use super::target::{Sandbox, Target};
use crate::client;
use crate::driver::Control;
use crate::outcome::{Answer, Failure, Outcome};
use crate::program::Program;

/// The ids of sandboxes that last for the whole test, each serving one request at a time.
pub struct Standing(Vec<Mutex<String>>);

impl Standing {
    pub async fn create(target: &Target, control: &Control) -> anyhow::Result<Self> {
        let create = |_| async { Ok(Mutex::new(target.create_sandbox().await?.id)) };
        super::make_many(target.options.sandboxes, control, create).await.map(Self)
    }

    /// Takes a free sandbox, or queues for the one whose turn it is.
    pub async fn take(&self, serial: u64) -> MutexGuard<'_, String> {
        let (before, from) = self.0.split_at((serial % self.0.len() as u64) as usize);
        match from.iter().chain(before).find_map(|sandbox| sandbox.try_lock().ok()) {
            Some(free) => free,
            None => from[0].lock().await,
        }
    }
}

pub async fn lifecycle(target: &Target, serial: u64) -> Outcome {
    let mut answer = Answer::default();
    let Sandbox { id, activation } = answer.step("create", target.create_sandbox()).await?;
    answer.activations.push(activation);
    let ran = answer.step("exec", target.exec(&id, &target.program(serial))).await;
    let deleted = answer.step("delete", target.delete("sandboxes", &id)).await;
    ran.and(deleted).map(|()| answer)
}

pub async fn pause(target: &Target, id: &str, serial: u64) -> Outcome {
    let mut answer = Answer::default();
    // This also wakes a sandbox that an earlier, failed request left paused.
    let check = answer.step("mark", mark(target, id, serial)).await?;
    answer.step("pause", client::call(target.client.post(&["sandboxes", id, "pause"]))).await?;
    let resume = client::json(target.client.post(&["sandboxes", id, "resume"]));
    let resumed: Sandbox = answer.step("resume", resume).await?;
    answer.activations.push(resumed.activation);
    answer.step("exec", target.exec(id, &check)).await?;
    Ok(answer)
}

pub async fn fork(target: &Target, parent: &str, serial: u64) -> Outcome {
    let mut answer = Answer::default();
    let check = answer.step("mark", mark(target, parent, serial)).await?;
    let count = target.options.fork_count as usize;
    let fork = target.client.post(&["sandboxes", parent, "fork"]).json(&json!({ "count": count }));
    let children: Vec<Sandbox> = answer.step("fork", client::json(fork)).await?;
    children.iter().for_each(|child| target.own("sandboxes", &child.id));

    let execs = children.iter().map(|child| target.exec(&child.id, &check));
    let ran = answer.step("exec", all(execs)).await;
    let deletes = children.iter().map(|child| target.delete("sandboxes", &child.id));
    let deleted = answer.step("delete", all(deletes)).await;
    if children.len() != count {
        return Err(Failure::wrong_answer(format!("{} children, not {count}", children.len())));
    }
    answer.activations.extend(children.into_iter().map(|child| child.activation));
    ran.and(deleted).map(|()| answer)
}

/// Leaves a new marker in the sandbox, and returns a program that needs it to be there.
async fn mark(target: &Target, id: &str, serial: u64) -> Result<Program, Failure> {
    let marker = format!("{}-{serial}", target.run_id());
    target.exec(id, &Program::write_marker(&marker)).await?;
    Ok(target.program(serial).expecting_marker(&marker))
}

/// Unlike `try_join_all`, lets every call finish, so that one failure strands no other child.
fn all<T>(
    calls: impl Iterator<Item = impl Future<Output = Result<T, Failure>>>,
) -> impl Future<Output = Result<(), Failure>> {
    let calls = join_all(calls);
    async { calls.await.into_iter().try_for_each(|result| result.map(drop)) }
}
