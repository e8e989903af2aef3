"""A web app on the loopback's ports 3000 and 3001. It exits once a child is serving."""

import base64
import hashlib
import os
import socket
import threading


def serve(client: socket.socket) -> None:
    with client, client.makefile("rb") as reader:
        head = b""
        while (line := reader.readline()).strip():
            head += line
        fields = dict(line.split(b": ", 1) for line in head.splitlines()[1:])
        fields = {name.lower(): value for name, value in fields.items()}
        if key := fields.get(b"sec-websocket-key"):
            digest = hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
            client.sendall(
                b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
                b"Sec-WebSocket-Accept: " + base64.b64encode(digest) + b"\r\n\r\n"
            )
            while len(start := reader.read(6)) == 6:
                masked = reader.read(start[1] & 127)
                text = bytes(byte ^ start[2 + n % 4] for n, byte in enumerate(masked))
                client.sendall(bytes([start[0], len(text)]) + text)
        elif b" /quote" in head:
            client.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n" + head)
        elif os.path.exists("/picky") and not fields[b"host"].startswith(b"localhost:"):
            why = b"Blocked request. This host is not allowed."
            client.sendall(b"HTTP/1.0 403 Forbidden\r\n\r\n" + why)
        elif head.startswith(b"GET /events"):
            client.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            client.sendall(b"data: first\n\n")
            released.acquire()
            client.sendall(b"data: second\n\n")
        else:
            if head.startswith(b"GET /release"):
                released.release()
            body = head + reader.read(int(fields.get(b"content-length", 0)))
            client.sendall(
                b"HTTP/1.1 200 OK\r\nConnection: close\r\nSet-Cookie: own=1\r\n"
                b"Set-Cookie: wide=1; dOmAiN=preview.test\r\n"
                b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
            )


def accept(listener: socket.socket) -> None:
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]]).start()


released = threading.Semaphore(0)
first, second = (socket.create_server(("127.0.0.1", port)) for port in (3000, 3001))
if os.fork() == 0:
    threading.Thread(target=accept, args=[first]).start()
    accept(second)
