import asyncio
import base64
import json
import threading

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox

from gateway import until

# For each language: set a variable, show it, loop for ever, and print one from the environment.
CELLS = {
    "python": (
        "n = 41",
        "print(n + 1)",
        "while True: pass",
        "import os; print(os.getenv('A', ''))",
    ),
    "javascript": (
        "let n = 41",
        "console.log(n + 1)",
        "for (;;);",
        "console.log(process.env.A ?? '')",
    ),
    "bash": ("declare n=41", "echo $((n + 1))", "while :; do sleep 1; done", "echo $A"),
}


def printed(execution):
    assert execution.error is None
    return "".join(execution.logs.stdout).strip()


@pytest.fixture
def plain():
    """On a template that has no IPython."""
    return Sandbox.create("base", envs={"A": "the sandbox's"})


@pytest.mark.smoke
def test_a_pool_member_has_a_kernel_whose_variables_survive_a_pause(gateway, interpreter_template):
    until(lambda: gateway.pool("code-interpreter")["ready"])
    box = Sandbox.create(envs={"A": "set at the claim"}, timeout=3600)
    waiting = box.commands.run("pgrep -f 'A Python kerne[l]'").stdout.strip()
    first = box.run_code("import os; print(os.getpid(), os.environ['A']); get_ipython().kernel")
    assert printed(first) == f"{waiting} set at the claim"
    assert "IPythonKernel" in first.text and first.execution_count == 1
    box.files.write("mine.py", "value = 5")
    box.pause()
    assert box.connect().run_code("import mine; os.getpid(), mine.value").text == f"({waiting}, 5)"


def test_a_plot_comes_with_its_data(interpreter_template):
    box = Sandbox.create()
    box.run_code("import matplotlib.pyplot as plt, numpy as np, datetime as dt")

    def chart(code):
        return box.run_code(f"{code}; plt.show()").results[0].chart

    line = chart("plt.plot(np.arange(2), [3.2e-12, 5], label='a'); plt.xlabel('Time (s)')")
    assert (line.type, line.x_unit) == ("line", "s")
    assert line.elements[0].points == [(0, 3.2e-12), (1, 5)]
    assert [it.value for it in chart("plt.bar(['a', 'b'], [1, 2])").elements] == [1, 2]
    dated = chart("plt.plot([dt.date(2020, 1, 1), dt.date(2020, 1, 2)], [1, np.nan])")
    assert dated.x_scale == "datetime"
    assert chart("plt.imshow([[1, 2]])").type == "unknown"


def test_ipython_shows_rich_results(interpreter_template):
    box = Sandbox.create()
    table = box.run_code("import pandas as pd; pd.DataFrame({'a': [1, None], 2: ['x', 'y']})")
    [result] = table.results
    assert result.data == {"a": [1, None], "2": ["x", "y"]} and "<table" in result.html
    [plot] = box.run_code("import matplotlib.pyplot as plt; plt.plot([1, 3]); plt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG") and not plot.is_main_result
    [saved] = box.run_code("from PIL import Image; Image.new('RGB', (2, 2)).save('a.png')").results
    assert base64.b64decode(saved.png).startswith(b"\x89PNG")
    assert box.run_code("{'a': [1]}").results[0].json == {"a": [1]}
    assert box.run_code("[float('nan'), object]").text == "[nan, object]"
    assert printed(box.run_code("!echo shell\nimport os; os.system('echo child');")).split() in (
        ["shell", "child"],
        ["child", "shell"],
    )
    assert box.run_code("import asyncio; await asyncio.sleep(0, 7)").text == "7"
    many = box.run_code("for n in range(1500): print(n, flush=True)")
    assert printed(many).split() == [str(n) for n in range(1500)]

    errors = []
    box.run_code("def f():\n    1 / 0\nf()", on_error=errors.append)
    assert (errors[0].name, errors[0].value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in errors[0].traceback and "\x1b" not in errors[0].traceback
    with pytest.raises(TimeoutException):
        box.run_code("while True: pass", timeout=0.5)
    assert box.run_code("f.__name__").text == "f"


@pytest.mark.parametrize("language", CELLS)
def test_state_outlasts_an_interrupt_and_a_pause(plain, language):
    keep, show, spin, environment = CELLS[language]
    assert plain.run_code(keep, language).execution_count == 1
    with pytest.raises(TimeoutException):
        plain.run_code(spin, language, timeout=0.3)
    # This waits for the interrupt. A pause that overtook the hang-up would let the cell go on.
    assert printed(plain.run_code(show, language, timeout=60)) == "42"
    plain.pause()
    plain.connect()
    assert printed(plain.run_code(show, language)) == "42"
    assert printed(plain.run_code(environment, language, envs={"A": "é's"})) == "é's"
    assert printed(plain.run_code(environment, language)) == "the sandbox's"


def test_plain_python_has_values_and_tracebacks(plain):
    done = plain.run_code("import sys\nprint('é', end='')\nsys.stderr.write('warn')\n[1, 'a']")
    assert (done.logs.stdout, done.logs.stderr, done.text) == (["é"], ["warn"], "[1, 'a']")
    error = plain.run_code("x = 1\nraise KeyError('k')").error
    assert error.name == "KeyError" and "raise KeyError" in error.traceback
    assert "run_plain" not in error.traceback
    assert plain.run_code("def").error.name == "SyntaxError"
    assert plain.run_code("def f(a: int): pass\nf.__annotations__").text == "{'a': <class 'int'>}"


def test_javascript_awaits_and_reports_errors(plain):
    def run(code):
        return plain.run_code(code, "javascript")

    assert (
        run("const a = await new Promise((done) => setTimeout(done, 1, 2)); ({a})").text
        == "{ a: 2 }"
    )
    assert run("const a = 3n; a").text == "3n"
    assert run("require('path').basename('/a/b')").text == "b"
    assert run("Promise.resolve(4)").results and not run("undefined").results
    assert len(printed(run("console.log('x'.repeat(1e6))"))) == 1_000_000
    error = run("null.x").error
    assert error.name == "TypeError" and "inspector" not in error.traceback
    assert run("let let").error.name == "SyntaxError"


def test_bash_reports_its_status(plain):
    assert plain.run_code("cd /tmp; f() { return 3; }; f", "bash").error.value == "3"
    assert printed(plain.run_code("cat; cat <<E\n$PWD\nE", "bash")) == "/tmp"


def test_contexts_are_separate_and_can_be_restarted_and_removed(plain):
    python, javascript = plain.list_code_contexts()
    plain.restart_code_context(python)
    assert (python.language, plain.run_code("6 * 7", context=javascript).text) == ("python", "42")
    plain.remove_code_context(javascript)
    context = plain.create_code_context(cwd="/tmp")
    plain.run_code("import os; n = 1", context=context)
    assert plain.run_code("n").error.name == "NameError"
    assert plain.run_code("os.getcwd()", context=context).text == "/tmp"
    listed = [(each.id, each.language, each.cwd) for each in plain.list_code_contexts()]
    assert listed[:2] == [(context.id, "python", "/tmp"), ("python", "python", "/home/user")]
    plain.restart_code_context(context)
    assert plain.run_code("n", context=context).error.name == "NameError"
    plain.remove_code_context(context)
    with pytest.raises(NotFoundException):
        plain.run_code("1", context=context)
    with pytest.raises(SandboxException, match="400.*no Jupyter kernel for java"):
        plain.run_code("1", "java")
    with pytest.raises(SandboxException, match="nowhere"):
        plain.create_code_context(cwd="/nowhere")
    assert len(plain.list_code_contexts()) == 2


def test_a_kernel_that_dies_says_why_and_comes_back(plain):
    assert "exit code 3" in plain.run_code("import os; os._exit(3)").error.value
    assert "out of memory" in plain.run_code("b'x' * (1 << 30)").error.value
    assert plain.run_code("1 + 1").text == "2"
    killing = threading.Thread(target=plain.kill)
    with pytest.raises(TimeoutException, match="killed"):
        plain.run_code(
            "print(1, flush=True)\nwhile True: pass",
            on_stdout=lambda _: killing.is_alive() or killing.start(),
        )
    killing.join()


def test_cells_take_turns():
    async def main():
        box = await AsyncSandbox.create("base")
        await box.run_code("import time; n = 0")
        cells = [box.run_code("m = n; time.sleep(0.01); n = m + 1; n") for _ in range(8)]
        return sorted(int(done.text) for done in await asyncio.gather(*cells))

    assert asyncio.run(main()) == list(range(1, 9))


def test_the_native_routes(gateway):
    def cell(code, status=200, **fields):
        return gateway.call("POST", "/tenants/ann/code", {"code": code, **fields}, status)

    gateway.call("GET", "/tenants/ann/contexts", status=404)
    first = cell("n = 6; print('hi'); n * 7")
    assert (first["stdout"], first["error"], first["execution_count"]) == ("hi\n", None, 1)
    assert first["results"] == [{"main": True, "formats": {"text/plain": "42"}}]
    late = cell("while True: pass", timeout_s=0.2)
    assert late["timed_out"] and late["error"]["name"] == "KeyboardInterrupt"
    assert cell("print('x' * 9_000_000)")["truncated"]
    for bad in ({"language": "r"}, {"language": "bash", "context": "python"}, {"stdin": ""}):
        cell("1", 400, **bad)

    stream = gateway.api.post("/tenants/ann/code/stream", json={"code": "print(n)"}).text
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data:")]
    assert events == [
        {"execution_count": 4},
        {"stdout": "6\n"},
        {"finished": True, "timed_out": False},
    ]

    new = {"language": "bash", "user": "user"}
    context = gateway.call("POST", "/tenants/ann/contexts", new, 201)
    assert cell("id -un", context=context["id"])["stdout"] == "user\n"
    assert context in gateway.call("GET", "/tenants/ann/contexts")
    gateway.call("POST", f"/tenants/ann/contexts/{context['id']}/restart", status=204)
    gateway.call("DELETE", f"/tenants/ann/contexts/{context['id']}", status=204)
    cell("1", 404, context=context["id"])

    deaf = "import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass"
    assert "would not stop" in cell(deaf, timeout_s=0.2)["error"]["value"]


def test_no_value_is_rounded_and_a_string_loses_its_quotes(interpreter_template):
    box = Sandbox.create()
    frame = "import pandas; pandas.DataFrame({'p': [3.2e-12, 1 / 3], 'n': [2**80, 2**53 + 1]})"
    assert box.run_code(frame).results[0].data == {"p": [3.2e-12, 1 / 3], "n": [2**80, 2**53 + 1]}
    assert box.run_code("[2**80 + 1]").results[0].json == [2**80 + 1]
    for language in ["python", "javascript"]:
        assert box.run_code("'hi'", language=language).text == "hi"


@pytest.mark.linux("extended attributes")
def test_an_attribute_that_is_set_inside_is_metadata(plain):
    plain.files.write("note", "")
    plain.run_code("import os; os.setxattr('/home/user/note', 'user.e2b.author', b'me')")
    assert plain.files.get_info("note").metadata == {"author": "me"}
