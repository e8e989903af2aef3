//! Dockerfiles, and `simmer template build`, `list` and `delete`.

use std::fs;

use serde_json::json;

use super::roots::Layout;
use super::support::{RANDOM, small, too_slow};
use crate::harness::{Scratch, run};
use crate::lifecycle::support::gateway;

#[apply(case)]
async fn untidy_dockerfiles_build_as_clean_ones_do() {
    if too_slow() {
        return;
    }
    let (gateway, image) = (gateway().await, Layout::edition("one"));
    let from = &image.name;
    let clean = format!(
        "FROM {from}\nARG WHO=world\nENV GREETING=\"hello $WHO\"\nRUN pwd >/mark && echo {RANDOM} \
         >>/mark\nWORKDIR /app\nUSER guest\nCMD echo started >/tmp/started && exec sleep 3000\n"
    );
    let look = "echo $GREETING ${WHO-unset} $PWD $(id -un) $(cat /tmp/started /mark)";
    gateway.build("clean", json!({"dockerfile": clean})).await.ready();
    let expected = gateway.sh_in("clean", look).await;
    assert!(expected.starts_with("hello world unset /app guest started / "), "{expected}");

    let lower = ["FROM ", "ARG ", "ENV ", "RUN ", "WORKDIR ", "USER ", "CMD "];
    let lower =
        lower.iter().fold(clean.clone(), |text, word| text.replace(word, &word.to_lowercase()));
    let continued = clean.replace("&& ", "&& \\\n# why\n");
    for (name, text) in [
        ("windows", format!("\u{feff}{}", continued.replace('\n', "\r\n"))),
        ("lower", lower),
        ("continued", continued),
    ] {
        gateway.build(name, json!({"dockerfile": text})).await.ready();
        // The same random mark: it was even the same step to the cache.
        assert_eq!(gateway.sh_in(name, look).await, expected, "{name}");
    }

    let unsupported = json!({"dockerfile": format!("FROM {from}\nRUN a \\\n b\nvolumes /data\n")});
    let reply = gateway.post("/templates", small("refused", unsupported)).await;
    assert!(reply.error(400, "bad_request").contains("line 4: VOLUMES"), "{reply}");
}

#[apply(case)]
async fn the_command_line_builds_lists_and_deletes() {
    if too_slow() {
        return;
    }
    let (gateway, image, folder) = (gateway().await, Layout::edition("one"), Scratch::new());
    let template = |words: &[&str]| run(gateway.cli().arg("template").args(words));
    let build = |step: &str| {
        let text = format!("\u{feff}FROM {}\r\nCOPY src /app\r\n{step}\r\n", image.name);
        fs::write(folder.join("Dockerfile"), text).unwrap();
        template(&["build", "app", folder.to_str().unwrap()])
    };
    fs::create_dir(folder.join("src")).unwrap();
    for edition in ["first", "second"] {
        fs::write(folder.join("src/note"), edition).unwrap();
        let ran = build("RUN echo step saw $(cat /app/note)");
        assert!(ran.to_string().contains(&format!("step saw {edition}")), "{ran}");
        ran.success();
        let ran = run(gateway.cli().args(["run", "--template", "app", "-c", "cat /app/note"]));
        assert_eq!(ran.success(), edition);
    }
    build("RUN exit 3").failure("step_failed");
    build("HEALTH NONE").failure("line 3: HEALTH");
    template(&["build", "app", "/absent/folder"]).failure("/absent/folder");

    let row = || {
        let list = template(&["list"]).success();
        list.lines().find(|line| line.starts_with("app ")).map(String::from)
    };
    assert!(row().is_some_and(|row| row.contains("ready")), "{:?}", row());
    template(&["delete", "app"]).success();
    assert_eq!(row(), None);
    template(&["delete", "app"]).failure("app");
}
