"""Serves a self-hosted environment of Claude Managed Agents, with a tenant for each conversation.

    export ANTHROPIC_ENVIRONMENT_ID=… ANTHROPIC_ENVIRONMENT_KEY=… SIMMER_URL=… SIMMER_API_KEY=…
    python3 orchestrator.py TEMPLATE [--drain]

The template needs the `anthropic` package. A tenant can reach only the API. The organisation's API
key is not used at all, and the environment key enters a sandbox only as a stand-in, which the
gateway swaps on the way out. Its test uses a local stand-in for the queue, not Anthropic's service.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from urllib.parse import quote

import httpx
from anthropic import AsyncAnthropic
from anthropic.types.beta.environments import BetaSelfHostedWork

ENVIRONMENT, KEY = os.environ["ANTHROPIC_ENVIRONMENT_ID"], os.environ["ANTHROPIC_ENVIRONMENT_KEY"]
SECRET = "managed-agents"
RUNNER = Path(__file__).with_name("runner.py").read_text()

anthropic = AsyncAnthropic(auth_token=KEY)
simmer = httpx.AsyncClient(
    base_url=os.environ["SIMMER_URL"],
    headers={"X-API-Key": os.environ["SIMMER_API_KEY"]},
    timeout=None,
)


async def store_key() -> None:
    new = {
        "name": SECRET,
        "value": KEY,
        "hosts": [anthropic.base_url.host],
        "auth": {"type": "bearer"},
    }
    reply = await simmer.post("/secrets", json=new)
    if reply.status_code == 409:
        reply = await simmer.patch(f"/secrets/{SECRET}", json={"value": KEY})
    reply.raise_for_status()


async def serve(work: BetaSelfHostedWork, template: str) -> None:
    """Runs one turn of a conversation. Between turns its tenant pauses, and keeps its files."""
    tenant = f"/tenants/{quote(work.data.id, safe='')}"
    settings = {
        "template": template,
        "network": {"allow_out": [anthropic.base_url.host]},
        "secrets": {"ANTHROPIC_ENVIRONMENT_KEY": SECRET},
        "env_vars": {"ANTHROPIC_BASE_URL": str(anthropic.base_url)},
        "auto_delete_seconds": 30 * 86_400,
    }
    # On standard input, which leaves no trace in /proc.
    item = {
        "work_id": work.id,
        "environment_id": work.environment_id,
        "session_id": work.data.id,
        "work_secret": work.secret,
    }
    run = {"language": "python", "code": RUNNER, "stdin": json.dumps(item), "timeout_s": 86_400}
    try:
        (await simmer.put(tenant, json=settings)).raise_for_status()
        result = (await simmer.post(f"{tenant}/exec", json=run)).raise_for_status().json()
        print(f"{work.data.id}: exit code {result['exit_code']}", result["stderr"], flush=True)
    except httpx.HTTPError as error:
        # Its lease runs out, and the queue offers it again.
        print(f"{work.data.id}: {error}", file=sys.stderr)


async def main(template: str, drain: bool) -> None:
    await store_key()
    queue = anthropic.beta.environments.work.poller(
        environment_id=ENVIRONMENT, environment_key=KEY, drain=drain, auto_stop=False
    )
    turns: set[asyncio.Task[None]] = set()
    async for work in queue:
        if work.data.type != "session":
            await anthropic.beta.environments.work.stop(work.id, environment_id=ENVIRONMENT)
            continue
        turn = asyncio.create_task(serve(work, template))
        turns.add(turn)
        turn.add_done_callback(turns.discard)
    await asyncio.gather(*turns)


asyncio.run(main(sys.argv[1], "--drain" in sys.argv))
