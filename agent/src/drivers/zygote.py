"""Makes Python's driver a zygote, unless its imports have left something that cannot be forked.

The library that `sys/zygote` is built into does the forking.
"""


def fork_into_sandboxes() -> bool:
    """Returns only in a child, which is then an ordinary process of its sandbox.

    The result says whether that child has time for a rehearsal.
    """
    import gc
    import os
    import sys

    # Programs must not find this loaded. It is the bare extension, which imports nothing else.
    loaded = set(sys.modules)
    ctypes = __import__("_ctypes")
    for name in set(sys.modules) - loaded:
        del sys.modules[name]

    def has_own_generator() -> bool:
        """The driver reseeds the global generators. It cannot know if another should be."""
        kinds, reseeded = [], []
        if random := sys.modules.get("random"):
            kinds.append(random.Random)
            reseeded.append(random._inst)
        if numpy_random := sys.modules.get("numpy.random"):
            kinds += [numpy_random.RandomState, numpy_random.Generator]
            reseeded.append(numpy_random.mtrand._rand)
        gc.unfreeze()
        found = [item for item in gc.get_objects() if issubclass(type(item), tuple(kinds))]
        gc.freeze()
        stateful = [item for item in found if type(item).__name__ != "SystemRandom"]
        return any(item not in reseeded for item in stateful)

    def has_child() -> bool:
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        return True

    def shares_memory() -> bool:
        with open("/proc/self/maps", "rb") as maps:
            shared = [line for line in maps if line.split()[1].endswith(b"s")]
        # A mapping that has a name is of the template, which is read-only here.
        return any(line.endswith(b"(deleted)\n") for line in shared)

    def obstacle() -> "str | None":
        """What the imports have left that children would lack, or would share."""
        # Some libraries, OpenBLAS among them, stop their threads for a fork and start them on use.
        os.waitpid(os.fork() or os._exit(0), 0)
        if len(os.listdir("/proc/self/task")) > 1:
            return "a preloaded module starts a thread"
        if has_child():
            return "a preloaded module starts a process"
        # Standard streams, the orders, and the folder that is being listed.
        if len(os.listdir("/proc/self/fd")) > 5:
            return "a preloaded module keeps a file or a socket open"
        if shares_memory():
            return "a preloaded module maps shared memory"
        if has_own_generator():
            return "a preloaded module makes a random generator of its own"
        return None

    if reason := obstacle():
        os.write(3, f"E{reason}".encode())
        os._exit(0)
    holds_the_lock = {"_flags_": ctypes.FUNCFLAG_CDECL | ctypes.FUNCFLAG_PYTHONAPI}
    function = type(ctypes.CFuncPtr)("Function", (ctypes.CFuncPtr,), holds_the_lock)
    serve = function(ctypes.dlsym(ctypes.dlopen("/dev/.zygote.so"), "fork_into_sandboxes"))
    # Whatever the collector knew of, each child would have to copy.
    gc.freeze()
    return bool(serve())
