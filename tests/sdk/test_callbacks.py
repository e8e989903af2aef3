"""Jobs' callbacks and webhooks, checked with the library of Standard Webhooks."""

import base64
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from internet import ADDRESS
from standardwebhooks import Webhook, WebhookVerificationError

from gateway import PATIENCE


@pytest.fixture
def receiver(internet):
    """Fails the first call to /flaky. Gives its address, and a way to wait for the next call."""
    calls, failures = queue.Queue(), ["/flaky"]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(500 if self.path in failures and failures.pop() else 204)
            self.end_headers()
            calls.put((self.command, body, dict(self.headers)))

        do_PUT = do_POST

    with HTTPServer((ADDRESS, 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://{ADDRESS}:{server.server_port}", lambda: calls.get(timeout=PATIENCE)
        server.shutdown()


def test_a_callback_is_signed_and_sent_until_it_is_taken(gateway, receiver):
    url, next_call = receiver
    hook = Webhook(gateway.call("GET", "/jobs/callback-secret")["secret"])
    body = {"run": {"command": "echo é"}, "callback_url": f"{url}/flaky"}
    job = gateway.call("POST", "/jobs", body, 202)
    for method, body, headers in next_call(), next_call():
        assert (method, headers["webhook-id"]) == ("POST", job["id"])
        assert hook.verify(body, headers)["result"]["stdout"] == "é\n"
    with pytest.raises(WebhookVerificationError):
        hook.verify(body.replace(b"done", b"fake"), headers)

    body = {"language_id": 46, "source_code": "echo hi", "callback_url": url}
    token = gateway.call("POST", "/judge0/submissions", body, 201)["token"]
    method, body, headers = next_call()
    sent = hook.verify(body, headers)
    assert (method, sent["token"], base64.b64decode(sent["stdout"])) == ("PUT", token, b"hi\n")


def test_an_event_is_signed_and_sent_until_it_is_taken(gateway, receiver):
    url, next_call = receiver
    body = {"url": f"{url}/flaky", "events": ["sandbox.paused"]}
    created = gateway.call("POST", "/webhooks", body, 201)
    hook = Webhook(created["secret"])
    gateway.call("PUT", "/tenants/signed-%C3%A9", {})
    gateway.call("POST", "/tenants/signed-%C3%A9/pause", None, 204)
    for _, body, headers in next_call(), next_call():
        event = hook.verify(body, headers)
        assert (event["id"], event["tenant"]) == (headers["webhook-id"], "signed-é")
        assert (event["type"], event["data"]) == ("sandbox.paused", {"reason": "requested"})
    with pytest.raises(WebhookVerificationError):
        hook.verify(body.replace(b"paused", b"posted"), headers)
    gateway.call("DELETE", f"/webhooks/{created['id']}", None, 204)
    gateway.call("DELETE", "/tenants/signed-%C3%A9", None, 204)
