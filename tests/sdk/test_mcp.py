import asyncio
import base64
import os

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from gateway import KEY, SIMMER, URL

TENANT = "a/b c"


def server(transport, template="base", key=KEY):
    if transport == "stdio":
        arguments = ["mcp", "--tenant", TENANT, "--template", template]
        environment = {**os.environ, "SIMMER_API_KEY": key}
        return StdioServerParameters(command=SIMMER, args=arguments, env=environment)
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=None)
    return streamable_http_client(
        f"{URL}/tenants/a%2Fb%20c/mcp?template={template}", http_client=http
    )


async def use_every_tool(client):
    async def call(tool, fails=False, **arguments):
        result = await client.call_tool(tool, arguments)
        assert result.is_error == fails, result
        return result.content[0].text

    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert list(tools) == ["bash", "read", "write", "edit", "glob", "grep", "run_code", "computer"]
    assert tools["edit"].input_schema["required"] == ["path", "old_string", "new_string"]

    await call("write", path="src/a b.py", content="one\r\ntwo\r\ntwo\r\n")
    assert "2 times" in await call("edit", True, path="src/a b.py", old_string="two", new_string="")
    await call("edit", path="src/a b.py", old_string="one\ntwo", new_string="é\n-2")
    assert await call("read", path="src/a b.py", limit=2) == "1\té\n2\t-2\n[more from line 3]"
    assert await call("read", path="/home/user/src/a b.py", offset=3) == "3\ttwo\n"
    assert await call("glob", pattern="**/*.py") == "/home/user/src/a b.py\n"
    assert await call("glob", pattern="*/a b.{js,py}") == "/home/user/src/a b.py\n"
    assert await call("grep", pattern="-2", glob="**/*.{js,py}") == "./src/a b.py:2:-2\r\n"
    assert "as path" in await call("grep", True, pattern="-2", glob="src/*.py")
    assert await call("glob", pattern="$(touch ran)*") == "no matches"
    assert await call("grep", pattern="-[0-9]", glob="*.py") == "./src/a b.py:2:-2\r\n"
    assert await call("grep", pattern="TWO", path="src") == "no matches"
    assert await call("bash", True, command="ls; echo no >&2; exit 3") == "src\nno\n[exit code 3]"
    assert await call("bash", True, command="sleep 999", timeout_s=0.1) == "[timed out]"
    await call("run_code", code="n = 41")
    assert await call("run_code", code="print('a'); n + 1") == "a\n42"
    assert "NameError" in await call("run_code", True, code="m")
    assert "nowhere" in await call("read", True, path="nowhere")
    assert "colour" in await call("bash", True, command="true", colour="red")


@pytest.mark.parametrize(
    "transport, mode",
    [
        pytest.param("stdio", "auto", marks=pytest.mark.smoke),
        ("stdio", "legacy"),
        ("http", "auto"),
        ("http", "legacy"),
    ],
)
def test_the_tools_work_in_one_tenant(gateway, transport, mode):
    async def main():
        async with Client(server(transport), mode=mode) as client:
            await use_every_tool(client)

    asyncio.run(main())
    assert [tenant["key"] for tenant in gateway.call("GET", "/tenants")["tenants"]] == [TENANT]


def test_images_come_back_as_images(interpreter_template):
    code = "from PIL import Image; image = Image.new('RGB', (2, 2)); image.save('dot.png'); image"

    async def main():
        async with Client(server("stdio", "code-interpreter")) as client:
            shown = await client.call_tool("run_code", {"code": code})
            read = await client.call_tool("read", {"path": "dot.png"})
            return shown.content[-1], read.content[0]

    for image in asyncio.run(main()):
        assert image.mime_type == "image/png" and base64.b64decode(image.data)[1:4] == b"PNG"


def test_a_wrong_key_runs_nothing(gateway):
    async def main():
        async with Client(server("stdio", key="wrong")) as client:
            return await client.call_tool("bash", {"command": "true"})

    result = asyncio.run(main())
    assert result.is_error and "key is wrong" in result.content[0].text
    assert gateway.call("GET", "/sandboxes") == []
