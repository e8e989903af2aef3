"""A SaaS backend in which each customer has a Python session of their own, with its files.

    SIMMER_URL=http://127.0.0.1:8787 SIMMER_API_KEY=… python3 notebooks.py 8000
    curl localhost:8000 -H 'X-Customer: acme' -d 'total = 41'
    curl localhost:8000 -H 'X-Customer: acme' -d 'total + 1'
    curl localhost:8000 -H 'X-Customer: acme' -X DELETE

It keeps no record of sandboxes. The gateway makes a customer's on first use, pauses it when it is
idle, and wakes it with its variables. Put your own sign-in in front, to set X-Customer.
"""

from __future__ import annotations

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import httpx

simmer = httpx.Client(
    base_url=os.environ["SIMMER_URL"],
    headers={"X-API-Key": os.environ["SIMMER_API_KEY"]},
    timeout=90,
)


class Handler(BaseHTTPRequestHandler):
    def tenant(self) -> str | None:
        if customer := self.headers["X-Customer"]:
            return f"/tenants/customer-{quote(customer, safe='')}"
        self.send_error(401)
        return None

    def do_POST(self) -> None:
        if not (tenant := self.tenant()):
            return
        code = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode(errors="replace")
        reply = simmer.post(f"{tenant}/code", json={"code": code, "timeout_s": 60})
        cell = reply.json()
        if reply.is_success:
            values = [result["formats"].get("text/plain") for result in cell["results"]]
            cell = {"output": cell["stdout"], "values": values, "error": cell["error"]}
        self.answer(reply.status_code, json.dumps(cell).encode())

    def do_DELETE(self) -> None:
        if tenant := self.tenant():
            self.answer(simmer.delete(tenant).status_code, b"")

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
