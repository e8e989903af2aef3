"""Sends schemathesis's requests to every operation of a gateway's OpenAPI document.

Usage: schema_walk.py URL KEY ROOT. Each operation gets one well-formed call on real objects,
and then generated ones, well and badly formed. No reply may be a 5xx, or outside the document.
"""

import itertools
import os
import sys
import time

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode, checks

URL, KEY, ROOT = sys.argv[1:]
EXAMPLES = int(os.environ.get("SIMMER_TEST_EXAMPLES", "8"))
checks.load_all_checks()
CHECKS = checks.CHECKS.get_by_names(
    [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_schema_conformance",
    ]
)
# Its only answer is a 501.
NOT_OFFERED = "/superserve.boxd.v1.DesktopService/{method}"
# They need an upgrade, a cluster or a cookie.
NEVER_SUCCEED = ("/connect", "/hosts/{name}", "/drain", "/console/session", "/assets/{name}")

http = requests.Session()
http.headers.update({"X-API-Key": KEY, "Accept": "application/json, text/event-stream"})
serial = itertools.count()


def call(method, path, body=None):
    reply = http.request(method, URL + path, json=body)
    assert reply.ok, reply.text
    return reply.json() if reply.content else None


def clear():
    for kind, field in [("sandboxes", "id"), ("snapshots", "id"), ("workspaces", "name")]:
        for found in call("GET", f"/{kind}"):
            http.delete(f"{URL}/{kind}/{found[field]}")


def furnish(method, path):
    """Makes what an operation is about. Returns its path's parameters, a body and headers."""
    name = f"n{next(serial)}"
    names, body, headers = {"name": name, "port": 3000, "version": 1, "template": "base"}, {}, {}
    first, last = path.split("/")[1], path.rsplit("/")[-1]
    if "secrets" in path:
        call("POST", "/secrets", {"name": name, "value": "value", "provider": "anthropic"})
        secret = {"name": f"{name}b", "value": "value", "provider": "anthropic"}
        body = {"value": "other"} if method == "PATCH" else secret
    if first in "sandboxes tenants snapshots exec files folders code contexts".split():
        tenant = call("PUT", f"/tenants/{name}", {})
        names |= {"key": name, "id": tenant["sandbox_id"], "env_key": "KEY"}
        own, headers = f"/sandboxes/{names['id']}", {"X-Superserve-Sandbox-Id": names["id"]}
        http.post(f"{URL}{own}/files?path=/tmp/f", data="text")
        call("POST", f"{own}/preview-ports", {"port": 3000})
        if "secrets" in path:
            call("POST", f"{own}/secrets", {"env_key": "KEY", "secret_name": name})
            body = {"env_key": "OTHER", "secret_name": name}
        if "{context}" in path:
            names["context"] = call("POST", f"{own}/contexts", {"language": "bash"})["id"]
        if first == "snapshots" or last == "rollback":
            snapshot = call("POST", f"{own}/snapshot", {})["id"]
            body = {"snapshot_id": snapshot} if last == "rollback" else {"name": "renamed"}
            names["id"] = snapshot if first == "snapshots" else names["id"]
        if last == "resume":
            call("POST", f"{own}/pause")
    elif first == "workspaces":
        call("POST", "/workspaces", {"name": name, "size_mib": 16})
        call("POST", f"/workspaces/{name}/versions", {})
        body = {"workspaces": {"name": f"{name}b"}, "restore": {"version": 1}}.get(last, {})
    elif "/superserve/" in path:
        names["name"] = "base"
    elif first == "templates":
        spec = {"from": "template:tiny"}
        names["id"] = call("POST", "/templates", {"name": name, "build_spec": spec})["build_id"]
        while call("GET", f"/templates/{name}")["status"] in ("pending", "building"):
            time.sleep(0.02)
        rest = {"templates": {"build_spec": spec}, "import": {"path": ROOT}}.get(last)
        body = {"name": f"{name}b"} | rest if rest else {}
    elif first in ("teams", "keys"):
        names["id"] = call("POST", f"/{first}", {"name": name})["id"]
        body = {} if method == "PATCH" else {"name": f"{name}b"}
    if "/code" in path:
        body = {"language": "bash", "code": "echo 1"}
    elif "/exec" in path or first == "run":
        body = {"command": "echo 1"}
    others = {
        "contexts": {"language": "bash"},
        "preview-ports": {"port": 3001},
        "mcp": {"jsonrpc": "2.0", "id": 1, "method": "tools/list"},
    }
    return names, others.get(last, body), headers


def walk(operation):
    """Returns whether any call succeeded, and how many there were."""
    method, path, statuses = operation.method.upper(), operation.path, []
    names, body, headers = furnish(method, path)
    names = {name: value for name, value in names.items() if f"{{{name}}}" in path}

    def send(case):
        reply = case.call_and_validate(session=http, headers=headers, checks=CHECKS, timeout=120)
        statuses.append(reply.status_code)

    media = next((part.media_type for part in operation.body), None)
    sent = {} if media is None else {"media_type": media, "body": body}
    if media == "application/octet-stream":
        sent["body"] = bytes(1024)
    query = {"files": {"path": "/tmp/f"}, "folders": {"path": "/tmp"}}.get(path.rsplit("/")[-1])
    send(operation.Case(path_parameters=names, query=query, **sent))

    @seed(int(os.environ.get("SIMMER_TEST_RANDOM_SEED", "1")))
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        operation.as_strategy(generation_mode=GenerationMode.POSITIVE)
        | operation.as_strategy(generation_mode=GenerationMode.NEGATIVE)
    )
    def generated(case):
        if len(statuses) % 4:
            case.path_parameters = names
        # An admin may import any folder of the host's.
        if path == "/templates/import" and isinstance(case.body, dict) and "path" in case.body:
            case.body["path"] = ROOT
        send(case)

    generated()
    return min(statuses) < 300, len(statuses)


def main():
    call("POST", "/templates/import", {"name": "tiny", "path": ROOT})
    schema = schemathesis.openapi.from_url(f"{URL}/openapi.json")
    operations = [found.ok() for found in schema.get_all_operations()]
    faults, calls = [], 0
    for operation in (found for found in operations if found.path != NOT_OFFERED):
        try:
            has_succeeded, count = walk(operation)
            calls += count
            assert has_succeeded or operation.path.endswith(NEVER_SUCCEED), "no call succeeded"
        except (Exception, BaseExceptionGroup) as fault:
            faults.append(f"{operation.label}: {getattr(fault, 'exceptions', fault)}")
        clear()
    print(f"{len(operations)} operations, {calls} calls", *faults, sep="\n\n")
    sys.exit(bool(faults))


main()
