"""What `simmer env superserve` does to the programs that run under it."""

import shutil
from pathlib import Path

import superserve

from gateway import SIMMER, node, python, run

CREATE = "import superserve; superserve.Sandbox.create(name='x')"


def test_the_users_own_settings_are_kept(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = 'loaded'")
    script = f"""
        export PYTHONPATH={tmp_path} NODE_OPTIONS=--no-warnings
        eval "$("$0" env superserve)"; once=$PYTHONPATH$NODE_OPTIONS; eval "$("$0" env superserve)"
        test "$once" = "$PYTHONPATH$NODE_OPTIONS" || exit
        "$1" -c "import sitecustomize as s; print(s.mine); {CREATE}"; echo "${{NODE_OPTIONS##* }}"
    """
    assert run("sh", "-c", script, SIMMER, python("current")).stdout == "loaded\n--no-warnings\n"


def test_an_unknown_version_is_refused(tmp_path):
    installed = Path(superserve.__file__).parent
    shutil.copytree(installed, tmp_path / "superserve")
    (tmp_path / "superserve-0.12.0.dist-info").mkdir()
    (tmp_path / "superserve-0.12.0.dist-info/METADATA").write_text(
        "Name: superserve\nVersion: 0.12.0"
    )
    assert (
        "its version is 0.12.0"
        in run(python("current"), "-c", CREATE, cwd=tmp_path, check=False).stderr
    )


def test_without_the_preload_no_sandbox_is_made(gateway):
    assert run(python("current"), "-I", "-c", CREATE, check=False).returncode == 1
    assert gateway.call("GET", "/sandboxes") == []


def test_node_refuses_other_ways_to_the_vendor_and_leaves_other_hosts_alone():
    script = """
        require("https").get("https://sandbox.superserve.ai/exec").on("error", async (error) => {
          console.log(error.message);
          console.log((await fetch(new Request(`${process.env.SIMMER_URL}/health`))).status);
          const lookUp = require("util").promisify(require("dns").lookup);
          console.log((await lookUp("localhost", 4)).address);
        });
    """
    refusal, *rest = run(node(), "-e", script).stdout.splitlines()
    assert "Simmer cannot redirect" in refusal and rest == ["200", "127.0.0.1"]
