"""Runs a file as `python3 FILE` would. agent/src/exec/launch.rs describes the arguments.

Only modules that every interpreter has at its start are imported besides those that are asked
for, and everything stays local to `main`.

A zygote's source is `zygote.py` followed by this file. It stops after the imports, and each of its
children carries on from there.
"""


def main() -> None:
    import _io
    import _signal
    import _thread
    import _weakref
    import atexit
    import builtins
    import gc
    import os
    import sys

    # A program that prints more lines than this gets buffered output, unless somebody is watching.
    prompt_lines = 64
    modules = sys.modules
    stdout, stderr = sys.stdout, sys.stderr
    has_script_folder = sys.path[0] == ""
    mode, *given = sys.argv[1:]
    arguments = given[2:] if mode == "run" else []
    del sys.argv[1:]
    at_start = set(modules)
    for name in given if mode != "run" else []:
        __import__(name)
    has_ssl = "_ssl" in modules
    has_generators = has_ssl or not modules.keys().isdisjoint(["random", "numpy.random", "torch"])
    preloaded = {name.partition(".")[0] for name in modules if name not in at_start}

    def name_program(path: str) -> "dict[str, object]":
        """Returns the variables that its module starts with."""
        sys.argv, sys.orig_argv = [path], ["python3", path]
        if has_script_folder:
            sys.path[0] = os.getcwd()
            sys.path_importer_cache.pop(sys.path[0], None)
        loader = modules["_frozen_importlib_external"].SourceFileLoader("__main__", path)
        return dict(__loader__=loader, __builtins__=builtins, __file__=path, __cached__=None)

    def new_main(variables: "dict[str, object]") -> "dict[str, object]":
        module = modules["__main__"] = type(sys)("__main__")
        module.__dict__.update({"__annotations__": {}, **variables})
        return module.__dict__

    def flush_files() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for item in [*gc.get_objects(), stdout, stderr]:
            if issubclass(type(item), _io._IOBase) and not item.closed:
                item.flush()

    def flush_and_die(*_: object) -> None:
        try:
            stdout.flush()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os.kill(os.getpid(), _signal.SIGKILL)

    def count_line(buffer=stdout.buffer, flush=stdout.buffer.flush) -> None:  # type: ignore[no-untyped-def]
        nonlocal prompt_lines
        flush()
        prompt_lines -= 1
        if prompt_lines == 0:
            del buffer.flush
            if stdout.buffer is buffer:
                stdout.reconfigure(line_buffering=False)  # type: ignore[union-attr]

    def rehearse() -> None:
        """Lets the request find the compiler's and the printer's pages mapped."""
        code = "import sys\nfor n in range(2): print(f'{n + 1}'[:0], end='', flush=True)"
        exec(compile(code, "", "exec"), new_main({}))
        flush_files()

    def await_request() -> "list[bytes]":
        os.write(3, b"R")
        request = os.read(3, 400)
        while request[-2:] != b"\0\0":
            request += os.read(3, 1 << 20) or os._exit(0)
        path, flags, folder, *entries = request[:-2].split(b"\0")
        os.chdir(folder)
        for entry in entries:
            key, _, value = entry.partition(b"=")
            if key:
                os.environb[key] = value
            else:
                arguments.append(os.fsdecode(value))
        if flags[:1] == b"i":
            os.dup2(4, 0)
            # The old one knows that it cannot seek.
            old = sys.stdin
            new = open(0, encoding=old.encoding, errors=old.errors, newline="\n", closefd=False)
            new.buffer.raw.name = "<stdin>"  # type: ignore[attr-defined]
            sys.stdin = sys.__stdin__ = new  # type: ignore[misc]
        # A high number leaves the program the descriptors that it would otherwise get.
        os.dup2(3, 255, inheritable=False)
        os.closerange(3, 5)

        # A file here would have been imported in place of a module that we hold.
        is_shadowed = preloaded and any(n.partition(".")[0] in preloaded for n in os.listdir())
        # A module that we hold may have read the old authorities.
        is_stale = has_ssl and any(v.startswith(b"SSL_CERT_FILE=") for v in entries)
        if is_shadowed or is_stale:
            with open("/proc/self/cmdline", "rb") as file:
                driver = file.read().split(b"\0")[:3]
            os.execv(sys.executable, [*driver, b"run", path, flags, *map(os.fsencode, arguments)])

        if has_generators:
            reseed()
        return [path, flags]

    def reseed() -> None:
        """Clones of one snapshot or zygote would otherwise draw the same numbers."""
        if "random" in modules:
            modules["random"].seed()
        if "numpy.random" in modules:
            modules["numpy.random"].seed(memoryview(os.urandom(16)).cast("I").tolist())
        if "torch" in modules:
            modules["torch"].default_generator.seed()
        if has_ssl:
            modules["_ssl"].RAND_add(os.urandom(32), 32.0)

    # Each object that a zygote's child touches costs it a page, so all that can be is done ahead.
    stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # The agent sends this when the time is up.
    _signal.signal(16, flush_and_die)
    if mode != "run":
        rehearse()
        gc.collect()
    gc.freeze()
    path = given[0] if mode == "run" else f"{os.getcwd()}/.simmer-code-1.py"
    expected, variables = os.fsencode(path), name_program(path)
    stdout.buffer.flush = count_line  # type: ignore[method-assign]
    if mode == "zygote" and globals()["fork_into_sandboxes"]():
        rehearse()
    file, flags = [expected, given[1].encode()] if mode == "run" else await_request()
    if file != expected:
        path = os.fsdecode(file)
        variables = name_program(path)
    if arguments:
        sys.argv += arguments
        sys.orig_argv += arguments
    scope = new_main(variables)
    channel = None if mode == "run" else os.fstat(255).st_ino
    if flags[-1:] == b"w":
        del stdout.buffer.flush
    known, pid, threads = len(modules), os.getpid(), _thread._count()
    source = os.open(file, 0)
    code = os.pread(source, os.lseek(source, 0, 2), 0).decode()
    os.close(source)

    failure = None
    try:
        exec(compile(code, path, "exec"), scope)
    except SystemExit:
        raise
    except BaseException as error:
        failure = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    if failure is not None:
        report = (type(failure), failure, failure.__traceback__)
        sys.last_type, sys.last_value, sys.last_traceback = report
        sys.excepthook(*report)
        raise SystemExit(130 if isinstance(failure, KeyboardInterrupt) else 1)

    # Finalising takes longer than most programs, so do only its visible part. New modules,
    # threads and forks can need more than that, and get the interpreter's own.
    if len(modules) != known or _thread._count() != threads or os.getpid() != pid:
        return
    try:
        if "threading" in modules:
            modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        flush_files()
        scope["__witness__"] = set()
        witness = _weakref.ref(scope["__witness__"])
        del scope, modules["__main__"]
        gc.collect()
        if witness() is not None:
            return  # A module still refers to the program's globals.
        flush_files()
        if "ctypes" in modules:
            modules["ctypes"].pythonapi.fflush(None)
        if channel is not None and os.fstat(255).st_ino == channel:
            os.closerange(3, 255)
            os.closerange(256, 65536)
            os.write(255, b"X")
            os.read(255, 1)
    except Exception:
        return
    os._exit(0)


main()
