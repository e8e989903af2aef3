"""Serves a page in a sandbox, and notes in /tmp/received what that page is sent."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = """<!doctype html><meta charset=utf-8><title>Form</title>
<body style="margin: 0; height: 300vh; background: #00f">
<textarea autofocus style="width: 90%; height: 20vh; font-size: 28px"></textarea>
<script>
const tell = (body) => fetch("/", {method: "POST", body});
document.querySelector("textarea").onkeydown = (event) => {
  if (event.key === "Enter") tell(event.target.value);
};
onclick = (event) => {
  document.body.style.background = "#0f0";
  tell(`${event.shiftKey ? "shift " : ""}click ${event.screenX} ${event.screenY}`);
};
onscrollend = () => tell("scrolled");
const viewer = new WebSocket("ws://localhost:6080/websockify");
viewer.onmessage = () => tell("the page has reached the viewer");
viewer.onclose = () => tell("loaded");
</script>"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(PAGE.encode())

    def do_POST(self):
        with open("/tmp/received", "ab") as received:
            received.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\n")
        self.do_GET()


ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
