"""Prints what a program can tell about how it was started."""

import os
import sys

# A shell adds these to the environment of the program that this one is compared with.
print(sorted(item for item in os.environ.items() if item[0] not in {"PWD", "OLDPWD", "SHLVL", "_"}))
print(os.getcwd(), os.getuid(), sys.argv, sys.path, sys.flags)
print(__name__, sorted(globals()))
print(sys.stdin.read(), sys.stdin.isatty(), sys.stdout.encoding)
print(os.open(os.devnull, os.O_RDONLY), flush=True)
os.system("echo $GREETING")
