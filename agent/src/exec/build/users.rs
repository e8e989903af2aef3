//! Adding a user, in the same way on every distribution.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use super::find_account;
use crate::small_files::{read_config, write_config};

fn append(path: &str, line: &str) -> io::Result<()> {
    let text = read_config(path);
    let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    write_config(path, &format!("{text}{gap}{line}\n"))
}

fn create(name: &str) -> io::Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if name.len() > 32 || name.starts_with(['.', '-']) || !name.chars().all(is_allowed) {
        return Err(io::Error::other(format!(
            "{name:?} is no user of the image, nor a name for one"
        )));
    }
    let (users, groups) = (read_config("/etc/passwd"), read_config("/etc/group"));
    let ids = |table: &str, name: Option<&str>| -> Vec<u32> {
        let rows =
            table.lines().filter(|row| name.is_none_or(|name| row.split(':').next() == Some(name)));
        rows.filter_map(|row| row.split(':').nth(2)?.parse().ok()).collect()
    };
    let taken = [ids(&users, None), ids(&groups, None)].concat();
    let uid = (1000..60_000).find(|id| !taken.contains(id)).ok_or(io::ErrorKind::QuotaExceeded)?;
    let gid = ids(&groups, Some(name)).first().copied().unwrap_or(uid);
    let (home, shell) =
        (format!("/home/{name}"), if Path::new("/bin/bash").exists() { "bash" } else { "sh" });
    append("/etc/passwd", &format!("{name}:x:{uid}:{gid}::{home}:/bin/{shell}"))?;
    if gid == uid {
        append("/etc/group", &format!("{name}:x:{gid}:"))?;
    }
    if Path::new("/etc/shadow").exists() {
        append("/etc/shadow", &format!("{name}:*::0:99999:7:::"))?;
    }
    fs::create_dir_all(&home)?;
    if fs::metadata(&home)?.uid() == 0 {
        chown(&home, Some(uid), Some(gid))?;
        fs::set_permissions(&home, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

pub fn add(name: &str, sudo: bool) -> io::Result<()> {
    if find_account(name).is_err() {
        create(name.split(':').next().unwrap_or(name))?;
    }
    let uid = find_account(name)?.uid;
    if sudo {
        let rule = format!("/etc/sudoers.d/simmer-{uid}");
        fs::create_dir_all("/etc/sudoers.d")?;
        fs::write(&rule, format!("#{uid} ALL=(ALL:ALL) NOPASSWD: ALL\n"))?;
        fs::set_permissions(rule, Permissions::from_mode(0o440))?;
    }
    Ok(())
}
