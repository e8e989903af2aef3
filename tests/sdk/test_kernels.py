"""Cells in TypeScript, R and Java, on the packages of the template `code-interpreter`."""

import base64

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox
from test_interpreter import printed

pytestmark = pytest.mark.large
# For each language: set a variable, show it, fail, wait long, and print one from the environment.
CELLS = {
    "ts": (
        "const n: number = 41",
        "console.log(n + 1)",
        "throw new Error('on purpose')",
        "for (;;);",
        "console.log(process.env.A)",
    ),
    "r": ("n <- 41", "cat(n + 1)", "stop('on purpose')", "Sys.sleep(999)", "cat(Sys.getenv('A'))"),
    "java": (
        "int n = 41;",
        "System.out.println(n + 1);",
        'throw new Error("on purpose");',
        "Thread.sleep(999999);",
        'System.out.println(System.getProperty("A"));',
    ),
}


@pytest.fixture
def box(gateway):
    gateway.need_template("kernels")
    return Sandbox.create("kernels", timeout=1800)


@pytest.mark.parametrize("language", CELLS)
def test_state_outlasts_an_error_an_interrupt_and_a_pause(box, language):
    keep, show, fail, wait, environment = CELLS[language]
    context = box.create_code_context(language=language)
    assert box.run_code(keep, context=context).error is None
    assert "on purpose" in box.run_code(fail, context=context).error.to_json()
    with pytest.raises(TimeoutException):
        box.run_code(wait, context=context, timeout=3)
    assert printed(box.run_code(show, context=context)) == "42"
    box.pause()
    assert printed(box.connect().run_code(show, context=context)) == "42"
    assert printed(box.run_code(environment, context=context, envs={"A": 'a "b"'})) == 'a "b"'


def test_r_plots(box):
    [plot] = box.run_code("plot(1:3)", "r").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
