"""The sandboxes of OpenAI's Agents SDK, on Simmer through that SDK's own E2B backend.

    pip install 'openai-agents[e2b]'
    eval "$(simmer env e2b)" && python3 openai_agents.py

It drives a session directly, so it needs no model. An agent gets the same client and options as
`RunConfig(sandbox=SandboxRunConfig(client=client, options=options))`.
"""

import asyncio
import io
import tempfile
from pathlib import Path

from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox.session import SandboxSession
from agents.sandbox.snapshot import LocalSnapshotSpec
from e2b import AsyncSandbox


async def shell(session: SandboxSession, command: str) -> str:
    return str((await session.exec(command)).stdout.decode().strip())


async def main(saved_workspaces: Path) -> None:
    client = E2BSandboxClient()
    options = E2BSandboxClientOptions(sandbox_type="e2b", pause_on_exit=True)
    snapshot = LocalSnapshotSpec(base_path=saved_workspaces)

    # Leaving the block saves the workspace, and pauses the sandbox.
    async with await client.create(options=options, snapshot=snapshot) as session:
        await session.write(Path("plan.txt"), io.BytesIO(b"one step"))
        await shell(session, "wc -w <plan.txt >count.txt; sleep 600 &>/dev/null &")
        print("words:", (await session.read(Path("count.txt"))).read().decode().strip())
    stored = client.serialize_session_state(session.state)
    sandbox_id = str(stored["sandbox_id"])
    print("on exit:", (await AsyncSandbox.get_info(sandbox_id)).state.value)

    async with await client.resume(client.deserialize_session_state(stored)) as session:
        print("resumed:", await shell(session, "pgrep -c sleep"), "process")
    stored = client.serialize_session_state(session.state)

    # With its sandbox gone, a session starts in a new one, from the saved workspace.
    await AsyncSandbox.kill(sandbox_id)
    async with await client.resume(client.deserialize_session_state(stored)) as session:
        print("started anew:", await shell(session, "pgrep -c sleep"), "processes")
        print("restored:", await shell(session, "cat plan.txt"))
    await AsyncSandbox.kill(str(client.serialize_session_state(session.state)["sandbox_id"]))


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(Path(folder)))
