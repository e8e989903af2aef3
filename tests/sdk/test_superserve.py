import asyncio
import io
import os
import zipfile

import pytest
from superserve import (
    AsyncSandbox,
    AuthenticationError,
    ConflictError,
    NotFoundError,
    Sandbox,
    SandboxError,
    Snapshot,
    ValidationError,
)

from gateway import until


def test_a_sandbox_is_listed_changed_and_killed():
    box = Sandbox.create(
        name="one", metadata={"a": "b c"}, env_vars={"A": "1"}, timeout_seconds=600
    )
    other = Sandbox.create(name="two")
    assert [found.id for found in Sandbox.list(metadata={"a": "b c"})] == [box.id]
    assert [found.id for found in Sandbox.list(limit=1, offset=1)] == [box.id]
    box.update(metadata={"d": "e"}, timeout_seconds=None)
    Sandbox.update_by_id(box.id, auto_delete_seconds=60)
    info = box.get_info()
    assert (info.name, info.status, info.metadata) == ("one", "active", {"d": "e"})
    assert (info.timeout_seconds, info.auto_delete_seconds) == (None, 60)
    assert Sandbox.connect(box.id).commands.run("echo $A").stdout == "1\n"
    box.kill()
    Sandbox.kill_by_id(other.id)
    assert Sandbox.list() == []
    with pytest.raises(NotFoundError):
        Sandbox.connect(box.id)
    with pytest.raises(AuthenticationError):
        Sandbox.list(api_key="wrong")


@pytest.mark.smoke
def test_commands_run_and_outlast_a_pause(served):
    done = served.commands.run(
        "echo $A $PWD; id -un >&2; exit 3", env={"A": "a"}, cwd="/tmp", user="user"
    )
    assert (done.stdout, done.stderr, done.exit_code) == ("a /tmp\n", "user\n", 3)
    pieces = []
    child = served.commands.run("sleep 999 & echo $!", on_stdout=pieces.append).stdout
    assert pieces == [child]
    served.pause()
    assert [found.id for found in Sandbox.list(status="paused")] == [served.id]
    with pytest.raises(ConflictError):
        served.pause()
    served.resume()
    assert served.commands.run(f"kill -0 {child}").exit_code == 0


def test_timers_and_bad_input(served):
    assert served.commands.run("sleep 999", timeout_seconds=1).exit_code == 124
    with pytest.raises(ValidationError, match="nowhere"):
        served.commands.run("true", cwd="/nowhere")
    until(lambda: served.update(timeout_seconds=1) or served.get_info().status == "paused")
    served.update(timeout_seconds=None)
    assert served.commands.run("echo woken").stdout == "woken\n"


@pytest.mark.smoke
def test_files_and_folders_are_transferred(served):
    data = os.urandom(400_000)
    served.files.write("/srv/out/é b", data)
    served.files.write("/srv/out/deep/text", "text")
    served.commands.run(
        "cd /srv/out; mkdir empty; ln -s /etc/passwd link; mkfifo pipe; chmod 750 deep/text"
    )
    assert served.files.read("/srv/out/é b") == data
    assert served.files.read_text("/srv/out/deep/text") == "text"
    archive = zipfile.ZipFile(io.BytesIO(served.files.download_dir("/srv/out/")))
    assert {name: archive.read(name) for name in archive.namelist()} == {
        "out/deep/": b"",
        "out/deep/text": b"text",
        "out/empty/": b"",
        "out/é b": data,
    }
    assert archive.getinfo("out/deep/text").external_attr >> 16 & 0o777 == 0o750
    assert served.files.download_dir("/srv/out/deep/text") == b"text"
    for call in (served.files.read, served.files.download_dir):
        with pytest.raises(NotFoundError):
            call("/nowhere")


def test_snapshots_make_new_sandboxes(served):
    served.files.write("/note", "before")
    snapshot = served.snapshot(name="first").wait_until_ready()
    served.files.write("/note", "after")
    assert Sandbox.create(name="copy", from_snapshot=snapshot).files.read_text("/note") == "before"
    assert Snapshot.get(snapshot.id).rename("golden").get_info().name == "golden"
    second = served.snapshot()
    assert [found.id for found in served.snapshots()] == [second.id, snapshot.id]
    snapshot.delete()
    Snapshot.delete_by_id(second.id)
    assert Snapshot.list(served.id) == []


def test_a_sandbox_with_no_desktop_says_so(served):
    with pytest.raises(SandboxError, match="desktop") as refusal:
        served.desktop.screenshot()
    assert refusal.value.status_code == 409


@pytest.mark.smoke
def test_the_async_client_spawns_over_a_websocket():
    async def main():
        box = await AsyncSandbox.create(name="async")
        await box.files.write("/a", "file ")
        cat = await box.commands.spawn("cat /a -")
        await cat.stdin.write("x" * 100_000)
        await cat.stdin.close()
        assert (await cat.wait()).stdout == "file " + "x" * 100_000
        await box.pause()
        async with await box.commands.spawn("exec sleep 999") as sleeper:
            await sleeper.kill()
            assert (await sleeper.wait()).exit_code == 143
        assert (await box.commands.run("echo a", on_stdout=print)).stdout == "a\n"
        await box.kill()

    asyncio.run(main())
