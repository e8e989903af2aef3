import asyncio

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    FilesystemEventType,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)

from gateway import URL, until


@pytest.mark.smoke
def test_commands_run_as_a_user_with_a_home(box):
    assert box.commands.run("id -un; pwd").stdout == "user\n/home/user\n"
    assert box.commands.run("id -un; pwd", user="root").stdout == "root\n/root\n"
    done = box.commands.run('echo "$A" $PWD >&2', envs={"A": "$(b) 'c'"}, cwd="/tmp")
    assert (done.stdout, done.stderr, done.exit_code) == ("", "$(b) 'c' /tmp\n", 0)
    assert box.commands.run("echo $0", shell=["/bin/sh", "-c"]).stdout == "/bin/sh\n"


@pytest.mark.smoke
@pytest.mark.linux("sudo")
def test_the_user_has_sudo(box):
    assert box.commands.run("sudo -n id -u").stdout == "0\n"


def test_failures_say_why(box):
    with pytest.raises(CommandExitException) as failure:
        box.commands.run("echo out; exit 3")
    assert (failure.value.exit_code, failure.value.stdout) == (3, "out\n")
    for option in ({"cwd": "/nowhere"}, {"user": "nowhere"}, {"shell": ["nowhere"]}):
        with pytest.raises(InvalidArgumentException, match="nowhere"):
            box.commands.run("true", **option)
    with pytest.raises(CommandExitException) as failure:
        box.commands.run("exec python3 -c \"b'x' * (1 << 30)\"")
    assert "out of memory" in failure.value.error


def test_output_streams_whole(box):
    pieces = []
    box.commands.run(r"printf '\360\237'; sleep 0.1; printf '\246\200'", on_stdout=pieces.append)
    assert pieces == ["🦀"]
    assert box.commands.run("seq 500000").stdout.split() == [str(n + 1) for n in range(500000)]


def test_a_timeout_kills_but_a_background_child_lives_on(box):
    with pytest.raises(TimeoutException):
        box.commands.run("sleep 999", timeout=0.3)
    until(lambda: box.commands.list() == [])
    child = box.commands.run("sleep 999 & echo $!").stdout
    assert box.commands.run(f"kill -0 {child}").exit_code == 0


def test_background_commands_are_listed_and_killed(box):
    sleeper = box.commands.run("sleep 999", background=True, envs={"A": "1"}, cwd="/tmp")
    [listed] = box.commands.list()
    assert (listed.pid, listed.args[-1]) == (sleeper.pid, "sleep 999")
    assert (listed.cmd, listed.envs, listed.cwd) == ("/bin/bash", {"A": "1"}, "/tmp")
    with pytest.raises(InvalidArgumentException, match="not open"):
        box.commands.send_stdin(sleeper.pid, "x")
    assert sleeper.kill()
    with pytest.raises(CommandExitException) as failure:
        sleeper.wait()
    assert failure.value.exit_code == -1
    assert not box.commands.kill(sleeper.pid)
    with pytest.raises(NotFoundException):
        box.commands.connect(99999)


def test_input_reaches_a_command_that_two_clients_follow(box):
    first = box.commands.run("wc -c", background=True, stdin=True)
    second = box.commands.connect(first.pid)
    box.commands.send_stdin(first.pid, b"\xff" * 1_000_000)
    box.commands.stream_input(first.pid, ["a", b"bc"])
    box.commands.close_stdin(first.pid)
    assert first.wait().stdout == second.wait().stdout == "1000003\n"


def test_what_nobody_followed_waits_for_the_next_client(box):
    job = box.commands.run("read; seq 200000; exit 7", background=True, stdin=True)
    job.disconnect()
    box.commands.send_stdin(job.pid, "\n")
    until(lambda: box.commands.list() == [])
    with pytest.raises(CommandExitException) as failure:
        box.commands.connect(job.pid).wait()
    assert failure.value.exit_code == 7
    assert failure.value.stdout.endswith("\n200000\n") and len(failure.value.stdout) <= 256 << 10


@pytest.mark.smoke
def test_a_terminal_is_resized_rejoined_and_killed(box):
    terminal = box.pty.create(PtySize(rows=24, cols=80), envs={"A": "b"}, timeout=0)
    terminal.disconnect()
    terminal = box.pty.connect(terminal.pid, timeout=0)
    box.pty.resize(terminal.pid, PtySize(rows=31, cols=99))
    box.pty.send_stdin(terminal.pid, b"echo $A-$(stty size)\n")
    box.pty.stream_input(terminal.pid, [b"exit\n"])
    shown = []
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"b-31 99" in b"".join(shown)
    assert box.pty.kill(box.pty.create(PtySize(rows=24, cols=80)).pid)


def test_malformed_frames_get_an_error_and_the_sandbox_goes_on(box):
    headers = {
        "E2b-Sandbox-Id": box.sandbox_id,
        "X-Access-Token": box._envd_access_token,
        "Content-Type": "application/connect+json",
    }
    for body in (b"", b"\0\0\0", b"\0\xff\xff\xff\xff", b"\1\0\0\0\2{}", b"\0\0\0\0\2{}"):
        reply = httpx.post(f"{URL}/process.Process/Start", headers=headers, content=body)
        assert reply.content[0] == 2 and b'"invalid_argument"' in reply.content
    assert box.commands.run("echo alive").stdout == "alive\n"


def test_the_async_client_does_the_same():
    async def main():
        async with await AsyncSandbox.create() as box:
            events, lines = asyncio.Queue(), []
            watch = await box.files.watch_dir("~", events.put_nowait)
            cat = await box.commands.run(
                "tee copy", background=True, stdin=True, on_stdout=lines.append
            )
            await cat.send_stdin("é")
            await cat.close_stdin()
            await cat.wait()
            event = await events.get()
            assert (event.name, event.type) == ("copy", FilesystemEventType.CREATE)
            await watch.stop()
            assert await box.pause()
            await box.connect()
            assert lines == [await box.files.read("copy")] == ["é"]
        assert not await box.is_running()

    asyncio.run(main())
