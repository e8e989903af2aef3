"""A mock of the internet: one HTTPS server, under every name that the tests use."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from gateway import SCRATCH, run

ADDRESS = "10.9.0.1"
NAMES = ["api.example.test", "other.example.test"]
AUTHORITY = trustme.CA()
AUTHORITY_FILE = SCRATCH / "authority.pem"
AUTHORITY.cert_pem.write_to_path(AUTHORITY_FILE)


def add_host(name, address="127.0.0.1"):
    """`run` has put a copy over /etc/hosts, in a mount namespace."""
    with (SCRATCH / "hosts").open("a") as hosts:
        hosts.write(f"{address} {name}\n")


for name in NAMES:
    add_host(name, ADDRESS)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append(self)
        self.server.answer(self)

    do_POST = do_GET

    def begin(self, media_type="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.end_headers()

    def reply(self, value):
        self.begin()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


class Internet(ThreadingHTTPServer):
    def __init__(self):
        run("ip", "address", "replace", ADDRESS, "dev", "lo")
        super().__init__((ADDRESS, 443), Handler)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        AUTHORITY.issue_cert(*NAMES).configure_cert(tls)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.seen = []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def answer(self, request):
        request.reply(request.headers["Host"])


def reachable(run_command):
    """The mock's names that a sandbox can fetch from."""
    return [name for name in NAMES if name in run_command(f"curl -s https://{name}; true").stdout]
