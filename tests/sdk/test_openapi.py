"""The OpenAPI document holds for requests that nobody would think of."""

import subprocess

from gateway import HERE, KEY, SCRATCH, Gateway, python

# The budget bounds whatever pool or fork a generated request asks for.
SETTINGS = """
default_template = "base"
memory = { budget_mib = 1024, overcommit = 4 }
templates.base = { min = 1, max = 1, interpreters = [] }
templates.host = { min = 0, max = 0 }
"""


def test_no_reply_is_a_fault_or_outside_the_document():
    root = SCRATCH / "tiny-root"
    root.mkdir()
    gateway = Gateway("schema", "http://127.0.0.1:8790", SETTINGS)
    gateway.start()
    try:
        gateway.need_template("base")
        command = [python("schema"), HERE / "schema_walk.py", gateway.url, KEY, root]
        done = subprocess.run(command, cwd=SCRATCH, check=False)
        assert done.returncode == 0
    finally:
        gateway.destroy()
