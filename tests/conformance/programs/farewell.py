"""Leaves work for the interpreter's exit: a handler, a finaliser and an unflushed file."""

import atexit
import os
from collections.abc import Callable


class Finalised:
    def __del__(self, write: Callable[[int, bytes], int] = os.write) -> None:
        write(2, b"finaliser\n")


kept = Finalised()
atexit.register(os.write, 2, b"atexit\n")
unflushed = open(os.dup(1), "w")
unflushed.write("unflushed\n")
