"""A Python kernel. agent/src/exec/kernels/driver.rs describes the channel, descriptor 3.

With ipykernel installed, that runs on the main thread, and a second thread is its client.
Without, cells run in a plain namespace. For another language, this is the client of that one's
Jupyter kernel. Arguments: the language or `ipython`, then modules to import.
"""

from __future__ import annotations

import sys

# A user's file must not stand in for a module that the kernel imports. Cells get this entry back.
sys.path[:] = filter(None, sys.path)
# ruff: noqa: E402

import ast
import functools
import importlib
import importlib.util
import json
import linecache
import os
import re
import signal
import tempfile
import threading
import time
import traceback
import types
from typing import Any, Iterator

CHANNEL = 3
LARGEST_EVENT = 30 << 20
LARGEST_TABLE = 100_000
TABLE = "application/vnd.simmer.table+json"
COLOUR = r"\x1b\[[0-9;]*m"
CHART = "application/vnd.e2b.chart+json"
# How each language sets a variable, and unsets one. Java can change only its properties.
VARIABLES = {
    "typescript": ("void (process.env[{}] = {});", "void delete process.env[{}];"),
    "r": ("invisible(Sys.setenv({} = {}))", "invisible(Sys.unsetenv({}))"),
    "java": ("System.setProperty({}, {});", "System.clearProperty({});"),
}


def write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def tell(kind: str, **fields: object) -> None:
    try:
        line = json.dumps({kind: fields}, ensure_ascii=False, allow_nan=False).encode(
            errors="replace"
        )
        if len(line) > LARGEST_EVENT:
            raise ValueError("it is larger than 30 MiB")
    except ValueError as error:
        return tell(
            "raised", name="ResultLost", value=f"cannot send a result: {error}", traceback=""
        )
    write(CHANNEL, line + b"\n")


def cells() -> Iterator[str]:
    """Yields each cell's code with its variables set, and ends the cell when resumed."""
    write(CHANNEL, b"R")
    unread, code_is_next = b"", False
    for chunk in iter(lambda: os.read(CHANNEL, 1 << 20), b""):
        *fields, unread = (unread + chunk).split(b"\0")
        for field in fields:
            name, is_set, value = field.partition(b"=")
            if code_is_next:
                yield field.decode()
                write(CHANNEL, b"\n")
            elif is_set:
                os.environb[name] = value
            elif name:
                os.environb.pop(name, None)
            code_is_next = not code_is_next and not field


def run_plain(code: str, name: str, variables: dict[str, Any]) -> None:
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    tree: Any = compile(code, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec", dont_inherit=True), variables)
    value = last and eval(compile(ast.Expression(last.value), name, "eval"), variables)
    if value is not None:
        tell("shown", main=True, formats={"text/plain": repr(value)})


def serve_plain() -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    signal.signal(signal.SIGINT, lambda *_: None)
    for number, code in enumerate(cells(), 1):
        idle = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            try:
                run_plain(code, f"<cell {number}>", vars(main))
            finally:
                signal.signal(signal.SIGINT, idle)
        except BaseException as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals is globals():
                frames = frames.tb_next
            lines = traceback.format_exception(type(error), error, frames)
            tell("raised", name=type(error).__name__, value=str(error), traceback="".join(lines))
        sys.stdout.flush()
        sys.stderr.flush()


def as_table(value: Any) -> object:
    """A pandas frame's columns, by name."""
    pandas = sys.modules.get("pandas")
    if not pandas or not isinstance(value, pandas.DataFrame) or value.size > LARGEST_TABLE:
        return None

    def exact(cell: Any) -> object:
        if pandas.api.types.is_scalar(cell) and pandas.isna(cell):
            return None
        if hasattr(cell, "isoformat"):
            return cell.isoformat()
        known = as_json(cell.tolist() if hasattr(cell, "tolist") else cell)
        # JSON has no number for an infinity or a decimal.
        return str(cell) if known is None else known

    return {str(name): [exact(cell) for cell in column.tolist()] for name, column in value.items()}


def as_chart(value: Any) -> object:
    """The data that a matplotlib figure shows."""
    figures = sys.modules.get("matplotlib.figure")
    if not figures or not isinstance(value, figures.Figure):
        return None
    try:
        chart = importlib.import_module("e2b_charts").chart_figure_to_chart(value)
        return json.loads(
            json.dumps(chart.model_dump(), default=plain), parse_constant=lambda _: None
        )
    except Exception:
        # The library is missing, or cannot read this kind of figure. The picture is still shown.
        return None


def plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None


def relay(message: dict[str, Any]) -> None:
    kind, content = message["msg_type"], message["content"]
    if kind == "stream":
        write(1 if content["name"] == "stdout" else 2, content["text"].encode(errors="replace"))
    elif kind in ("execute_result", "display_data", "update_display_data"):
        tell("shown", main=kind == "execute_result", formats=content["data"])
    elif kind == "error":
        lines = re.sub(COLOUR, "", "\n".join(content["traceback"]))
        tell("raised", name=content["ename"], value=content["evalue"], traceback=lines)


def be_client(connection_file: str) -> None:
    client = importlib.import_module("jupyter_client").BlockingKernelClient()
    client.load_connection_file(connection_file)
    # With a limit, a slow reader would lose output.
    client.context.setsockopt(importlib.import_module("zmq").RCVHWM, 0)
    client.start_channels(stdin=False, hb=False, control=False)
    client.wait_for_ready()
    for code in cells():
        client.execute_interactive(code, output_hook=relay, allow_stdin=False, stop_on_error=False)


def show_saved_images() -> None:
    """Has PIL show what it saves to a named file, in the cells that ask for that."""
    kind = importlib.import_module("PIL.Image").Image
    display, save = importlib.import_module("IPython.display").display, kind.save

    @functools.wraps(save)
    def save_and_show(image: object, fp: object, *rest: object, **options: object) -> None:
        save(image, fp, *rest, **options)
        if isinstance(fp, (str, os.PathLike)) and os.environ.get("SIMMER_SHOW_SAVED_IMAGES") == "1":
            display(image)

    kind.save = save_and_show


def serve_ipython(preload: list[str]) -> None:
    folder = tempfile.mkdtemp(prefix=".kernel-")
    app = importlib.import_module("ipykernel.kernelapp").IPKernelApp.instance(
        transport="ipc",
        ip=f"{folder}/socket",
        connection_file=f"{folder}/connection.json",
        # What child processes print goes straight to the agent.
        capture_fd_output=False,
        log_level="CRITICAL",
    )
    app.log_connection_info = lambda: None
    app.initialize(["--HistoryManager.hist_file=:memory:"])
    formats = app.shell.display_formatter
    base = importlib.import_module("IPython.core.formatters").BaseFormatter
    for media_type, convert in ((TABLE, as_table), (CHART, as_chart)):
        formatter = base(parent=formats, format_type=media_type, print_method="_repr_simmer_")
        formatter._return_type = dict
        formatter.for_type(object, convert)
        formats.formatters[media_type] = formatter
    for kind in (dict, list):
        formats.formatters["application/json"].for_type(kind, as_json)
    if importlib.util.find_spec("PIL"):
        show_saved_images()
    for module in preload:
        importlib.import_module(module)

    def client() -> None:
        try:
            be_client(app.abs_connection_file)
        except BaseException:
            write(2, traceback.format_exc().encode())
        os._exit(1)

    threading.Thread(target=client, daemon=True).start()
    app.start()


def start_jupyter_kernel(language: str) -> Any:
    if importlib.util.find_spec("jupyter_client"):
        jupyter = importlib.import_module("jupyter_client")
        for name, found in sorted(jupyter.kernelspec.KernelSpecManager().get_all_specs().items()):
            if found["spec"]["language"].lower() == language:
                manager = jupyter.KernelManager(kernel_name=name)
                manager.start_kernel()
                return manager
    sys.exit(f"the template has no Jupyter kernel for {language}")


def run_cell(execute: Any, code: str) -> None:
    """Reports a failure even if the kernel only prints it, as tslab does."""
    has_raised, printed = False, ""

    def watch(message: dict[str, Any]) -> None:
        nonlocal has_raised, printed
        has_raised |= message["msg_type"] == "error"
        if message["msg_type"] == "stream" and message["content"]["name"] == "stderr":
            printed = (printed + message["content"]["text"])[-65536:]
        relay(message)

    if execute(code, output_hook=watch) == "error" and not has_raised:
        lines = re.sub(COLOUR, "", printed).strip()
        thrown = re.findall(r"^(\w*Error): (.*)", lines, re.MULTILINE)
        name, value = thrown[-1] if thrown else ("Error", lines.partition("\n")[0])
        tell("raised", name=name, value=value, traceback=lines)


def serve_other(language: str) -> None:
    manager, (setting, unsetting) = start_jupyter_kernel(language), VARIABLES[language]
    process, client, known = manager.provisioner.process, manager.blocking_client(), {**os.environ}
    threading.Thread(target=lambda: os._exit(process.wait() % 256), daemon=True).start()
    client.context.setsockopt(importlib.import_module("zmq").RCVHWM, 0)
    client.start_channels(stdin=False, hb=False, control=False)
    client.wait_for_ready()
    quote, is_busy = functools.partial(json.dumps, ensure_ascii=False), threading.Event()

    def execute(code: str, **options: object) -> str:
        """Gives the status. For 0.2 s after a failure, tslab refuses to run cells."""
        while True:
            reply = client.execute_interactive(
                code, allow_stdin=False, stop_on_error=False, **options
            )
            if reply["content"]["status"] != "abort" or language != "typescript":
                return str(reply["content"]["status"])
            time.sleep(0.05)

    def interrupt(*_: object) -> None:
        # The handler runs inside the client's loop. An idle kernel may die of the signal.
        if is_busy.is_set():
            threading.Thread(target=manager.interrupt_kernel, daemon=True).start()

    signal.signal(signal.SIGINT, interrupt)
    for code in cells():
        changes = [setting.format(*map(quote, it)) for it in os.environ.items() - known.items()]
        changes += [unsetting.format(quote(name)) for name in known.keys() - os.environ.keys()]
        known = {**os.environ}
        if changes:
            execute("\n".join(changes), output_hook=lambda _: None, store_history=False)
        is_busy.set()
        run_cell(execute, code)
        is_busy.clear()


def start() -> None:
    os.set_inheritable(CHANNEL, False)
    wanted, preload, sys.argv[1:] = sys.argv[1], sys.argv[2:], []
    if wanted in VARIABLES:
        serve_other(wanted)
    elif wanted == "ipython" or importlib.util.find_spec("ipykernel"):
        serve_ipython(preload)
    else:
        sys.path.insert(0, "")
        serve_plain()


start()
