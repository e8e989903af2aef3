"""A code-execution API: judges a Python submission against test cases, each in a fresh sandbox.

SIMMER_URL=http://127.0.0.1:8787 SIMMER_API_KEY=… python3 judge.py 8000
curl localhost:8000 -d '{"code": "print(input())", "cases": [{"input": "a", "output": "a"}]}'
"""

from __future__ import annotations

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

SECONDS = float(os.environ.get("JUDGE_SECONDS", "2"))
simmer = httpx.Client(
    base_url=os.environ["SIMMER_URL"],
    headers={"X-API-Key": os.environ["SIMMER_API_KEY"]},
    timeout=60,
)
runners = ThreadPoolExecutor(8)


def judge(code: str, given: str, expected: str) -> str:
    # The expected output never enters the sandbox, which has no network and serves only this case.
    request = {"language": "python", "code": code, "stdin": given, "timeout_s": SECONDS}
    result = simmer.post("/run", json=request).raise_for_status().json()
    if result["timed_out"]:
        return "time limit"
    if result["out_of_memory"]:
        return "memory limit"
    if result["exit_code"]:
        return "error"
    return "accepted" if result["stdout"].split() == expected.split() else "wrong answer"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            code, cases = body["code"], [(case["input"], case["output"]) for case in body["cases"]]
            verdicts = list(runners.map(lambda case: judge(code, *case), cases))
        except (ValueError, KeyError, TypeError, AttributeError):
            return self.send_error(400, "Send code, and cases with input and output")
        except httpx.HTTPError:
            return self.send_error(502, "The sandbox gateway did not run it")
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"verdicts": verdicts}).encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
