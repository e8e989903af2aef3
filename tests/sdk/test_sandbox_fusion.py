"""SandboxFusion's own client, and verl's."""

import asyncio
import base64
import os
import runpy
import sysconfig

import httpx
import pytest
import sandbox_fusion as fusion

from gateway import PATIENCE, URL


@pytest.fixture
def verl():
    path = f"{sysconfig.get_path('purelib')}/verl/utils/reward_score/sandbox_fusion/utils.py"
    return runpy.run_path(path)


def run_code(**request):
    return fusion.run_code(fusion.RunCodeRequest(**request), max_attempts=1)


@pytest.mark.smoke
def test_its_own_client():
    given = base64.b64encode(b"\xff\x00").decode()
    code = "import shutil; shutil.copy('in/a', 'b[1]'); print(input())"
    files = {"files": {"in/a": given, "none": None}, "fetch_files": ["b[1]", "missing"]}
    done = run_code(language="python", code=code, stdin="hi", **files)
    assert (done.status, done.run_result.stdout, done.files) == ("Success", "hi\n", {"b[1]": given})


def test_each_way_to_fail():
    late = run_code(language="bash", code="echo kept; sleep 600", run_timeout=0.3).run_result
    assert (late.status, late.return_code, late.stdout) == ("TimeLimitExceeded", None, "kept\n")
    request = fusion.RunCodeRequest(language="nodejs", code="process.exit(3)")
    failed = asyncio.run(fusion.run_code_async(request))
    assert (failed.status, failed.run_result.return_code) == ("Failed", 3)
    url = os.environ["SANDBOX_FUSION_URL"]
    broken = httpx.post(url, json={"language": "c", "code": "oops("}, timeout=PATIENCE).json()
    assert (broken["status"], broken["run_result"]) == ("Failed", None)
    assert httpx.post(url, json={"language": "python"}).status_code == 422
    assert "g++" in httpx.post(url, json={"language": "cpp", "code": ""}).json()["detail"]


def test_code_may_hold_its_own_test_data():
    done = run_code(language="python", code=f"print(len('{'x' * 20_000_000}'))")
    assert done.run_result.stdout == "20000000\n"


def test_a_notebook():
    done = fusion.run_jupyter(fusion.RunJupyterRequest(cells=["a = 6", "print(a); a * 7", "b"]))
    _, shown, failed = done.cells
    assert (done.status, shown.stdout, shown.display[0]["text/plain"]) == ("Success", "6\n", "42")
    assert failed.error[0]["ename"] == "NameError"


def test_verl_is_never_refused_though_its_team_has_two_sandboxes(gateway, verl):
    team = gateway.call("POST", "/teams", {"name": "trainer", "max_sandboxes": 2}, 201)
    key = gateway.call("POST", "/keys", {"name": "verl", "team_id": team["id"]}, 201)["key"]
    url = f"{URL.replace('//', f'//any:{key}@')}/sandboxfusion/run_code"
    cases = {"inputs": [str(n) for n in range(64)], "outputs": [str(n * 2) for n in range(64)]}
    cases["outputs"][5] = "wrong"
    results, _ = verl["check_correctness"](url, cases, "print(int(input()) * 2)")
    assert results == [n != 5 for n in range(64)]
    function = {"inputs": ["[1, 2]"], "outputs": ["3"], "fn_name": "total"}
    assert verl["check_correctness"](url, function, "def total(a): return sum(a)")[0] == [True]

    gateway.call("PATCH", f"/teams/{team['id']}", {"max_sandboxes": 0})
    assert httpx.post(url, json={"language": "python", "code": ""}).status_code == 504
