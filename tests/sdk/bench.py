"""Measures what creating a sandbox and running its first command cost, through each Python SDK.

Usage: scripts/sdk --built target/release/simmer --bench [ROUNDS]

The gateway's share is read from its own log, where each request has its time from arrival to the
head of its reply. For E2B that is the command's start, and for Superserve its end.
"""

import json
import statistics
import sys
import time

import e2b
import superserve

from gateway import Gateway, until

SETTINGS = 'default_template = "base"\n[templates.base]\nmin = 4\nmax = 4\ninterpreters = []'
SDKS = {
    "E2B": lambda: e2b.Sandbox.create(),
    "Superserve": lambda: superserve.Sandbox.create(name="x"),
}
WARM_UP = 5


def measure(gateway, create):
    """Milliseconds: the gateway's for the create, for the command, for both, and the client's."""
    until(lambda: gateway.pool("base")["ready"] == 4)
    # For the last sandbox's teardown.
    time.sleep(0.1)
    with gateway.log.open() as log:
        log.seek(0, 2)
        began = time.perf_counter()
        box = create()
        output = box.commands.run("echo hello").stdout
        took = (time.perf_counter() - began) * 1000
        assert output == "hello\n"
        box.kill()
        lines = []
        until(lambda: lines.append(log.read()) or '"DELETE"' in "".join(lines))
    entries = map(json.loads, "".join(lines).splitlines())
    creating, running = (entry["ms"] for entry in entries if entry.get("method") == "POST")
    return creating, running, creating + running, took


def main(rounds=200):
    gateway = Gateway(settings=SETTINGS)
    gateway.start()
    try:
        gateway.need_template("base")
        print(f"Milliseconds, as p50 / p99 of {rounds} rounds\n")
        print("| SDK | Create | First command | Both, in the gateway | Both, at the client |")
        print("|---|--:|--:|--:|--:|")
        for name, create in SDKS.items():
            rows = [measure(gateway, create) for _ in range(WARM_UP + int(rounds))][WARM_UP:]
            cuts = [
                statistics.quantiles(column, n=100, method="inclusive")
                for column in zip(*rows, strict=True)
            ]
            print(f"| {name} |", *(f"{cut[49]:.1f} / {cut[98]:.1f} |" for cut in cuts))
    finally:
        gateway.destroy()


main(*sys.argv[1:])
