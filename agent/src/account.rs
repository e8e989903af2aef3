//! Users and groups, read from the sandbox's own files, since a static binary has no NSS.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};
use simmer_protocol::{Context, Env, Failure};

use crate::failure::Result;
use crate::small_files::read_config;

static ONLY_ROOT: AtomicBool = AtomicBool::new(false);

/// Call this for a user namespace that maps no other user or group.
pub fn allow_only_root() {
    ONLY_ROOT.store(true, Relaxed);
}

pub fn has_only_root() -> bool {
    ONLY_ROOT.load(Relaxed)
}

/// Runs `work` with these ids. The agent has no capability to look into, or limit, another user's process.
pub fn as_user<T>(uid: u32, gid: u32, work: impl FnOnce() -> T) -> T {
    if (uid, gid) == (0, 0) {
        return work();
    }
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    // If either fails, so does the work. The saved ids are the way back.
    let _ = set_thread_res_gid(gid, gid, Gid::ROOT).and(set_thread_res_uid(uid, uid, Uid::ROOT));
    let done = work();
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)
        .and(set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT))
        .and(set_dumpable_behavior(DumpableBehavior::NotDumpable))
        .expect("a process may always return to its saved ids");
    done
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl Account {
    pub fn find(user: &str) -> Result<Self> {
        let account = Self::parse(user, &read_config("/etc/passwd"), &read_config("/etc/group"))?;
        if has_only_root() && (account.uid, account.gid) != (0, 0) {
            return Err(Failure::invalid(format!(
                "the user {user:?} needs a gateway that runs as root: here the only user is \"root\""
            )));
        }
        Ok(account)
    }

    fn parse(spec: &str, passwd: &str, group: &str) -> Result<Self> {
        let (user, wanted_group) = match spec.split_once(':') {
            Some((user, group)) => (user, Some(group)),
            None => (spec, None),
        };
        let listed = entry(passwd, user).and_then(|fields| {
            let (uid, gid) = (id(fields[2])?, id(fields[3])?);
            Some((fields[0], uid, gid, *fields.get(5)?))
        });
        let (name, uid, mut gid, home) = match (listed, id(user)) {
            (Some(listed), _) => listed,
            _ if user == "root" => (user, 0, 0, "/root"),
            (None, Some(uid)) => (user, uid, uid, "/"),
            _ => return Err(Failure::invalid(format!("no user {user:?} in /etc/passwd"))),
        };
        if let Some(wanted) = wanted_group {
            gid = id(entry(group, wanted).map_or(wanted, |fields| fields[2]))
                .ok_or_else(|| Failure::invalid(format!("no group {wanted:?} in /etc/group")))?;
        }
        let memberships = rows(group)
            .filter(|_| wanted_group.is_none())
            .filter(|fields| fields[3].split(',').any(|member| member == name))
            .filter_map(|fields| id(fields[2]));
        let groups = [gid].into_iter().chain(memberships).collect();
        Ok(Self { name: name.into(), uid, gid, groups, home: home.into() })
    }

    /// Makes a path absolute, from this account's home, and takes out `.` and `..`.
    pub fn resolve(&self, path: &str) -> String {
        let path = if path == "~" { "" } else { path };
        let path = path.strip_prefix("~/").map_or(path, |rest| rest.trim_start_matches('/'));
        simmer_protocol::absolute(&self.home, path)
    }

    /// The whole environment of a program that this account runs.
    pub fn environment(&self, context: &Context) -> Env {
        let defaults = [
            ("PATH", simmer_protocol::DEFAULT_PATH),
            ("HOME", &self.home),
            ("USER", &self.name),
            ("LOGNAME", &self.name),
            ("LANG", "C.UTF-8"),
        ];
        let for_trust = context.trust.iter().flat_map(|_| crate::trust::VARIABLES);
        let defaults = defaults.into_iter().chain(for_trust);
        let mut env: Env = defaults.map(|(name, value)| (name.into(), value.into())).collect();
        env.extend(context.env.clone());
        env
    }
}

/// Turns ids into names, or else into digits.
pub struct Names([String; 2]);

impl Names {
    pub fn read() -> Self {
        Self(["/etc/passwd", "/etc/group"].map(read_config))
    }

    pub fn user(&self, uid: u32) -> String {
        name_of(&self.0[0], uid)
    }

    pub fn group(&self, gid: u32) -> String {
        name_of(&self.0[1], gid)
    }
}

fn name_of(table: &str, id: u32) -> String {
    let id = id.to_string();
    rows(table).find(|fields| fields[2] == id).map_or(id, |fields| fields[0].into())
}

/// The kernel reads an id of -1 as "leave unchanged", which would mean root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|row| row.len() >= 4)
}

fn entry<'a>(table: &'a str, name_or_id: &str) -> Option<Vec<&'a str>> {
    rows(table).find(|fields| fields[0] == name_or_id || fields[2] == name_or_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "broken\r\nann:x:1000:100::/home/ann:/bin/sh\r\n";
    const GROUP: &str = "sudo:x:27:bob,ann\r\nstaff:x:50:\n";

    fn ids(spec: &str) -> Result<(u32, Vec<u32>)> {
        Account::parse(spec, PASSWD, GROUP).map(|account| (account.uid, account.groups))
    }

    #[test]
    fn names_numbers_and_groups_resolve() {
        assert_eq!(ids("ann"), Ok((1000, vec![100, 27])));
        assert_eq!(ids("1000:staff"), Ok((1000, vec![50])));
        assert_eq!(ids("4321"), Ok((4321, vec![4321])));
        assert_eq!(ids("root"), Ok((0, vec![0])));
    }

    #[test]
    fn paths_start_at_home() {
        let ann = Account::parse("ann", PASSWD, GROUP).unwrap();
        let resolved = ["", "~", "~/a/", "./a/../~b", "/../a//b"].map(|path| ann.resolve(path));
        assert_eq!(resolved, ["/home/ann", "/home/ann", "/home/ann/a", "/home/ann/~b", "/a/b"]);
    }

    #[test]
    fn unknown_names_are_named() {
        assert!(ids("bob").unwrap_err().message.contains("\"bob\""));
        assert!(ids("ann:wheel").unwrap_err().message.contains("\"wheel\""));
        assert!(ids("4294967295").is_err());
    }
}
