"""E2B's routes that its SDKs have no methods for."""

import base64
import hashlib
import json
import time

from e2b import Sandbox
from internet import NAMES

from gateway import until

TYPE = "sandbox.lifecycle."


def test_events_are_listed_and_delivered(gateway, internet):
    new = {"name": "bills", "url": f"https://{NAMES[0]}/", "signatureSecret": "shared"}
    hook = gateway.call("POST", "/e2b/events/webhooks", new | {"events": [f"{TYPE}killed"]}, 201)
    path = f"/e2b/events/webhooks/{hook['id']}"
    assert gateway.call("PATCH", path, {"enabled": False}) == hook | {"enabled": False}
    Sandbox.create().kill()
    gateway.call("PATCH", path, {"enabled": True})
    assert gateway.call("GET", "/e2b/events/webhooks") == [hook]
    box = Sandbox.create(metadata={"plan": "pro"})
    box.pause()
    Sandbox.delete_snapshot(box.connect().create_snapshot().snapshot_id)
    box.kill()

    [delivery] = until(lambda: internet.seen)
    signature = base64.b64encode(hashlib.sha256(b"shared" + delivery.body).digest())
    assert delivery.headers["e2b-signature"] == signature.decode().rstrip("=")
    event = json.loads(delivery.body)
    assert (event["sandbox_id"], event["sandbox_template_id"]) == (box.sandbox_id, "base")
    assert event["event_data"]["sandbox_metadata"] == {"plan": "pro"}
    assert event["event_data"]["execution"]["memory_mb"] == 512
    listed = gateway.call("GET", f"/e2b/events/sandboxes/{box.sandbox_id}?orderAsc=true")
    kinds = [it["type"].removeprefix(TYPE) for it in listed]
    assert kinds == ["created", "paused", "resumed", "checkpointed", "killed"]
    newest = gateway.call("GET", f"/e2b/events/sandboxes?types={TYPE}killed&limit=1")
    assert [it["id"] for it in newest] == [event["id"]]
    gateway.call("DELETE", path)


def test_a_teams_load_is_told(gateway):
    start = int(time.time()) + 1
    until(lambda: time.time() > start)
    first, second, third = (Sandbox.create() for _ in range(3))
    first.kill()
    second.pause()
    second.kill()
    path = "/e2b/teams/default/metrics"
    peak = gateway.call("GET", f"{path}/max?metric=concurrent_sandboxes&start={start}")
    assert peak["value"] == 3 and third.is_running()
    points = gateway.call("GET", f"{path}?start={start}")
    assert round(sum(it["sandboxStartRate"] for it in points) * 5) == 3
