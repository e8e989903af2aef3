"""Waits for code on descriptor 3, then runs it as `python3 -c` would.

The arguments name modules to import first. Only modules that every interpreter has at its
start are imported besides, and everything stays local to `main`.

A zygote's source is `zygote.py` followed by this file. It stops after the imports, and each of its
children carries on from there.
"""


def main() -> None:
    import _io
    import _thread
    import _weakref
    import atexit
    import gc
    import os
    import sys

    modules = sys.modules
    streams = [sys.stdout, sys.stderr]
    preload = sys.argv[1:]
    del sys.argv[1:]
    at_start = set(modules)
    for name in preload:
        __import__(name)
    preloaded = {name.partition(".")[0] for name in modules if name not in at_start}

    def new_main() -> "dict[str, object]":
        module = type(sys)("__main__")
        module.__loader__ = modules["__main__"].__loader__
        vars(module).update(__annotations__={}, __builtins__=modules["builtins"])
        modules["__main__"] = module
        return vars(module)

    def flush_files() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for item in [*gc.get_objects(), *streams]:
            if issubclass(type(item), _io._IOBase) and not item.closed:
                item.flush()

    def receive(length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            data += os.read(channel, length - len(data)) or os._exit(0)
        return bytes(data)

    def rehearse() -> None:
        """Lets the request find the compiler's and the printer's pages mapped."""
        exec("import sys\nfor n in range(2): print(f'{n + 1}'[:0], end='', flush=True)", new_main())
        flush_files()

    rehearse()
    gc.collect()
    gc.freeze()
    fork_into_sandboxes = globals().get("fork_into_sandboxes")
    if fork_into_sandboxes and fork_into_sandboxes():
        rehearse()

    # A high number leaves the program the descriptors that it would otherwise get.
    channel = os.dup2(3, 255, inheritable=False)
    os.close(3)
    identity = os.fstat(channel).st_ino
    scope = new_main()
    known, pid, threads = len(modules), os.getpid(), _thread._count()
    os.write(channel, b"R")

    settings, _, source = receive(int(receive(8))).partition(b"\0\0")
    folder, *variables = settings.split(b"\0")
    code = source.decode()
    os.chdir(folder)
    for variable in variables:
        key, _, value = variable.partition(b"=")
        os.environb[key] = value
    # A file here would have been imported in place of a module that we hold.
    is_shadowed = bool(preloaded) and any(n.partition(".")[0] in preloaded for n in os.listdir())
    # A module that we hold may have read the old authorities.
    is_stale = "_ssl" in modules and any(v.startswith(b"SSL_CERT_FILE=") for v in variables)
    if is_shadowed or is_stale:
        os.execv(sys.executable, ["python3", "-c", code])
    sys.orig_argv = ["python3", "-c", code]
    sys.path_importer_cache.pop(os.getcwd(), None)

    # Clones of one snapshot or zygote would otherwise draw the same numbers.
    if "random" in modules:
        modules["random"].seed()
    if "numpy.random" in modules:
        modules["numpy.random"].seed(memoryview(os.urandom(16)).cast("I").tolist())
    if "torch" in modules:
        modules["torch"].default_generator.seed()
    if "_ssl" in modules:
        modules["_ssl"].RAND_add(os.urandom(32), 32.0)

    failure = None
    try:
        exec(code, scope)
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
        if os.fstat(channel).st_ino != identity:
            return
    except Exception:
        return
    os.closerange(3, channel)
    os.closerange(channel + 1, 65536)
    os.write(channel, b"X")
    os.read(channel, 1)
    os._exit(0)


main()
