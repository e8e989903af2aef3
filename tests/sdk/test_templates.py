"""Template builds, through each SDK. They start from the imported test root."""

import e2b
import pytest
import superserve
from superserve import EnvStep, RunStep, UserStep, WorkdirStep

from gateway import BACKEND, until

SMALL = {"cpu_count": 1, "memory_mb": 256}


def test_an_e2b_template_is_built_used_listed_and_deleted(gateway, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/it's.txt").write_text("copied")
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool")
    recipe = (
        e2b.Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"A": "a 'b'", "PATH": "/opt/bin:$PATH"})
        .set_workdir("/app")
        .copy("src", "src")
        .copy("tool", "/opt/bin/", user="root", mode=0o755)
        .run_cmd("id -un >/who", user="root")
        .run_cmd("[[ $A == *'b'* ]] && tool && id -un >who")
        .set_start_cmd("touch /tmp/up; exec sleep 9999", e2b.wait_for_file("/tmp/up"))
    )
    assert not e2b.Template.exists("app")
    logs = []
    built = e2b.Template.build(recipe, "app", on_build_logs=logs.append, **SMALL)
    assert "tool" in [entry.message for entry in logs] and e2b.Template.alias_exists("app")

    box = e2b.Sandbox.create("app")
    shown = box.commands.run(
        'echo "$A"; cat /who who src/*; stat -c %U src/*; pgrep -c sleep'
    ).stdout
    assert shown == "a 'b'\nroot\nuser\ncopieduser\n1\n"
    assert (box.get_info().template_id, box.get_info().memory_mb) == (built.template_id, 256)

    info = e2b.Template.get_info("app")
    assert (info.default_build.build_id, info.spawn_count, info.public) == (
        built.build_id,
        1,
        False,
    )
    paginator, names = e2b.Template.list(limit=2), []
    while paginator.has_next:
        names += [template.template_id for template in paginator.next_items()]
    assert {"app", "base"} < set(names) and len(set(names)) == len(names)
    with pytest.raises(e2b.TemplateException, match="409"):
        e2b.Template.delete("app")
    twin = gateway.call("POST", f"/sandboxes/{box.sandbox_id}/snapshot", {"name": "app"}, 201)
    with pytest.raises(e2b.TemplateException, match="409.*both"):
        e2b.Template.delete("app")
    assert e2b.Sandbox.delete_snapshot(twin["id"])
    box.kill()
    assert e2b.Template.delete("app") and not e2b.Template.delete("app")


def test_an_e2b_rebuild_that_fails_leaves_the_last_one_serving():
    def recipe(command):
        return e2b.Template().from_template("base").set_user("root").run_cmd(command)

    first = e2b.Template.build_in_background(recipe("echo first >/note"), "again", **SMALL)
    until(lambda: e2b.Template.get_build_status(first).status in ("ready", "error"))
    with pytest.raises(e2b.BuildException, match="(?s)step_failed.*the cause"):
        e2b.Template.build(recipe("printf 'the %s' cause; false"), "again", **SMALL)
    assert e2b.Sandbox.create("again").commands.run("id -un; cat /note").stdout == "root\nfirst\n"
    assert [it.status for it in e2b.Template.list_builds("again").next_items()] == [
        "error",
        "ready",
    ]
    [ready] = e2b.Template.list_builds("again", statuses=["ready"]).next_items()
    assert ready.build_id == first.build_id
    for call in (
        lambda: e2b.Template.build(recipe("true"), "again", max_cpu_count=4),
        lambda: e2b.Template.build(e2b.Template().from_gcp_registry("a/b", {"key": "c"}), "again"),
    ):
        with pytest.raises(Exception, match="501"):
            call()


def test_e2bs_tags_pin_and_roll_back():
    def build(word, name, **more):
        recipe = e2b.Template().from_template("base").run_cmd(f"echo -n {word} >/tmp/note")
        return e2b.Template.build(recipe, name, **SMALL, **more)

    def note(name):
        return e2b.Sandbox.create(name).files.read("/tmp/note")

    first = build("one", "tagged:v1", tags=["prod"])
    with pytest.raises(e2b.SandboxException, match="no tag default"):
        note("tagged")
    build("two", "tagged")
    assert (first.tags, note("tagged:prod"), note("tagged")) == (["v1", "prod"], "one", "two")
    assert e2b.Template.assign_tags("tagged:v1", "default").build_id == first.build_id
    assert note("tagged") == "one"
    e2b.Template.remove_tags("tagged", ["v1"])
    tags = [(it.tag, it.build_id) for it in e2b.Template.get_tags("tagged")]
    assert tags == [("default", first.build_id), ("prod", first.build_id)]
    with pytest.raises(e2b.TemplateException, match="400"):
        e2b.Template.remove_tags("tagged", "default")


def test_a_superserve_template_is_built_rebuilt_and_deleted():
    steps = [
        UserStep(user={"name": "app", "sudo": True}),
        EnvStep(env={"key": "A", "value": "a"}),
        WorkdirStep(workdir="/app"),
        RunStep(run="echo built | tee note"),
    ]
    template = superserve.Template.create(
        name="mine", from_="template:base", steps=steps, memory_mib=256
    )
    logs = []
    assert template.wait_until_ready(on_log=logs.append, poll_interval_s=0.05).status == "ready"
    assert "built\n" in [event.text for event in logs]
    box = superserve.Sandbox.create(name="x", from_template=template)
    assert box.commands.run("echo $A; cat note; id -un").stdout == "a\nbuilt\napp\n"
    assert BACKEND == "gvisor" or box.commands.run("sudo -n id -u").stdout == "0\n"

    second, replayed = superserve.Template.connect("mine").rebuild(), []
    template.stream_build_logs(on_event=replayed.append, build_id=second.id)
    assert replayed[-1].finished and template.get_build(second.id).status == "ready"
    assert template.list_builds()[0].id == template.get_info().latest_build_id == second.id
    assert [found.name for found in superserve.Template.list(name_prefix="mi")] == ["mine"]
    with pytest.raises(superserve.ConflictError):
        template.delete()
    box.kill()
    superserve.Template.delete_by_id("mine")
    with pytest.raises(superserve.NotFoundError):
        superserve.Template.connect("mine")


def test_a_superserve_build_fails_or_is_cancelled():
    def start(name, command):
        steps = [RunStep(run=command)]
        return superserve.Template.create(
            name=name, from_="template:base", steps=steps, memory_mib=256
        )

    with pytest.raises(superserve.BuildError) as failure:
        start("broken", "false").wait_until_ready(poll_interval_s=0.05)
    assert failure.value.code == "step_failed"
    endless = start("endless", "sleep 9999")
    [build] = endless.list_builds()
    endless.cancel_build(build.id)
    assert endless.get_build(build.id).status == "cancelled"
