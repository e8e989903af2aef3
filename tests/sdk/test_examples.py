import base64
import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import httpx
from internet import AUTHORITY_FILE, NAMES
from standardwebhooks import Webhook

from gateway import HERE, PATIENCE, python, run, until

EXAMPLES = HERE.parents[1] / "examples"


@contextmanager
def serving(example):
    def is_up():
        with suppress(httpx.ConnectError):
            return client.get("/")

    with subprocess.Popen([python("current"), EXAMPLES / example, "8000"]) as server:
        try:
            client = httpx.Client(base_url="http://127.0.0.1:8000", timeout=PATIENCE)
            until(is_up)
            yield client
        finally:
            server.kill()


def test_the_judge_gives_verdicts_and_hides_its_cases():
    with serving("judge.py") as client:
        for problem, code, verdict in [
            ("/sum", "print(sum(map(int, input().split())))", "accepted"),
            ("/sum", "print(input())", "wrong_answer"),
            ("/root", "print(int(input()) ** 0.5)", "accepted"),
            ("/root", "while True: pass", "time_limit"),
        ]:
            job = client.post(problem, json={"language": "python", "code": code}).json()["id"]
            result = client.get(f"/{job}")
            assert result.json()["verdict"] == verdict and "1 2" not in result.text
        assert client.post("/sum", json={"language": "cobol", "code": ""}).status_code == 400


def test_each_customer_has_a_notebook_that_outlasts_a_pause(gateway):
    with serving("notebooks.py") as client:

        def cell(customer, code):
            return client.post("/", content=code, headers={"X-Customer": customer}).json()

        cell("a/b", "total = 41")
        tenant = gateway.call("GET", "/tenants/customer-a%2Fb")
        gateway.call("POST", f"/sandboxes/{tenant['sandbox_id']}/pause", status=204)
        assert cell("a/b", "total + 1")["values"] == ["42"]
        assert cell("..", "total")["error"]["name"] == "NameError"
        assert client.delete("/", headers={"X-Customer": "a/b"}).status_code == 204
        assert cell("a/b", "total")["error"]["name"] == "NameError"


def test_a_hosted_app_is_kept_running_resized_and_billed(gateway, monkeypatch):
    secret = base64.b64encode(b"k" * 24).decode()
    monkeypatch.setenv("WEBHOOK_SECRET", secret)
    with serving("hosting.py") as client:
        client.headers["X-Customer"] = "a/b"
        assert client.get("/app").status_code == 404
        assert "3000" in client.post("/app", content="echo on $PORT; sleep 999").json()["url"]
        until(lambda: client.get("/app").json()["log"] == "on 3000\n")
        client.post("/plan", content="pro")
        assert gateway.call("GET", "/tenants/customer-a%2Fb")["memory_mib"] == 1024
        assert client.post("/upgrade").json()["upgraded"] is False
        assert client.get("/bill").json()["cents"] > 0

        event, now = json.dumps({"tenant": "a", "type": "b", "data": {}}), datetime.now(UTC)
        headers = {"webhook-id": "1", "webhook-timestamp": str(int(now.timestamp()))}
        headers["webhook-signature"] = Webhook(secret).sign("1", now, event)
        assert client.post("/events", content=event, headers=headers).status_code == 200
        assert client.post("/events", content=f"{event} ", headers=headers).status_code == 401
    gateway.call("DELETE", "/tenants/customer-a%2Fb", status=204)


def test_openai_agents(gateway):
    assert run(python("older"), EXAMPLES / "openai_agents.py").stdout.splitlines() == [
        "words: 2",
        "on exit: paused",
        "resumed: 1 process",
        "started anew: 0 processes",
        "restored: one step",
    ]
    assert gateway.call("GET", "/sandboxes") == []


class Queue:
    """A stand-in for Anthropic's API. Each conversation has one work item, and one bash call."""

    def __init__(self, command, secrets):
        self.command, self.waiting = command, list(secrets.items())
        self.answered = {session: threading.Event() for session in secrets}
        self.results, self.stopped = {}, []

    def __call__(self, request):
        match request.path.partition("?")[0].split("/")[2:]:
            case ["environments", _, "work", "poll"]:
                request.reply(self.work(*self.waiting.pop()) if self.waiting else None)
            case ["environments", _, "work", _, "heartbeat"]:
                request.reply({"lease_extended": True, "ttl_seconds": 600, "last_heartbeat": "now"})
            case ["environments", _, "work", session, action]:
                self.stopped += [session] * (action == "stop")
                request.reply(self.work(session, None))
            case ["sessions", session]:
                agent = {"skills": [], "tools": []}
                request.reply({"id": session, "status": "running", "resources": [], "agent": agent})
            case ["sessions", session, "events", "stream"]:
                request.begin("text/event-stream")
                call = {"name": "bash", "input": {"command": self.command}}
                self.emit(request, "agent.tool_use", evaluated_permission="allow", **call)
                self.answered[session].wait(PATIENCE)
                self.emit(request, "session.status_terminated")
            case ["sessions", session, "events"]:
                request.reply({"data": []})
                if request.body:
                    self.results[session] = json.loads(request.body)["events"][0]["content"][0][
                        "text"
                    ]
                    self.answered[session].set()

    def work(self, session, token):
        secret = token and base64.b64encode(json.dumps({"sessions_token": token}).encode()).decode()
        data = {"type": "session", "id": session}
        return {"id": session, "environment_id": "env", "data": data, "secret": secret}

    def emit(self, request, kind, **fields):
        event = json.dumps({"id": kind, "type": kind, **fields})
        request.wfile.write(f"event: {kind}\ndata: {event}\n\n".encode())


def test_managed_agents_with_a_stand_in_for_the_queue(gateway, internet, interpreter_template):
    api, other = NAMES
    internet.answer = queue = Queue(
        f"""ls /workspace; touch mine; id -u; curl -s https://{other} || echo unreachable
        {{ env; cat /proc/[0-9]*/environ; }} 2>/dev/null | grep -ac ENVIRONMENT_KEY
        sudo -n true 2>/dev/null || echo unprivileged""",
        {"first": None, "second": "the-session's-token"},
    )
    environment = os.environ | {
        "ANTHROPIC_API_KEY": "the-organisation's-key",
        "ANTHROPIC_BASE_URL": f"https://{api}",
        "ANTHROPIC_ENVIRONMENT_ID": "env",
        "ANTHROPIC_ENVIRONMENT_KEY": "the-environment's-key",
        "SSL_CERT_FILE": str(AUTHORITY_FILE),
    }
    script = EXAMPLES / "managed_agents/orchestrator.py"
    log = run(python("current"), script, "code-interpreter", "--drain", env=environment).stdout
    assert log.count("exit code 0") == 2, log
    for session in ("first", "second"):
        assert queue.results[session].split() == ["2000", "unreachable", "0", "unprivileged"]
        inside = gateway.call("POST", f"/tenants/{session}/exec", {"command": "env; ls /workspace"})
        assert "'s-key" not in inside["stdout"] and inside["stdout"].endswith("\nmine\n")
    assert sorted(queue.stopped) == ["first", "second"]
    assert {
        (seen.headers["Authorization"], seen.headers["X-Api-Key"]) for seen in internet.seen
    } == {
        ("Bearer the-environment's-key", None),
        ("Bearer the-session's-token", None),
    }
