"""Prints the machine's size, as each usual way of asking finds it."""

import json
import os
import subprocess


def output(command):
    return subprocess.check_output(command, shell=True, text=True).strip()


def read(path):
    with open(path) as file:
        return file.read()


node = "const os = require('os'); console.log(os.cpus().length, os.totalmem())"
node_cpus, node_bytes = output(f'node -e "{node}"').split()
cpus = {
    "nproc": output("nproc"),
    "cpu_count": os.cpu_count(),
    "affinity": len(os.sched_getaffinity(0)),
    "lscpu": output("lscpu -p | grep -vc '#'"),
    "cpuinfo": read("/proc/cpuinfo").count("processor\t"),
    "stat": read("/proc/stat").count("cpu") - 1,
    "node": node_cpus,
}
memory = {
    "free": output("free -b").split("\n")[1].split()[1],
    "sysconf": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    "cgroup": read("/sys/fs/cgroup/memory.max"),
    "node": node_bytes,
}
print(json.dumps([{way: int(n) for way, n in found.items()} for found in (cpus, memory)]))
