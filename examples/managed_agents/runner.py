"""Runs a conversation's tool calls, inside its sandbox. orchestrator.py starts it, as root."""

import asyncio
import ctypes
import json
import os
import sys

from anthropic import AsyncAnthropic

# An account of its own, as `user` has sudo.
AGENT, WORKDIR = 2000, "/workspace"


def take_variable(name: str) -> str:
    """Also wipes the copy that /proc shows, which gVisor lets any user read."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    start = getenv(name.encode()) - len(f"{name}=")
    value = os.environ.pop(name)
    ctypes.memset(start, 0, len(f"{name}={value}"))
    return value


key = take_variable("ANTHROPIC_ENVIRONMENT_KEY")
item = json.load(sys.stdin)
os.chown(WORKDIR, AGENT, AGENT)
os.environ.update(HOME=WORKDIR, USER="agent", LOGNAME="agent")
os.setgroups([])
os.setgid(AGENT)
# The kernel closes the memory of a process that changed its user, even to that user. So the tools,
# which are this one's children, can read neither the stand-in nor the item.
os.setuid(AGENT)

worker = AsyncAnthropic(auth_token=key).beta.environments.work.worker(workdir=WORKDIR)
asyncio.run(worker.handle_item(environment_key=key, **item))
