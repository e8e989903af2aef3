"""Run by test_other_clients.py in the environment that has the older SDKs."""

from importlib.metadata import version

import e2b
import superserve

assert (version("superserve"), version("e2b")) == ("0.7.3", "2.31.0")

served = superserve.Sandbox.create(name="old", env_vars={"A": "a"})
served.pause()
assert [found.status for found in superserve.Sandbox.list()] == ["paused"]
served.files.write("/tmp/note", "woken")
pieces = []
served.commands.run("cat /tmp/note", on_stdout=pieces.append)
assert pieces == [served.files.read_text("/tmp/note")] == ["woken"]
assert superserve.Sandbox.connect(served.id).commands.run("echo $A").stdout == "a\n"
served.kill()

box = e2b.Sandbox.create()
box.files.write("note", "kept")
box.pause()
assert e2b.Sandbox.connect(box.sandbox_id).commands.run("cat note").stdout == "kept"
assert "note" in [entry.name for entry in box.files.list(".")]
assert box.kill() and not box.is_running()
print("done")
