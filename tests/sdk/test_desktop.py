"""A real desktop with a browser, through each SDK. SCREENSHOTS=/some/folder keeps its pictures."""

import asyncio
import base64
import io
import os
import socket

import e2b
import e2b_desktop
import httpx
import pytest
import superserve
from mcp import Client
from PIL import Image
from test_mcp import server
from test_network import fetch

from gateway import BACKEND, HERE, until

pytestmark = pytest.mark.large
BLUE, GREEN = (0, 0, 255), (0, 255, 0)
# A screenshot may show the pointer, so colours are read beside it.
SPOT, BESIDE = (500, 560), (450, 500)
# It has more characters that the layout lacks than the keyboard has spare keys.
TEXT = "Hello, Ünïcödé! Съешь же ещё этих мягких французских булок. 你好，世界。"  # noqa: RUF001
BROWSER = "chromium --start-maximized http://127.0.0.1:8000"


@pytest.fixture(autouse=True, scope="module")
def templates(gateway):
    gateway.need_template("e2b-desktop")
    gateway.call("POST", "/templates/desktop/builds", {}, 201)
    until(lambda: gateway.call("GET", "/templates/desktop")["status"] in ("ready", "failed"))
    assert gateway.call("GET", "/templates/desktop")["error_message"] is None


def picture(data, name=None):
    image = Image.open(io.BytesIO(data)).convert("RGB")
    if name and (folder := os.environ.get("SCREENSHOTS")):
        image.save(f"{folder}/{name}.png")
    return image


def serve_page(box):
    box.files.write("/tmp/page.py", (HERE / "page.py").read_text())
    box.commands.run("touch /tmp/received; python3 /tmp/page.py >/dev/null 2>&1 &")
    box.commands.run("until curl -s 127.0.0.1:8000 >/dev/null; do sleep 0.1; done")
    return lambda: box.commands.run("cat /tmp/received").stdout.splitlines()


def test_superserves_desktop_types_clicks_and_keeps_its_windows(gateway):
    gateway.call("PUT", "/pools/desktop", {"min": 1, "max": 1})
    until(lambda: gateway.pool("superserve/desktop")["ready"])
    box = superserve.Sandbox.create(name="desk", from_template="superserve/desktop")
    gateway.call("PUT", "/pools/desktop", {"min": 0, "max": 0})
    desktop = box.desktop
    assert picture(desktop.screenshot().data, "superserve-empty").size == (1280, 800)
    received = serve_page(box)
    box.commands.run(f"{BROWSER} >/dev/null 2>&1 &")
    until(lambda: picture(desktop.screenshot().data).getpixel(BESIDE) == BLUE and received())

    for refused, named in [
        ({"type": "click", "x": 1280, "y": 0}, r"actions\[1\]: \(1280, 0\) is off the screen"),
        ({"type": "press", "key": "Retrun"}, r"actions\[1\].*Retrun"),
    ]:
        with pytest.raises(superserve.SandboxError, match=named):
            desktop.actions([{"type": "write", "text": "never"}, refused])
    desktop.write(TEXT)
    desktop.press("enter")
    picture(desktop.screenshot().data, "superserve-typed")
    assert until(lambda: received()[1:]) == [TEXT]
    click = {"type": "click", "x": SPOT[0], "y": SPOT[1]}
    step = desktop.step([click], settle_ms=2000, wait_for_change=True, quiet_ms=200)
    assert (step.executed, step.changed) == (1, True)
    until(lambda: picture(desktop.screenshot().data, "superserve").getpixel(BESIDE) == GREEN)
    assert until(lambda: received()[2:]) == ["click 500 560"]
    shifted = {"action": "click", "x": 600, "y": 600, "modifiers": ["shift"]}
    gateway.call("POST", f"/sandboxes/{box.id}/desktop/pointer", shifted, 204)
    assert until(lambda: received()[3:]) == ["shift click 600 600"] and received()[0] == "loaded"

    box.pause()
    assert picture(desktop.screenshot().data).getpixel(BESIDE) == GREEN
    [fork] = gateway.call("POST", f"/sandboxes/{box.id}/fork", {}, 201)
    shot = gateway.api.get(f"/sandboxes/{fork['id']}/desktop/screenshot")
    assert (picture(shot.content).getpixel(BESIDE) == GREEN) == (BACKEND != "namespace")

    desktop.scroll(dy=2)
    until(lambda: "scrolled" in received())
    desktop.click(300, 700)
    desktop.double_click(10, 700)
    desktop.middle_click(10, 700)
    desktop.drag((20, 700), (40, 700))
    desktop.right_click(10, 700)
    desktop.move_mouse(0, 0)
    assert box.commands.run("xdotool getmouselocation").stdout.startswith("x:0 y:0 ")
    for size in [(1920, 1083), (800, 600)]:
        desktop.resize(*size)
        assert picture(desktop.screenshot(format="jpeg").data, "resized").size == size


def test_the_viewer_is_private_unless_asked_otherwise(gateway):
    box = superserve.Sandbox.create(name="watched", from_template="desktop")
    url = httpx.URL(box.desktop.get_stream_url())
    assert fetch(url.copy_with(query=None)).status_code == 401
    cookie = fetch(url).headers["Set-Cookie"].split(";")[0]
    assert "noVNC" in fetch(url.copy_with(query=None), Cookie=cookie).text
    with socket.create_connection(("127.0.0.1", url.port)) as connection:
        connection.sendall(
            f"GET /websockify HTTP/1.1\r\nHost: {url.netloc.decode()}\r\nCookie: {cookie}\r\n"
            f"Origin: http://{url.netloc.decode()}\r\n"
            "Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: c2l4dGVlbiBieXRlcyBoZQ==\r\n\r\n".encode()
        )
        assert any(b"RFB 003" in line for line in connection.makefile("rb"))
    viewer = f"/sandboxes/{box.id}/desktop/viewer"
    assert fetch(gateway.call("POST", viewer, {})["url"]).status_code == 302
    public = gateway.call("POST", viewer, {"public": True})["url"]
    assert gateway.call("POST", viewer, {})["url"] == public and "noVNC" in fetch(public).text


def test_e2bs_desktop_starts_its_own(gateway):
    box = e2b_desktop.Sandbox.create(timeout=1800)
    assert box.get_screen_size() == (1024, 768)
    listed = e2b.Sandbox.list(e2b.SandboxQuery(template="desktop")).next_items()
    assert [it.sandbox_id for it in listed] == [box.sandbox_id]
    received = serve_page(box)
    box.open("http://127.0.0.1:8000")
    until(lambda: picture(box.screenshot(), "e2b").getpixel(BESIDE) == BLUE and received())
    # xdotool lends a key to each such character for an instant, so the browser must be at rest.
    rest = {"wait_for_change": True, "settle_ms": 2000, "quiet_ms": 2000}
    gateway.call("POST", f"/sandboxes/{box.sandbox_id}/desktop/step", rest)
    box.write("Hello, ")
    box.write("Привет 你好", delay_in_ms=400)
    box.press("enter")
    assert until(lambda: received()[1:]) == ["Hello, Привет 你好"]
    box.left_click(*SPOT)
    until(lambda: picture(box.screenshot(), "e2b").getpixel(BESIDE) == GREEN)
    assert until(lambda: received()[2:]) == ["click 500 560"]
    assert "Form" in box.get_window_title(box.get_current_window_id())
    native = gateway.api.get(f"/sandboxes/{box.sandbox_id}/desktop/screenshot")
    assert picture(native.content).getpixel(BESIDE) == GREEN
    box.stream.start(require_auth=True)
    assert "noVNC" in fetch(box.stream.get_url().replace("https", "http")).text
    box.stream.stop()


def test_a_model_uses_a_terminal():
    async def main():
        async with Client(server("http", "desktop")) as client:

            async def computer(**arguments):
                result = await client.call_tool("computer", arguments)
                assert not result.is_error, result
                return result.content[1].data

            async def bash(command):
                arguments = {"command": command, "timeout_s": 120}
                return (await client.call_tool("bash", arguments)).content[0].text

            await bash("exo-open --launch TerminalEmulator &>/dev/null &")
            await bash("xdotool search --sync --onlyvisible --class st-256color; sleep 1")
            await computer(action="left_click", coordinate=(300, 200))
            await computer(action="type", text="echo γειά | tee /tmp/typed")
            picture(base64.b64decode(await computer(action="key", text="Return")), "terminal")
            return await bash("until test -s /tmp/typed; do sleep 0.1; done; cat /tmp/typed")

    assert asyncio.run(main()) == "γειά\n"
