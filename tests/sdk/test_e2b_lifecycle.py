import signal
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from gateway import BACKEND, KEY, URL, until

HOUR = timedelta(hours=1)


def ids(paginator):
    found = []
    while paginator.has_next:
        found += [sandbox.sandbox_id for sandbox in paginator.next_items()]
    return found


def is_paused(box):
    return box.get_info().state == SandboxState.PAUSED


def test_a_sandbox_is_described_until_it_is_killed():
    box = Sandbox.create(timeout=3600, metadata={"job": "7"}, envs={"A": "it's"}, memory_mb=512)
    info = box.get_info()
    assert (info.template_id, info.metadata, info.state) == ("base", {"job": "7"}, "running")
    assert (info.cpu_count, info.memory_mb) == (1, 512)
    assert abs(info.end_at - info.started_at - HOUR) < timedelta(seconds=1)
    assert info.lifecycle == {"on_timeout": "kill", "auto_resume": False, "paused_retention": None}
    assert Sandbox.connect(box.sandbox_id).commands.run("echo $A").stdout == "it's\n"
    assert box.is_running()
    sleeper = box.commands.run("sleep 999", background=True)
    assert box.kill()
    with pytest.raises(TimeoutException, match=f"{box.sandbox_id} ended before the stream"):
        sleeper.wait()
    assert not box.is_running() and not box.kill()
    for call in (box.get_info, box.connect, box.pause, box.get_metrics):
        with pytest.raises(SandboxNotFoundException):
            call()
    for call in (box.commands.run, box.files.read, box.files.exists):
        with pytest.raises(TimeoutException, match="was not found"):
            call("x")


def test_keys_and_tokens_are_checked(gateway, box):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_00")
    assert Sandbox.get_info(box.sandbox_id, api_key=KEY).sandbox_id == box.sandbox_id
    team = gateway.call("POST", "/teams", {"name": "others"}, 201)
    theirs = gateway.call("POST", "/keys", {"name": "theirs", "team_id": team["id"]}, 201)["key"]
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(box.sandbox_id, api_key=theirs)

    def status(path, headers):
        return httpx.get(
            URL + path, headers={"E2b-Sandbox-Id": box.sandbox_id, **headers}
        ).status_code

    traffic = {"E2B-Traffic-Access-Token": box.traffic_access_token}
    other = Sandbox.create()
    assert status("/contexts", traffic) == 200
    assert status("/contexts", {"E2B-Traffic-Access-Token": other.traffic_access_token}) == 401
    for headers in ({}, traffic, {"X-Access-Token": other._envd_access_token}):
        assert status("/files?path=/etc/passwd", headers) == 401


def test_an_idempotency_key_gives_the_same_sandbox():
    first, second = (Sandbox.create(idempotency_key="once") for _ in range(2))
    assert first.sandbox_id == second.sandbox_id


def test_lists_filter_order_and_page():
    odd = {"a b&c": "100% é=+"}
    made = [Sandbox.create(metadata=odd if n else {}) for n in range(3)]
    first, second, third = (box.sandbox_id for box in made)
    made[1].pause()
    assert ids(Sandbox.list(limit=1)) == [third, second, first]
    assert ids(Sandbox.list(limit=2, order="asc")) == [first, second, third]
    assert ids(Sandbox.list(SandboxQuery(metadata=odd))) == [third, second]
    assert ids(Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED]))) == [second]
    assert ids(Sandbox.list(SandboxQuery(template="host"))) == []
    assert ids(Sandbox.list(SandboxQuery(started_after=made[2].get_info().started_at))) == [third]
    paginator = Sandbox.list(limit=1)
    while paginator.has_next:
        Sandbox.kill(paginator.next_items()[0].sandbox_id)
    assert ids(Sandbox.list()) == []


def test_a_timeout_kills_and_can_be_moved(box):
    before = box.get_info().end_at
    box.connect(timeout=10)
    assert box.get_info().end_at == before
    box.connect(timeout=9000)
    assert box.get_info().end_at > before + HOUR
    box.set_timeout(0)
    until(lambda: not box.is_running())
    assert ids(Sandbox.list()) == []


@pytest.mark.parametrize("auto_resume", [False, True])
def test_a_timeout_can_pause(auto_resume):
    box = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": auto_resume})
    box.files.write("kept", "yes")
    box.set_timeout(0)
    until(lambda: is_paused(box))
    if not auto_resume:
        assert not box.is_running()
        with pytest.raises(TimeoutException, match="paused"):
            box.files.read("kept")
        box.connect()
    assert box.files.read("kept") == "yes"
    assert box.get_info().end_at > datetime.now(UTC) + timedelta(seconds=60)


@pytest.mark.smoke
def test_a_pause_keeps_processes_that_can_be_joined_again(box):
    cat = box.commands.run("cat", background=True, stdin=True, timeout=0)
    assert box.pause() and not box.beta_pause()
    with pytest.raises(TimeoutException):
        cat.wait()
    assert is_paused(box)
    box = Sandbox.connect(box.sandbox_id)
    joined = box.commands.connect(cat.pid)
    joined.send_stdin("still here")
    joined.close_stdin()
    assert joined.wait().stdout == "still here"


def test_a_paused_sandbox_outlasts_its_timeout_but_not_its_retention():
    box, clock = Sandbox.create(lifecycle={"paused_retention": 3600}), Sandbox.create()
    box.pause()
    box.set_timeout(0)
    clock.set_timeout(1)
    until(lambda: not clock.is_running())
    assert box.get_info().paused_expires_at > datetime.now(UTC)
    box.set_paused_retention(1)
    until(lambda: not ids(Sandbox.list()))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_processes_and_timeouts_outlive_the_gateway(gateway, box, how):
    cat = box.commands.run("cat", background=True, stdin=True)
    cat.disconnect()
    end, brief = box.get_info().end_at, Sandbox.create()
    brief.set_timeout(1)
    gateway.stop(how)
    gateway.start()
    assert (box.get_info().state, box.get_info().end_at) == ("running", end)
    assert [process.pid for process in box.commands.list()] == [cat.pid]
    until(lambda: not brief.is_running())


def test_connecting_gives_a_tenant_no_timeout(gateway):
    tenant = gateway.call("PUT", "/tenants/lasting", {})
    assert Sandbox.connect(tenant["sandbox_id"], timeout=1).get_info().end_at.year == 9000


@pytest.mark.smoke
def test_metrics_show_what_is_used(box):
    before = box.get_metrics()[-1]
    box.commands.run("head -c 32M /dev/zero >big; head -c 32M /dev/zero >/dev/shm/big; sync")
    busy = box.commands.run("while :; do :; done", background=True, timeout=0)
    until(lambda: (now := box.get_metrics()[-1]).cpu_used_pct > 5 and now.disk_used > 32 << 20)
    after = box.get_metrics()[-1]
    busy.kill()
    assert before.mem_used + (16 << 20) < after.mem_used < after.mem_total == 512 << 20
    assert after.disk_used < after.disk_total and after.mem_cache > 0
    assert box.get_metrics(start=after.timestamp + HOUR) == []
    assert box.get_metrics(end=after.timestamp)[0].timestamp <= before.timestamp


@pytest.mark.smoke
def test_snapshots_and_forks_carry_files_and_where_they_can_processes(box):
    box.files.write("note", "before")
    sleeper = box.commands.run("sleep 9999", background=True, timeout=0).pid
    snapshot = box.create_snapshot("golden")
    copies = [Sandbox.create(snapshot.snapshot_id), *box.fork(timeout=9000)]
    box.files.write("note", "after")
    for copy in copies:
        assert copy.files.read("note") == "before"
        assert [p.pid for p in copy.commands.list()] == [sleeper] * (BACKEND != "namespace")
    assert copies[1].get_info().end_at > box.get_info().end_at + HOUR
    assert box.list_snapshots().next_items() == [snapshot]
    assert Sandbox.list_snapshots(name="other").next_items() == []
    assert Sandbox.delete_snapshot("golden") and not Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_a_pause_that_keeps_only_files_is_not_ended_by_traffic():
    box = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    box.commands.run("echo kept >file; touch /dev/shm/lost")
    box.pause(mode="filesystem")
    with pytest.raises(SandboxException):
        box.commands.run("true")
    look = "cat file; ls /dev/shm; touch /dev/shm/lost"
    assert box.connect().commands.run(look).stdout == "kept\n"
    box.pause()
    assert box.connect(on_resume="reboot").commands.run(look).stdout == "kept\n"

    box = Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    box.commands.run("echo kept >file; touch /dev/shm/lost")
    box.set_timeout(1)
    until(lambda: box.get_info().state == SandboxState.PAUSED)
    assert box.connect().commands.run(look).stdout == "kept\n"


def test_what_is_not_offered_is_refused_by_name(box):
    for feature, call in [
        ("MCP gateway", lambda: Sandbox.create("base", mcp={"arxiv": {}})),
        ("size", lambda: Sandbox.create(cpu_count=8)),
        ("strict", lambda: box.pause(strict=True)),
        *[("with memory", lambda: box.create_snapshot(mode="full"))] * (BACKEND == "namespace"),
    ]:
        with pytest.raises(Exception, match=f"501.*{feature}"):
            call()
    with pytest.raises(SandboxException, match="nowhere"):
        Sandbox.create("nowhere")
    assert ids(Sandbox.list(SandboxQuery(state=[SandboxState.RUNNING]))) == [box.sandbox_id]
