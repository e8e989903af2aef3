"""Times connections, the same in a sandbox and outside. Prints nanoseconds, one to a line.

Arguments: http|tls, the server's name, its address, connections, bytes to read from each.
"""

import contextlib
import socket
import ssl
import sys
import time


def client_hello(name: str) -> bytes:
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


protocol, name, address, connections, wanted = sys.argv[1:]
if protocol == "tls":
    port, opening = 443, client_hello(name)
else:
    port, opening = 80, f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n".encode()

buffer = bytearray(1 << 20)
times = []
for _ in range(int(connections)):
    with socket.socket() as server:
        left, start = int(wanted), time.perf_counter_ns()
        server.connect((address, port))
        server.sendall(opening)
        while left > 0:
            size = server.recv_into(buffer)
            if size == 0:
                sys.exit(f"the reply ended {left} bytes short")
            left -= size
        times.append(time.perf_counter_ns() - start)
    # Keeps one connection's end out of the next one's time, and the client below its CPU quota.
    time.sleep(0.002)
print(*times, sep="\n")
