"""Makes the noise that its argument names, and prints a line once that is at its height."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import sys


def announce() -> None:
    print("at its height", flush=True)


def spin() -> None:
    for _ in range(64):
        subprocess.Popen(["sh", "-c", "while :; do :; done"])
    announce()
    os.wait()


def fork() -> None:
    children = []
    with contextlib.suppress(BlockingIOError):
        while True:
            children.append(os.posix_spawn("/bin/sleep", ["sleep", "600"], {}))
    announce()
    for child in children:
        os.kill(child, 9)
        os.waitpid(child, 0)


def allocate() -> None:
    hog = "held = [b'x' * (1 << 20) for _ in range(4096)]"
    if subprocess.run([sys.executable, "-c", hog], check=False).returncode == -9:
        announce()


def disk() -> None:
    with contextlib.suppress(OSError), open("/fill", "wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    announce()
    os.remove("/fill")


def inodes() -> None:
    with contextlib.suppress(OSError):
        for number in itertools.count():
            os.makedirs(f"/many/{number // 1000}/{number}")
    announce()
    shutil.rmtree("/many")


def output() -> None:
    announce()
    os.execvp("yes", ["yes", "a line of a program's output, of the usual length"])


def fetch(name: str) -> None:
    buffer = bytearray(1 << 20)
    with socket.create_connection((name, 80)) as server:
        server.sendall(f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
        while server.recv_into(buffer):
            pass


def download() -> None:
    fetch("large.test")
    announce()


def connect() -> None:
    for _ in range(500):
        fetch("small.test")
    announce()


while True:
    globals()[sys.argv[1]]()
