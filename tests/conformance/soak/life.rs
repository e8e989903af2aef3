//! One lasting sandbox, from its creation to its deletion.

use std::fs;
use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::errands::hang_up_on;
use super::files::{Files, exec};
use super::world::World;
use crate::harness::{Api, Exec, emulated, eventually, host};
use crate::lifecycle::support::{column, text};

pub struct Life {
    /// Its forks inherit this in their metadata, which finds those whose reply was lost.
    family: String,
    id: String,
    /// Of the sandbox, or of its tenant.
    path: String,
    files: Files,
    snapshot: Option<(String, Files)>,
}

async fn create(world: &World, settings: Value) -> String {
    let key = world.name();
    let request = |api: &Api| {
        api.with_body(Method::POST, "/sandboxes", &settings).header("Idempotency-Key", &key)
    };
    text(&world.insist_on(request).await.0.expect(201), "id")
}

impl Life {
    pub async fn begin(world: &World, random: &mut StdRng) -> Self {
        let family = world.name();
        let settings = json!({"metadata": {"family": family}});
        let (id, path) = if random.random() {
            let id = create(world, settings).await;
            (id.clone(), format!("/sandboxes/{id}"))
        } else {
            let path = format!("/tenants/{family}");
            let put = async || {
                text(&world.insist(Method::PUT, &path, &settings).await.expect(200), "sandbox_id")
            };
            let (one, other) = tokio::join!(put(), put());
            assert_eq!(one, other, "{path} got two sandboxes");
            (one, path)
        };
        let files = Files::new("/data");
        files.check(world, &path).await;
        world.hand_out(&id.replace('-', ""));
        Self { family, id, path, files, snapshot: None }
    }

    fn by_id(&self, verb: &str) -> String {
        format!("/sandboxes/{}/{verb}", self.id)
    }

    pub async fn step(&mut self, world: &World, random: &mut StdRng) {
        match random.random_range(0..35) {
            0..8 => self.files.write(world, &self.path).await,
            8..14 => drop(self.files.check(world, &self.path).await),
            14..17 => self.upload(world).await,
            17..19 => self.download(world, random).await,
            19..22 => self.pause(world, random.random()).await,
            22 => self.rename(world).await,
            23 => self.rotate_token(world).await,
            24..26 => self.kill_machine(world, random).await,
            26..28 => {
                let name = self.files.intend(world);
                let route = self.by_id("exec");
                hang_up_on(world, random, &route, &self.files.writing(&name)).await;
                // A write that is still on its way could land after a rollback.
                self.snapshot_goes(world).await;
            }
            28 => self.fork(world).await,
            29 => self.upgrade(world).await,
            30 => self.resize(world, random).await,
            31 => self.restart(world).await,
            _ => self.use_snapshot(world, random).await,
        }
    }

    async fn upload(&mut self, world: &World) {
        let name = self.files.intend(world);
        let route = format!("{}/files?path=/data/{name}", self.path);
        let request = |api: &Api| api.request(Method::POST, &route).body(format!("{name}\n"));
        if let Some(reply) = world.send(request).await {
            reply.expect(200);
            self.files.acknowledge(world, name);
        }
    }

    async fn download(&self, world: &World, random: &mut StdRng) {
        let Some(name) = self.files.sure.iter().choose(random) else { return };
        let reply = world.get(&format!("{}/files?path=/data/{name}", self.path)).await;
        assert_eq!(reply.text(), format!("{name}\n"), "{reply}");
    }

    async fn pause(&self, world: &World, stays_paused: bool) {
        world.count("pauses");
        world.insist(Method::POST, &self.by_id("activate"), &Value::Null).await.expect(200);
        world.change(Method::POST, &self.by_id("pause"), &Value::Null, [204, 409]).await;
        if !stays_paused {
            world.change(Method::POST, &self.by_id("resume"), &Value::Null, [200, 409]).await;
        }
    }

    async fn rename(&self, world: &World) {
        let (name, path) = (world.name(), format!("/sandboxes/{}", self.id));
        world.insist(Method::PATCH, &path, &json!({"name": name})).await.expect(204);
        assert_eq!(world.get(&self.path).await.expect(200)["name"], name);
    }

    async fn rotate_token(&self, world: &World) {
        let rotate = async || {
            let reply = world.insist(Method::POST, &self.by_id("token/rotate"), &Value::Null).await;
            text(&reply.expect(200), "access_token")
        };
        for (token, status) in [(rotate().await, 401), (rotate().await, 200)] {
            let request = |api: &Api| {
                api.anonymous(Method::GET, &self.by_id("folders?path=/"))
                    .header("X-Access-Token", &token)
            };
            world.insist_on(request).await.0.expect(status);
        }
    }

    /// Moves to the other template. Whatever cuts that short, its record and its files agree.
    async fn upgrade(&mut self, world: &World) {
        world.count("upgrades");
        let template = async || text(&world.get(&self.path).await.expect(200), "template");
        let other = if template().await == "test" { "next" } else { "test" };
        let reply =
            world.ask(Method::POST, &self.by_id("upgrade"), &json!({"template": other})).await;
        let look = exec("cat /edition || echo test");
        let seen = world.insist(Method::POST, &self.by_id("exec"), &look).await;
        assert_eq!(Exec(seen.expect(200)).success(), template().await, "{seen}");
        if let Some(reply) = reply {
            assert_eq!(reply.expect(200)["template"], other);
            assert_eq!(template().await, other);
            world.count("upgrades seen");
        }
        self.files.check(world, &self.path).await;
    }

    async fn resize(&self, world: &World, random: &mut StdRng) {
        world.count("resizes");
        let path = format!("/sandboxes/{}", self.id);
        let disk_mib = world.get(&path).await.expect(200)["disk_mib"].as_u64().unwrap() + 16;
        let size = json!({"memory_mib": random.random_range(128..160), "disk_mib": disk_mib});
        world.insist(Method::PATCH, &path, &size).await.expect(204);
        // On a full host it starts with the disk that it has, and grows at a later start.
        loop {
            let was_full = world.full_disk.watch();
            self.restart(world).await;
            if !was_full() {
                break;
            }
        }
        let now = world.get(&path).await.expect(200);
        assert_eq!(
            [&now["memory_mib"], &now["disk_mib"]],
            [&size["memory_mib"], &size["disk_mib"]]
        );
    }

    async fn restart(&self, world: &World) {
        world.insist(Method::POST, &self.by_id("restart"), &Value::Null).await.expect(200);
        self.files.check(world, &self.path).await;
    }

    /// Kills its agent or its VMM during a write.
    async fn kill_machine(&mut self, world: &World, random: &mut StdRng) {
        let (name, route) = (self.files.intend(world), self.by_id("exec"));
        let body = self.files.writing(&name);
        let delay =
            Duration::from_micros(random.random_range(0..if emulated() { 900_000 } else { 6000 }));
        let kill = async {
            sleep(delay).await;
            let note =
                fs::read(world.data.join("sandboxes").join(&self.id).join("machine.json")).ok()?;
            let pid = serde_json::from_slice::<Value>(&note).ok()?["pid"].as_u64()? as u32;
            // The number may have passed to another process.
            host::proc_file(pid, "cgroup").contains(&self.id).then_some(())?;
            kill_process(Pid::from_raw(pid as i32)?, Signal::KILL).ok()?;
            world.count("agents or VMMs killed");
            // Its first thread can end before the rest do.
            let is_gone = || {
                !host::is_alive(pid)
                    && host::status(pid, "Threads").is_none_or(|count| count == "1")
            };
            eventually("it to die", async || is_gone().then_some(()).ok_or("it runs".into())).await;
            Some(())
        };
        let (reply, killed) = tokio::join!(world.ask(Method::POST, &route, &body), kill);
        match reply {
            Some(reply) if reply.json()["exit_code"] == 0 => self.files.acknowledge(world, name),
            Some(reply) => {
                assert!(killed.is_some() && [200, 502].contains(&reply.status), "{reply}")
            }
            None => {}
        }
        self.files.check(world, &self.path).await;
    }

    /// Checks that a copy has `files`, and that what it writes stays its own.
    async fn try_copy(&self, world: &World, id: &str, mut files: Files) {
        let path = format!("/sandboxes/{id}");
        world.hand_out(&id.replace('-', ""));
        files.write(world, &path).await;
        files.check(world, &path).await;
        world.delete(&path).await;
        self.files.check(world, &self.path).await;
    }

    async fn fork(&self, world: &World) {
        world.count("forks");
        let Some(reply) = world.ask(Method::POST, &self.by_id("fork"), &json!({})).await else {
            return;
        };
        self.try_copy(world, &text(&reply.expect(201)[0], "id"), self.files.clone()).await;
    }

    async fn use_snapshot(&mut self, world: &World, random: &mut StdRng) {
        match &self.snapshot {
            None => {
                world.count("snapshots");
                let once = json!({"idempotency_key": world.name()});
                let reply = world.insist(Method::POST, &self.by_id("snapshot"), &once).await;
                self.snapshot = Some((text(&reply.expect(201), "id"), self.files.clone()));
            }
            Some((id, files)) if random.random() => {
                world.count("rollbacks");
                let to = json!({"snapshot_id": id});
                world.insist(Method::POST, &self.by_id("rollback"), &to).await.expect(200);
                self.files = files.clone();
                self.files.check(world, &self.path).await;
            }
            Some((id, files)) => {
                let copy = create(world, json!({"from_snapshot": id})).await;
                self.try_copy(world, &copy, files.clone()).await;
                self.snapshot_goes(world).await;
            }
        }
    }

    async fn snapshot_goes(&mut self, world: &World) {
        if let Some((id, _)) = self.snapshot.take() {
            world.delete(&format!("/snapshots/{id}")).await;
        }
    }

    pub async fn end(mut self, world: &World) {
        self.files.check(world, &self.path).await;
        let hello = world.insist(Method::POST, &self.by_id("exec"), &exec("hostname")).await;
        assert_eq!(Exec(hello.expect(200)).success(), format!("sandbox-{}", &self.id[..8]));
        self.snapshot_goes(world).await;
        world.delete(&self.path).await;
        let strays = world.get(&format!("/sandboxes?metadata.family={}", self.family)).await;
        for id in column(&strays.expect(200), "id") {
            world.delete(&format!("/sandboxes/{id}")).await;
        }
    }
}
