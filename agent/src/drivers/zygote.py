"""Forks Python's driver into one sandbox after another.

Orders come on descriptor 3, each from the agent of a sandbox in which no request has run yet.
`exec/zygote.rs` is the other end.
"""


def fork_into_sandboxes() -> bool:
    """Returns only in a child, which is then an ordinary process of its sandbox.

    The result says whether that child has time for a rehearsal.
    """
    import gc
    import os
    import sys

    # Programs must not find these loaded. They are the bare extensions, which import nothing else.
    loaded = set(sys.modules)
    ctypes, signal, socket = (__import__(name) for name in ["_ctypes", "_signal", "_socket"])
    for name in set(sys.modules) - loaded:
        del sys.modules[name]

    poll, capset, prctl, setns, pidfd_open, clone3 = 7, 126, 157, 308, 434, 435
    set_dumpable, drop_from_bounding_set, into_cgroup = 4, 24, 1 << 33
    address = ctypes.dlsym(ctypes.dlopen(None), "syscall")

    def syscall(*arguments: "int | bytes") -> int:
        result: int = ctypes.call_function(address, arguments)
        return result

    def must(*arguments: "int | bytes") -> None:
        if syscall(*arguments) < 0:
            raise OSError(f"system call {arguments[0]!r} failed")

    def pack(size: int, *fields: int) -> bytes:
        return b"".join(field.to_bytes(size, "little") for field in fields)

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

    def join_sandbox(descriptors: "list[int]", kept: int, uid: int, gid: int, *groups: int) -> None:
        """Does to this process what the agent does to its own children."""
        streams, namespaces, tasks = descriptors[:4], descriptors[6:12], descriptors[12:]
        for file in tasks:
            os.write(file, b"0")
        for namespace in namespaces:
            must(setns, namespace, 0)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.closerange(4, max(descriptors) + 1)
        os.setsid()
        for capability in range(64):
            if not kept >> capability & 1 and syscall(prctl, drop_from_bounding_set, capability):
                # Only a capability that the kernel does not know may fail.
                if capability <= 37:
                    raise OSError("cannot drop a capability")
                break
        os.setresuid(0, 0, 0)
        low, high = kept & 0xFFFFFFFF, kept >> 32
        must(capset, pack(4, 0x20080522, 0), pack(4, low, low, 0, high, high, 0))
        for number in range(3 if uid else 0):
            os.fchown(number, uid, -1)
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        must(prctl, set_dumpable, 1)
        score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(score, b"1000")
        os.close(score)

    def await_adoption() -> None:
        parent = os.getppid()
        if parent != 1 and (handle := syscall(pidfd_open, parent, 0)) >= 0:
            syscall(poll, pack(4, handle, 1), 1, -1)
            os.close(handle)

    if reason := obstacle():
        os.write(3, f"E{reason}".encode())
        os._exit(0)
    must(prctl, set_dumpable, 0)
    on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=3)
    orders.send(b"R")

    while True:
        numbers, control, _, _ = orders.recvmsg(4096, 256)
        if not numbers:
            os._exit(0)
        descriptors = memoryview(control[0][2]).cast("i").tolist()
        arguments = pack(8, into_cgroup, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, 0, 0, descriptors[4])
        # The first child is born in the sandbox's cgroup and PID namespace. It leaves at once, so
        # that the agent adopts the second, which is also the first that the C library knows of.
        if syscall(setns, descriptors[5], 0) == 0 and syscall(clone3, arguments, 88) == 0:
            try:
                if os.fork() == 0:
                    orders.detach()
                    signal.signal(signal.SIGCHLD, on_child_exit)
                    may_rehearse, *ids = map(int, numbers.split())
                    join_sandbox(descriptors, *ids)
                    await_adoption()
                    os.write(3, b"%08d" % os.getpid())
                    return bool(may_rehearse)
            except BaseException:
                pass  # The agent sees the channel close, and starts a new interpreter.
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
