"""Judge0's two clients, and what they leave untried of its protocol."""

import asyncio
import base64
import os

import httpx
import judge0
import pytest
from judge0 import File, Filesystem, Status
from judge0_client import Judge0Client, MultiFileSubmission, SingleFileSubmission

from gateway import KEY, PATIENCE, SIMMER, URL, python, run

BASE = f"{URL}/judge0"


@pytest.fixture
def api():
    return httpx.Client(base_url=BASE, headers={"X-Auth-Token": KEY}, timeout=PATIENCE)


def submit(api, query="", **body):
    return api.post(f"/submissions?wait=true&{query}", json={"language_id": 71, **body})


@pytest.mark.smoke
def test_the_official_sdk_needs_only_the_environment():
    done = judge0.run(source_code="print(input())", stdin="é", expected_output="é")
    assert (done.status, done.stdout) == (Status.ACCEPTED, "é\n")
    assert done.memory > 1000 and 0 <= done.time <= done.wall_time + 0.01


def test_the_official_sdk_runs_cases_and_gets_each_status():
    code = """
        #include <stdio.h>
        #include <stdlib.h>
        int main(int count, char **words) {
            int n; scanf("%d", &n);
            if (n == 1) return 3;
            if (n == 2) abort();
            if (n == 3) *(volatile int *)0 = 1;
            if (n == 4) return n / (n - 4);
            while (n == 5) {}
            while (n == 6) puts("flood");
            printf("%s %d", words[1], N + n);
            return 0;
        }"""
    cases = [(str(n), "a b 17") for n in range(1, 9)]
    options = {
        "compiler_options": "-DN=10",
        "command_line_arguments": "'a b' ;",
        "cpu_time_limit": 1,
    }
    done = judge0.run(source_code=code, language=judge0.C, test_cases=cases, **options)
    assert [it.status.value for it in done] == [11, 10, 7, 9, 5, 8, 3, 4]
    broken = judge0.run(source_code="oops(", language=judge0.C)
    assert broken.status == Status.COMPILATION_ERROR and "main.c" in broken.compile_output


def test_the_official_sdk_sends_files():
    files = Filesystem(content=[File(name="a/data.txt", content="given")])
    code = "import os; print(os.getcwd(), open('a/data.txt').read())"
    assert judge0.run(source_code=code, additional_files=files).stdout == "/box given\n"


def test_a_failed_env_leaves_the_sdk_nowhere_to_send_code(tmp_path):
    script = """eval "$("$0" env judge0)"; "$1" -c 'import judge0; judge0.run(source_code="1")'"""
    env = {"PATH": os.environ["PATH"], "SIMMER_DATA_DIR": tmp_path}
    failed = run("sh", "-c", script, SIMMER, python("current"), env=env, check=False)
    assert failed.returncode == 1 and "no API key" in failed.stderr
    assert "preview version" not in failed.stderr


def test_the_async_client():
    async def use():
        async with Judge0Client(base_url=BASE, auth_token=KEY) as client:

            async def finish(submission):
                token = (await client.create_submission(submission)).token
                while (found := await client.get_submission(token)).status.id < 3:
                    pass
                return found.stdout

            single = SingleFileSubmission(language_id=46, source_code="echo hi")
            files = {"compile": "echo made >/box/made", "run": "cat made"}
            project = MultiFileSubmission(language_id=89, additional_files=files)
            assert (await client.get_workers())[0].available > 0
            return await finish(single), await finish(project)

    assert asyncio.run(use()) == ("hi\n", "made\n")


def test_limits_and_flags(api):
    hog = submit(api, source_code="import time; x = b'x' * (200 << 20); time.sleep(60)").json()
    assert (hog["status"]["id"], hog["message"]) == (11, "Exited with error status 137")
    both = "import sys; print(1, flush=True); print(2, file=sys.stderr, flush=True); print(3)"
    merged = submit(api, source_code=both, redirect_stderr_to_stdout=True, number_of_runs=2).json()
    assert (merged["stdout"], merged["stderr"]) == ("1\n2\n3\n", None)
    for size, status in [(600_000, 3), (1_100_000, 8)]:
        loud = f"import sys; print('x' * {size}); print('y' * 600_000, file=sys.stderr)"
        assert submit(api, source_code=loud).json()["status"]["id"] == status
    assert submit(api, source_code="pass", expected_output="").json()["status"]["id"] == 3
    assert submit(api, source_code="text", language_id=44).json()["status"]["id"] == 14


def test_output_that_is_not_text_needs_base64(api):
    made = submit(api, source_code=r"import os; os.write(1, b'\xff')")
    assert made.status_code == 201 and made.json().keys() == {"token", "error"}
    path = f"/submissions/{made.json()['token']}"
    assert api.get(path).status_code == 400
    shown = api.get(f"{path}?base64_encoded=true&fields=stdout,cpu_time_limit").json()
    assert shown == {"stdout": base64.b64encode(b"\xff").decode(), "cpu_time_limit": "5.0"}
    assert api.get("/submissions?per_page=1&fields=token").json()["submissions"] == [
        {"token": made.json()["token"]}
    ]
    assert api.delete(path).status_code == 200 and api.get(path).status_code == 404


def test_faults_are_named_by_field(api):
    for body, field, cause in [
        ({"language_id": 54}, "language_id", "g++"),
        ({"language_id": 7000}, "language_id", "doesn't exist"),
        ({"source_code": None}, "source_code", "blank"),
        ({"cpu_time_limit": 16}, "cpu_time_limit", "15"),
        ({"compiler_options": "-O"}, "compiler_options", "compiled"),
        ({"additional_files": "AAAA"}, "additional_files", "Zip"),
        ({"callback_url": "http://127.0.0.1:9/"}, "callback_url", "closed address"),
        ({"enable_network": True}, "enable_network", "cannot"),
    ]:
        refused = submit(api, **{"source_code": "1", **body})
        assert refused.status_code == 422 and cause in refused.json()[field][0], refused.text
    batch = {"submissions": [{"language_id": "71", "source_code": "1"}, {}]}
    token, faults = api.post("/submissions/batch", json=batch).json()
    assert "language_id" in faults
    found = api.get(f"/submissions/batch?tokens={token['token']},none").json()["submissions"]
    assert found[0]["token"] == token["token"] and found[1] is None


def test_the_key_is_taken_where_clients_put_it():
    statuses = f"{BASE}/statuses"
    assert len(httpx.get(statuses, params={"X-Auth-Token": KEY}).json()) == 14
    assert httpx.get(statuses, auth=("any", KEY)).status_code == 200
    assert httpx.get(statuses, auth=(KEY, "wrong")).status_code == 401
