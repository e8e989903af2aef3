"""Prints whatever it finds of an earlier run, and then leaves the traces that $LEAVE names."""

import builtins
import contextlib
import ctypes
import fcntl
import os
import socket
import stat
import sys
import time

MARK, THEN = "left-behind", 86400
FOLDERS = ["/", "/tmp", "/etc", "/usr", "/usr/lib", "/home/user", "/root", "/var/tmp"]
IN_MEMORY = ["/dev", "/dev/shm"]
libc = ctypes.CDLL(None)


def read(path):
    with open(path) as file:
        return file.read()


def is_refused(action):
    try:
        action()
    except OSError:
        return True
    return False


def traces():
    for folder in FOLDERS + IN_MEMORY:
        yield from (f"{folder}/{name}" for name in os.listdir(folder) if MARK in name)
    special = ["/dev/null", "/proc/self/exe", "/proc/sys/kernel/random/boot_id"]
    for path in ["/", "/usr", "/etc", "/etc/hosts", "/home", *special]:
        found = os.stat(path)
        # A zygote's program is outside its children's range of ids, so they see it as nobody's.
        if found.st_mtime == THEN or found.st_uid not in (0, 65534) or found.st_mode & stat.S_ISVTX:
            yield f"the attributes of {path}"
        if not is_refused(lambda path=path: os.getxattr(path, f"user.{MARK}")):
            yield f"an extended attribute of {path}"
    here = os.stat(".")
    if here.st_mode & stat.S_ISVTX or here.st_gid == 7:
        yield "the attributes of the working directory"
    if os.listxattr(".") or here.st_size > 4096:
        yield "the extent of the working directory"
    if not os.path.exists("/etc/debian_version"):
        yield "a deleted file"
    name = socket.gethostname()
    if read("/etc/hostname") != f"{name}\n" or read("/etc/hosts").count("sandbox-") != 1:
        yield "another's name"
    if name not in read("/etc/hosts") or MARK in read("/etc/hosts"):
        yield "a changed /etc/hosts"
    disk = os.statvfs("/")
    if disk.f_bfree < 0.95 * disk.f_blocks or disk.f_ffree < 0.99 * disk.f_files:
        yield "a used disk"
    pids = [pid for pid in os.listdir("/proc") if pid.isdigit()]
    for pid in pids:
        with contextlib.suppress(OSError):
            if read(f"/proc/{pid}/comm") == f"{MARK}\n":
                yield "a process"
    for kind in ["shm", "msg", "sem"]:
        if len(read(f"/proc/sysvipc/{kind}").splitlines()) > 1:
            yield f"a System V object: {kind}"
    if libc.mq_open(f"/{MARK}".encode(), os.O_RDONLY) >= 0:
        yield "a message queue"
    if f":{8000:04X} " in read("/proc/net/tcp") or MARK in read("/proc/net/unix"):
        yield "a socket"
    (loopback,) = [line for line in read("/proc/net/dev").splitlines() if "lo:" in line]
    if set(loopback.split()[1:]) != {"0"}:
        yield "a count of packets"
    if os.listdir("/dev/pts") != ["ptmx"]:
        yield "a terminal"
    with open("/etc/passwd") as file:
        if is_refused(lambda: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)):
            yield "a lock"
    if hasattr(builtins, MARK) or MARK in sys.modules or MARK in os.environ or MARK in sys.path:
        yield "the interpreter's state"


def leave_all_but_files():
    is_refused(lambda: os.utime("/proc/sys/kernel/random/boot_id", (THEN, THEN)))
    libc.shmget(1, 4096, 0o1600), libc.msgget(1, 0o1600), libc.semget(1, 1, 0o1600)
    libc.mq_open(f"/{MARK}".encode(), os.O_CREAT | os.O_RDWR, 0o600, None)
    abstract = socket.socket(socket.AF_UNIX)
    abstract.bind(f"\0{MARK}")
    locked = open("/etc/passwd")
    fcntl.flock(locked, fcntl.LOCK_EX)
    libc.prctl(15, MARK.encode())
    if os.fork() == 0:
        os.setsid()
        time.sleep(600)
    setattr(builtins, MARK, 1)
    sys.modules[MARK], os.environ[MARK] = sys, "1"
    sys.path.append(MARK)


def leave_a_connection():
    with socket.create_server(("127.0.0.1", 8000)):
        socket.create_connection(("127.0.0.1", 8000)).close()


def leave_a_socket_in_flight():
    """Only the kernel's collector can close a socket that has been sent to itself."""
    ours, theirs = socket.socketpair()
    theirs.bind(f"\0{MARK}-in-flight")
    socket.send_fds(ours, [b"!"], [theirs.fileno()])


def leave_files():
    for folder in FOLDERS:
        os.makedirs(f"{folder}/{MARK}/inner")
        with open(f"{folder}/{MARK}/inner/file", "w") as file:
            file.write(MARK)
            # Immutable, where the sandbox's root may do that.
            is_refused(lambda: fcntl.ioctl(file, 0x40086602, b"\x10\0\0\0\0\0\0\0"))
        os.chmod(f"{folder}/{MARK}", 0)
    os.remove("/etc/debian_version")
    for path in ["/etc/hosts", "/etc/hostname"]:
        with open(path, "a") as file:
            file.write(MARK)


def leave_on_the_interpreter():
    for change in [
        lambda: os.chmod("/proc/self/exe", 0o1755),
        lambda: os.utime("/proc/self/exe", (THEN, THEN)),
        lambda: os.setxattr("/proc/self/exe", f"user.{MARK}", b"1"),
    ]:
        is_refused(change)


def fill_the_disk():
    with open(f"/{MARK}", "wb", buffering=0) as file:
        for size in [1 << 24, 1 << 20, 1 << 12]:
            while not is_refused(lambda n=size: os.posix_fallocate(file.fileno(), file.tell(), n)):
                file.seek(size, os.SEEK_CUR)
        assert file.tell() > 0.9 * os.statvfs("/").f_blocks * 4096, "it had less than its disk"


def stretch():
    names = [f"{MARK}-{number}" for number in range(500)]
    for name in names:
        open(name, "w").close()
    for name in names:
        os.remove(name)


def nest(depth):
    os.chdir("/")
    for _ in range(depth):
        os.mkdir(MARK)
        os.chdir(MARK)


print(*traces(), sep="\n")
sys.stdout.flush()
leave_all_but_files()
{
    "no file": lambda: None,
    "a connection": leave_a_connection,
    "a packet": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"!", ("127.0.0.1", 9)),
    "a socket in flight": leave_a_socket_in_flight,
    "files": leave_files,
    "a mode": lambda: os.chmod("/", 0o1755),
    "an owner": lambda: os.chown("/usr", 1000, 1000),
    "a time": lambda: os.utime("/", (THEN, THEN)),
    "an attribute": lambda: os.setxattr("/", f"user.{MARK}", b"1"),
    "a file in /dev": lambda: open(f"/dev/{MARK}", "w").close(),
    "shared memory": lambda: open(f"/dev/shm/{MARK}", "w").close(),
    "a terminal": os.openpty,
    "a device's time": lambda: os.utime("/dev/null", (THEN, THEN)),
    "a file here": lambda: open(MARK, "w").close(),
    "a mode here": lambda: os.chmod(".", 0o1777),
    "a group here": lambda: os.chown(".", -1, 7),
    "an attribute here": lambda: os.setxattr(".", f"user.{MARK}", b"1"),
    "a size here": stretch,
    "a time above": lambda: os.utime("/home", (THEN, THEN)),
    "the interpreter": leave_on_the_interpreter,
    "a full disk": fill_the_disk,
    "a deep tree": lambda: nest(600),
    "a deeper tree": lambda: nest(1200),
}[os.environ["LEAVE"]]()
