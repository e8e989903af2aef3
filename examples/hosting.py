"""A backend that hosts each customer's app, and bills for it.

    SIMMER_URL=http://127.0.0.1:8787 SIMMER_API_KEY=… python3 hosting.py 8000
    curl localhost:8000/app -H 'X-Customer: acme' -d 'python3 -m http.server 3000'
    curl localhost:8000/app -H 'X-Customer: acme'              # its state, log and events
    curl localhost:8000/plan -H 'X-Customer: acme' -d pro
    curl localhost:8000/upgrade -H 'X-Customer: acme' -d ''    # to the template's newest version
    curl localhost:8000/bill -H 'X-Customer: acme'

To hear of crashes, run `simmer webhook create https://YOUR_HOST/events --event service.exited`,
and give this its secret as WEBHOOK_SECRET. Put your own sign-in in front, to set X-Customer.
"""

from __future__ import annotations

import json
import os
import sys
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import quote

import httpx
from standardwebhooks import Webhook, WebhookVerificationError

PLANS = {"free": {"vcpu": 1, "memory_mib": 256}, "pro": {"vcpu": 2, "memory_mib": 1024}}
CENTS = {"cpu_seconds": 0.002, "memory_mib_seconds": 0.0000005, "disk_mib_hours": 0.00001}
simmer = httpx.Client(
    base_url=os.environ["SIMMER_URL"],
    headers={"X-API-Key": os.environ["SIMMER_API_KEY"]},
    timeout=120,
    event_hooks={"response": [httpx.Response.read, httpx.Response.raise_for_status]},
)


class Customer:
    def __init__(self, name: str) -> None:
        self.key = f"customer-{name}"
        self.path = f"/tenants/{quote(self.key, safe='')}"

    def deploy(self, command: str) -> dict[str, Any]:
        simmer.put(self.path, json={"env_vars": {"PORT": "3000"}})
        simmer.put(f"{self.path}/services/app", json={"command": command, "restart": "always"})
        tidy = {"cron": "0 4 * * *", "command": "find /tmp -type f -mtime +7 -delete"}
        simmer.put(f"{self.path}/schedules/tidy", json=tidy)
        port = simmer.post(f"{self.path}/preview-ports", json={"port": 3000, "access": "public"})
        return {"url": port.json()["url"]}

    def describe(self, _: str) -> dict[str, Any]:
        """None of these calls wakes the sandbox."""
        events = simmer.get("/events", params={"tenant": self.key, "limit": 10}).json()
        return {
            "status": simmer.get(f"{self.path}/services/app").json()["status"],
            "log": simmer.get(f"{self.path}/services/app/logs").text,
            "events": [f"{event['at']} {event['type']}" for event in events],
        }

    def change_plan(self, plan: str) -> dict[str, Any]:
        if plan not in PLANS:
            return {"error": f"the plans are {', '.join(PLANS)}"}
        if simmer.put(self.path, json=PLANS[plan]).json()["after_restart"]:
            simmer.post(f"{self.path}/restart")
        return PLANS[plan]

    def upgrade(self, _: str) -> dict[str, Any]:
        done = simmer.post(f"{self.path}/upgrade", json={}).json()
        return {"upgraded": done["upgraded"], "your_files_that_hide_ours": done["hiding"]}

    def bill(self, _: str) -> dict[str, Any]:
        month = datetime.now(timezone.utc).strftime("%Y-%m-01")
        rows = simmer.get("/usage", params={"tenant": self.key, "from": month}).json()
        return {"cents": sum(row[item] * price for row in rows for item, price in CENTS.items())}


ROUTES = {
    "POST /app": Customer.deploy,
    "GET /app": Customer.describe,
    "POST /plan": Customer.change_plan,
    "POST /upgrade": Customer.upgrade,
    "GET /bill": Customer.bill,
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode(errors="replace")
        route, name = ROUTES.get(f"{self.command} {self.path}"), self.headers["X-Customer"]
        try:
            if self.path == "/events":
                self.hear(body)
            elif route and name:
                self.answer(200, route(Customer(name), body))
            else:
                self.send_error(401 if route else 404)
        except httpx.HTTPStatusError as error:
            self.answer(error.response.status_code, error.response.json())
        except WebhookVerificationError:
            self.send_error(401)

    do_GET = do_POST

    def hear(self, body: str) -> None:
        """An event may come twice, so keep its id if you do more than print it."""
        event = Webhook(os.environ["WEBHOOK_SECRET"]).verify(body, dict(self.headers))
        print(json.dumps([event["tenant"], event["type"], event["data"]]), flush=True)
        self.answer(200, {})

    def answer(self, status: int, body: dict[str, Any]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
