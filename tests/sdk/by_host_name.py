"""Run by test_network.py with E2B_DOMAIN, and neither of the URL variables."""

import json
import sys

import httpx
from e2b_code_interpreter import Sandbox

box = Sandbox.connect(sys.argv[1])
box.files.write("note", "kept")
seen = [box.commands.run("id -un").stdout, box.run_code("6 * 7").text]
print(json.dumps([*seen, httpx.get(box.download_url("note")).text, len(box.list_code_contexts())]))
