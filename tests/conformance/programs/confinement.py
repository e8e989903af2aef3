"""Prints all that confines this process, as JSON. /tmp/namespaces lists those of another."""

import json
import os

FIELDS = """Umask PPid TracerPid Uid Gid Groups SigBlk SigIgn CapInh CapPrm CapEff CapBnd CapAmb
    NoNewPrivs Seccomp Seccomp_filters Threads Cpus_allowed""".split()


def read(path):
    with open(f"/proc/self/{path}") as file:
        return file.read()


status = dict(line.partition(":\t")[::2] for line in read("status").splitlines())
namespaces = {name: os.readlink(f"/proc/self/ns/{name}") for name in os.listdir("/proc/self/ns")}
descriptors = {}
for number in os.listdir("/proc/self/fd"):
    # A waiting interpreter reports its end on 255.
    if number != "255" and os.path.exists(path := f"/proc/self/fd/{number}"):
        descriptors[number] = [os.readlink(path).partition(":")[0], os.stat(path).st_uid]
with open("/tmp/namespaces") as file:
    agents = {line.partition(":")[0]: line for line in file.read().split()}

print(
    json.dumps(
        {
            "status": {name: status[name] for name in FIELDS},
            "foreign namespaces": [
                name for name, link in namespaces.items() if link != agents[link.partition(":")[0]]
            ],
            "cgroups": read("cgroup"),
            "limits": read("limits"),
            "descriptors": descriptors,
            "oom": read("oom_score_adj"),
            "owner in /proc": os.stat("/proc/self/environ").st_uid,
            "session": [os.getsid(0) == os.getpid(), os.getpgrp() == os.getpid()],
            "priority": os.getpriority(os.PRIO_PROCESS, 0),
            "mounts": [line.split()[4:6] for line in read("mountinfo").splitlines()],
            "surroundings": [os.getcwd(), os.stat("/").st_dev == os.stat("/etc").st_dev],
            "variables": dict(os.environ),
        }
    )
)
