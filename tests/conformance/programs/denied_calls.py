"""Makes well-formed x86-64 system calls that a sandbox must refuse, and prints each outcome."""

import ctypes
import errno
import json
import os
import struct

CLONE_NEWUSER = 0x10000000
SIGCHLD = 17
KEY_SPEC_PROCESS_KEYRING = -2

CALLS = {
    "clone": (56, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0),
    "clone3": (435, struct.pack("8Q", CLONE_NEWUSER, 0, 0, 0, SIGCHLD, 0, 0, 0), 64),
    "mount": (165, b"tmpfs", b"/mnt", b"tmpfs", 0, 0),
    "fsopen": (430, b"tmpfs", 0),
    "bpf": (321, 0, struct.pack("4I", 2, 4, 4, 1), 16),
    "io_uring_setup": (425, 1, ctypes.create_string_buffer(120)),
    "keyctl": (250, 0, KEY_SPEC_PROCESS_KEYRING, 1),
    "add_key": (248, b"user", b"name", b"value", 5, KEY_SPEC_PROCESS_KEYRING),
    # Last, because its success would change what the others see.
    "unshare": (272, CLONE_NEWUSER),
}

libc = ctypes.CDLL(None, use_errno=True)
pid = os.getpid()
outcomes = {}
for name, words in CALLS.items():
    result = libc.syscall(*(ctypes.c_long(w) if isinstance(w, int) else w for w in words))
    if os.getpid() != pid:
        os._exit(0)
    outcomes[name] = "allowed" if result >= 0 else errno.errorcode[ctypes.get_errno()]
print(json.dumps(outcomes))
