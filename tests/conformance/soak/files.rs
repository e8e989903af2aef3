//! The model of a folder. Each file is written once, and holds its own name.

use std::collections::BTreeSet;

use reqwest::Method;
use serde_json::{Value, json};

use super::world::World;
use crate::harness::{Exec, patience};

#[derive(Clone)]
pub struct Files {
    pub folder: &'static str,
    /// Acknowledged, so they must be there.
    pub sure: BTreeSet<String>,
    /// Asked for with no answer. They may come, whole or not, at any time.
    unsure: BTreeSet<String>,
}

pub fn exec(command: &str) -> Value {
    json!({"command": command, "timeout_s": patience().as_secs()})
}

impl Files {
    pub fn new(folder: &'static str) -> Self {
        Self { folder, sure: BTreeSet::new(), unsure: BTreeSet::new() }
    }

    /// The name of a file that is about to be asked for.
    pub fn intend(&mut self, world: &World) -> String {
        let name = world.name();
        self.unsure.insert(name.clone());
        name
    }

    pub fn acknowledge(&mut self, world: &World, name: String) {
        world.count("acknowledged writes");
        self.unsure.remove(&name);
        self.sure.insert(name);
    }

    pub fn writing(&self, name: &str) -> Value {
        let folder = self.folder;
        exec(&format!(
            "mkdir -p {folder} && cd {folder} && echo {name} >{name} && sync {name} . .."
        ))
    }

    /// `owner` is the path of a sandbox or a tenant.
    pub async fn write(&mut self, world: &World, owner: &str) {
        let name = self.intend(world);
        let (route, body) = (format!("{owner}/exec"), self.writing(&name));
        if let Some(reply) = world.ask(Method::POST, &route, &body).await {
            Exec(reply.expect(200)).success();
            self.acknowledge(world, name);
        }
    }

    /// Returns the sandbox's machine id.
    pub async fn check(&self, world: &World, owner: &str) -> String {
        let list = format!(
            "cat /etc/machine-id; ! cd {} || ! ls n* >&2 || grep -H . n* || [ $? = 1 ]",
            self.folder
        );
        let reply = world.insist(Method::POST, &format!("{owner}/exec"), &exec(&list)).await;
        let result = Exec(reply.expect(200));
        let mut lines = result.success().lines();
        let (machine_id, mut missing) = (lines.next().unwrap_or_default(), self.sure.clone());
        for line in lines {
            let (name, content) = line.split_once(':').unwrap_or((line, ""));
            let is_right = self.unsure.contains(name) || (missing.remove(name) && name == content);
            assert!(is_right, "{owner} has a file that it should not: {line:?}");
        }
        assert!(missing.is_empty(), "{owner} has lost {missing:?}: {reply}");
        machine_id.into()
    }
}
