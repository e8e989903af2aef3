"""Piston's clients, and its WebSocket."""

import json
import os

import httpx
import pytest
from ultra_piston import File, PistonClient
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from gateway import KEY, PATIENCE, TOOLS, URL, node, run


def execute(language, code, **more):
    body = {"language": language, "version": "*", "files": [{"content": code}], **more}
    url = f"{URL}/piston/api/v2/execute"
    return httpx.post(url, json=body, headers={"Authorization": KEY}, timeout=PATIENCE)


@pytest.mark.smoke
def test_the_python_client():
    where = {"base_url": os.environ["PISTON_BASE_URL"], "api_key": os.environ["PISTON_API_KEY"]}
    client = PistonClient(**where, rate_limit=0.001)
    versions = {it.language: it.version for it in client.get_runtimes()}
    file = File(content="import sys; print(repr(sys.stdin.read()), sys.argv[1])")
    done = client.post_execute(language="py", version="3.10.0", file=file, stdin="a", args=["z"])
    assert (done.run.output, done.run.code) == ("'a\\n' z\n", 0)
    assert (done.language, done.version) == ("python", versions["python"])


def test_the_javascript_client():
    script = """
        const { default: piston } = await import("piston-client");
        const client = piston({ server: process.env.PISTON_SERVER });
        const { run } = await client.execute("javascript", "console.log(6 * 7)");
        process.stdout.write(run.stdout);
    """
    assert run(node(), "--input-type=module", "-e", script, cwd=TOOLS / "node/sdk").stdout == "42\n"


def test_each_way_to_end():
    for code, more, expected in [
        ("exit(3)", {}, ["RE", 3, None]),
        ("import os; os.abort()", {}, ["SG", None, "SIGABRT"]),
        ("while True: pass", {"run_timeout": 200}, ["TO", None, "SIGKILL"]),
        ("while True: print('x' * 99)", {}, ["OL", None, "SIGKILL"]),
        ("x = b'x' * (99 << 20)", {"run_memory_limit": 50 << 20}, ["SG", None, "SIGKILL"]),
    ]:
        stage = execute("python", code, **more).json()["run"]
        assert [stage["status"], stage["code"], stage["signal"]] == expected
    broken = execute("c", "oops(").json()
    assert broken["run"] == broken["compile"] and broken["run"]["code"] == 1
    files = [{"content": "int f(); int main() { return f(); }"}]
    files.append({"name": "main.c", "content": b"int f() { return 7; }".hex(), "encoding": "hex"})
    assert execute("gcc", "", files=files).json()["run"]["code"] == 7
    for refused in execute("cobol", ""), execute("c++", ""), execute("py", "", version="2.7.18"):
        assert refused.status_code == 400 and refused.json()["message"]


def talk(*messages):
    """Gives what the server says, and the code with which it closes."""
    url = f"{URL.replace('http', 'ws')}/piston/api/v2/connect"
    with connect(url, additional_headers={"Authorization": KEY}) as socket:
        said = []
        for message in messages:
            socket.send(json.dumps(message))
        with pytest.raises(ConnectionClosed) as closed:
            while True:
                said.append(json.loads(socket.recv(PATIENCE)))
        return said, closed.value.rcvd.code


def test_the_websocket():
    files = [{"content": "print(input())"}]
    init = {"type": "init", "language": "python", "version": "*", "files": files}
    said, code = talk(init, {"type": "data", "stream": "stdin", "data": "hi\n"})
    assert [it["type"] for it in said[:2]] == ["runtime", "stage"] and code == 4999
    assert "".join(it.get("data", "") for it in said) == "hi\n" and said[-1]["code"] == 0
    assert talk(init, {"type": "signal", "signal": "SIGKILL"})[0][-1]["signal"] == "SIGKILL"
    for messages, expected in [
        ([init, init], 4000),
        ([], 4001),
        ([init | {"language": "cobol"}], 4002),
        ([{"type": "data"}], 4003),
        ([init, {"type": "data", "stream": "stdout"}], 4004),
        ([init, {"type": "signal", "signal": "SIGNO"}], 4005),
    ]:
        assert talk(*messages)[1] == expected
