"""The real gateway that the suite runs against, and what tests need around it."""

import os
import signal
import subprocess
import time
from pathlib import Path

import httpx
import pytest

SIMMER = os.environ["SIMMER_TEST_BIN"]
BACKEND = os.environ["SIMMER_TEST_BACKEND"]
SCRATCH = Path(os.environ["SIMMER_TEST_DIR"])
TOOLS = Path(os.environ["SIMMER_TEST_TOOLS"])
ROOTS = {
    "base": os.environ["SIMMER_TEST_ROOTFS"],
    "code-interpreter": os.environ["SIMMER_TEST_INTERPRETER_ROOTFS"],
}
if LARGE := os.environ.get("SIMMER_TEST_LARGE"):
    ROOTS |= {"e2b-desktop": f"{LARGE}/desktop-rootfs", "kernels": f"{LARGE}/kernels-rootfs"}
URL, KEY = os.environ["SIMMER_URL"], os.environ["SIMMER_API_KEY"]
HERE = Path(__file__).parent
# Only how long to wait before giving up. No test asserts how long something takes.
PATIENCE = 900 if os.environ.get("SIMMER_TEST_EMULATED") else 300

SETTINGS = """
default_template = "base"
idle_pause = "off"

[templates.base]
min = 2
max = 2
interpreters = []

[templates.base.languages.c]
file = "main.c"
build = "tcc -o main {file} {flags}"
run = "{dir}/main"
version = "tcc -v"

[templates.code-interpreter]
min = 1
max = 1
memory_mib = 1024
interpreters = ["ipython"]

[templates.kernels]
vcpu = 2
memory_mib = 2048

[templates.e2b-desktop]
vcpu = 2
memory_mib = 2048
env = { LANG = "C.UTF-8" }
"""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.03)
    return value


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(environment):
    return TOOLS / environment / "bin/python"


def node():
    path = TOOLS / "node/bin/node"
    if not path.exists():
        pytest.skip("THE JAVASCRIPT SDKS ARE NOT TESTED: put Node 24, or micromamba, on PATH")
    return path


class Gateway:
    def __init__(self, name="gateway", url=URL, settings=SETTINGS):
        self.url, self.data, self.log = url, SCRATCH / name, SCRATCH / f"{name}.log"
        self.config = SCRATCH / f"{name}.toml"
        self.config.write_text(settings)
        self.where = ["--data-dir", self.data, "--config", self.config, "--backend", BACKEND]
        self.api = httpx.Client(base_url=url, headers={"X-API-Key": KEY}, timeout=PATIENCE)

    def start(self):
        (self.data / "url").unlink(missing_ok=True)
        command = [SIMMER, "serve", "--listen", self.url.partition("://")[2], *self.where]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stderr=log)
        until(lambda: (self.data / "url").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.wait(PATIENCE)

    def destroy(self):
        self.stop()
        run(SIMMER, "purge", "--yes", *self.where)

    def call(self, method, path, body=None, status=200):
        reply = self.api.request(method, path, json=body)
        assert reply.status_code == status, reply.text
        return reply.json() if reply.content else None

    def pool(self, template):
        return next((p for p in self.call("GET", "/pools") if p["template"] == template), None)

    def need_template(self, name):
        if not self.pool(name):
            self.call("POST", "/templates/import", {"name": name, "path": ROOTS[name]}, 201)
            # Under emulation, a first start can outlast the SDKs' own timeouts.
            until(lambda: (pool := self.pool(name))["ready"] >= pool["min"])
