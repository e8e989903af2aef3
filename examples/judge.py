"""A small online judge: problems stay on this server, and submissions are judged as jobs.

SIMMER_URL=http://127.0.0.1:8787 SIMMER_API_KEY=… python3 judge.py 8000
curl localhost:8000/sum -d '{"language": "python", "code": "print(sum(map(int, input().split())))"}'
curl localhost:8000/THE_ID_THAT_IT_GAVE
"""

from __future__ import annotations

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import quote

import httpx

LIMITS = {"timeout_s": 2, "limits": {"memory_mib": 256}, "stop_on_failure": True}
PROBLEMS: dict[str, dict[str, Any]] = {
    "/sum": {
        "cases": [{"stdin": f"{a} {b}", "expected": f"{a + b}"} for a, b in [(1, 2), (-5, 5)]]
    },
    "/root": {"cases": [{"stdin": "2", "expected": "1.4142136"}], "tolerance": 1e-6},
}
simmer = httpx.Client(
    base_url=os.environ["SIMMER_URL"],
    headers={"X-API-Key": os.environ["SIMMER_API_KEY"]},
    timeout=60,
)


def for_contestant(job: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what the program printed, with which it could give away a hidden input."""
    if job["status"] != "done":
        return {"status": job["status"]}
    result = job["result"]
    cases = [{"verdict": case["verdict"], "usage": case["usage"]} for case in result["cases"]]
    compiler = result["compile"] and result["compile"]["stderr"]
    return {"status": "done", "verdict": result["verdict"], "compiler": compiler, "cases": cases}


class Handler(BaseHTTPRequestHandler):
    def answer(self, status: int, body: dict[str, Any]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_POST(self) -> None:
        try:
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            judge = {"language": sent["language"], "code": sent["code"], **PROBLEMS[self.path]}
        except (ValueError, KeyError, TypeError):
            return self.answer(400, {"error": f"post language and code to one of {[*PROBLEMS]}"})
        # Once this is answered, the submission is judged even if either server restarts.
        reply = simmer.post("/jobs", json={"judge": judge | LIMITS})
        self.answer(
            reply.status_code, {"id": reply.json()["id"]} if reply.is_success else reply.json()
        )

    def do_GET(self) -> None:
        reply = simmer.get(f"/jobs/{quote(self.path[1:], safe='')}", params={"wait": 30})
        if not reply.is_success:
            return self.answer(404, {"error": "there is no such submission"})
        self.answer(200, for_contestant(reply.json()))


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
