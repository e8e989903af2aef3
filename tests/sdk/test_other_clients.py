"""The SDKs that cannot run in this process."""

import os
import re

import pytest

from gateway import HERE, TOOLS, node, python, run


@pytest.mark.smoke
def test_older_python_sdks():
    assert run(python("older"), HERE / "older_sdks.py").stdout == "done\n"


@pytest.mark.smoke
@pytest.mark.parametrize("sdk", ["e2b", "superserve"])
def test_javascript(sdk):
    environment = {**os.environ, "NODE_PATH": str(TOOLS / "node/sdk/node_modules")}
    report = run(node(), "--test-reporter=tap", HERE / f"js/{sdk}.js", env=environment).stdout
    assert re.search(r"^# pass [1-9]", report, re.M) and "\n# fail 0\n" in report
