"""Keeps docs/compatibility.md in step with the installed SDKs and with this suite."""

import inspect
import re

import e2b
import e2b_code_interpreter
import pytest
import superserve
from e2b.sandbox_sync.commands.command import Commands
from e2b.sandbox_sync.commands.pty import Pty
from e2b.sandbox_sync.filesystem.filesystem import Filesystem

from gateway import HERE

PAGE = (HERE.parents[1] / "docs/compatibility.md").read_text()
TESTS = "".join(path.read_text() for path in HERE.glob("test_*.py"))


def methods(kind, less=object):
    names = set(dir(kind)) - set(dir(less))
    return {name for name in names if name[0] != "_" and inspect.isroutine(getattr(kind, name))}


SECTIONS = {
    **{("E2B", kind.__name__): methods(kind) for kind in (Commands, Pty, Filesystem, e2b.Git)},
    **{("E2B", kind.__name__): methods(kind) for kind in (e2b.CommandHandle, e2b.WatchHandle)},
    **{("E2B", kind.__name__): methods(kind) for kind in (e2b.Sandbox, e2b.Secret, e2b.Volume)},
    ("E2B", "Template"): methods(e2b.Template, e2b.TemplateBase),
    ("E2B", "Code interpreter"): methods(e2b_code_interpreter.Sandbox, e2b.Sandbox),
    ("Superserve", "Commands"): methods(superserve.commands.Commands),
    ("Superserve", "Files"): methods(superserve.files.Files),
    **{
        ("Superserve", name): methods(getattr(superserve, name))
        for name in ("Sandbox", "Snapshot", "Template", "Secret", "Provider", "Desktop")
    },
}


@pytest.mark.parametrize("sdk, heading", SECTIONS)
def test_every_method_is_listed_and_those_that_are_offered_are_called(sdk, heading):
    section = PAGE.split(f"\n## {sdk}\n")[1].split(f"\n### {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| (`.*?) \| (Works|Differs|Not offered) \|", section, re.M)
    listed = {name: verdict for names, verdict in rows for name in re.findall(r"`(\w+)`", names)}
    assert set(listed) == SECTIONS[sdk, heading]
    offered = [name for name, verdict in listed.items() if verdict != "Not offered"]
    assert [name for name in offered if not re.search(rf"\.{name}\b", TESTS)] == []
