"""Sends schemathesis's requests to every operation of a gateway's OpenAPI document.

Usage: schema_walk.py URL KEY ROOT. Each operation gets its example, on real objects,
and then generated calls, well and badly formed. No reply may be a 5xx, or outside the document.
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
# They need an upgrade, a cluster or a cookie.
NEVER_SUCCEED = ("/connect", "/hosts/{name}", "/drain", "/console/session", "/assets/{name}")
# With no X server, a call that is well formed gets as far as a 409.
DESKTOP = "/desktop/"

# The suite has no route out, so this public address is never reached.
HOOK, RARE = "http://93.184.216.1/", "sandbox.upgrade_failed"

http = requests.Session()
http.headers.update({"X-API-Key": KEY, "Accept": "application/json, text/event-stream"})
serial = itertools.count()


def call(method, path, body=None):
    reply = http.request(method, URL + path, json=body)
    assert reply.ok, reply.text
    return reply.json() if reply.content else None


def clear():
    kinds = {"webhooks": "id", "sandboxes": "id", "snapshots": "id", "workspaces": "name"}
    for kind, field in kinds.items():
        for found in call("GET", f"/{kind}"):
            http.delete(f"{URL}/{kind}/{found[field]}")


def furnish_sandbox(name, path, names, changes):
    tenant = call("PUT", f"/tenants/{name}", {})
    names |= {"key": name, "id": tenant["sandbox_id"]}
    own, last = f"/sandboxes/{names['id']}", path.rsplit("/")[-1]
    http.post(f"{URL}{own}/files?path=/tmp/notes.txt", data="text")
    call("POST", f"{own}/folders?path=/tmp/results")
    call("POST", f"{own}/preview-ports", {"port": 3000})
    if "secrets" in path:
        call("POST", f"{own}/secrets", {"env_key": "API_TOKEN", "secret_name": name})
        changes |= {"env_key": "OTHER", "secret_name": name}
    if "/services" in path:
        call("PUT", f"{own}/services/{name}", {"command": "true"})
    if "/schedules" in path:
        call("PUT", f"{own}/schedules/{name}", {"command": "true", "cron": "@yearly"})
    if "{context}" in path:
        names["context"] = call("POST", f"{own}/contexts", {"language": "bash"})["id"]
    if path.startswith("/snapshots") or last == "rollback":
        changes["snapshot_id"] = call("POST", f"{own}/snapshot", {})["id"]
        names["id"] = names["id"] if last == "rollback" else changes["snapshot_id"]
    if last == "resume":
        call("POST", f"{own}/pause")


def furnish(path):
    """Makes what an operation is about. Returns its parameters, and what its example must name."""
    name = f"n{next(serial)}"
    names, first = {"name": name, "template": "base"}, path.split("/")[1]
    changes = {"name": f"{name}b", "path": ROOT, "url": HOOK, "dockerfile": "FROM template:tiny"}
    if "secrets" in path:
        call("POST", "/secrets", {"name": name, "value": "value", "provider": "anthropic"})
    if first in "sandboxes tenants snapshots exec files".split():
        furnish_sandbox(name, path, names, changes)
        names["X-Superserve-Sandbox-Id"] = names["id"]
    elif first == "workspaces":
        call("POST", "/workspaces", {"name": name, "size_mib": 16})
        call("POST", f"/workspaces/{name}/versions", {})
    elif "/superserve/" in path:
        names["name"] = "base"
    elif first == "templates":
        spec = {"from": "template:tiny"}
        body = {"name": name, "build_spec": spec, "tags": ["default", "v1"]}
        names["id"] = call("POST", "/templates", body)["build_id"]
        while call("GET", f"/templates/{name}")["status"] in ("pending", "building"):
            time.sleep(0.02)
    elif first in ("teams", "keys"):
        names["id"] = call("POST", f"/{first}", {"name": name})["id"]
    elif first == "jobs":
        names["id"] = call("POST", "/jobs", {"run": {"command": "echo 1"}})["id"]
    elif first == "webhooks":
        names["id"] = call("POST", "/webhooks", {"url": HOOK, "events": [RARE]})["id"]
    return names, changes


def walk(operation, document):
    """Returns the status of each call. The first is the example."""
    path, statuses = operation.path, []
    described = document["paths"][path][operation.method.lower()]
    real, changes = furnish(path)
    inputs = {"path": {}, "query": {}, "header": {}}
    for parameter in described["parameters"]:
        name, place = parameter["name"], parameter["in"]
        # An optional header would turn every later call into a repeat or a refusal.
        if place != "header" or parameter["required"]:
            inputs[place][name] = real.get(name, parameter["example"])
    names, headers = inputs["path"], inputs["header"]

    def send(case):
        reply = case.call_and_validate(session=http, headers=headers, checks=CHECKS, timeout=120)
        statuses.append(reply.status_code)

    sent = {}
    for media, content in described.get("requestBody", {}).get("content", {}).items():
        sent = {"media_type": media, "body": bytes(1024)}
        if media == "application/json":
            example = document["components"]["schemas"][content["schema"]["$ref"].split("/")[-1]]
            sent["body"] = {key: changes.get(key, it) for key, it in example["example"].items()}
    query = {
        name: str(it).lower() if isinstance(it, bool) else it
        for name, it in inputs["query"].items()
    }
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
        # A log that is followed never ends.
        if path.endswith("/logs") and case.query:
            case.query.pop("follow", None)
        send(case)

    if described["parameters"] or sent:
        generated()
    return statuses


def main():
    call("POST", "/templates/import", {"name": "tiny", "path": ROOT})
    schema = schemathesis.openapi.from_url(f"{URL}/openapi.json")
    operations = [found.ok() for found in schema.get_all_operations()]
    faults, calls = [], 0
    for operation in operations:
        try:
            statuses = walk(operation, schema.raw_schema)
            calls += len(statuses)
            works = statuses[0] < 300 or (statuses[0] == 409 and DESKTOP in operation.path)
            assert works or operation.path.endswith(NEVER_SUCCEED), f"its example got {statuses[0]}"
        except (Exception, BaseExceptionGroup) as fault:
            faults.append(f"{operation.label}: {getattr(fault, 'exceptions', fault)}")
        clear()
    print(f"{len(operations)} operations, {calls} calls", *faults, sep="\n\n")
    sys.exit(bool(faults))


main()
