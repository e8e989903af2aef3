"""Uses the secret in KEY for a request, and then for a WebSocket."""

import http.client
import os
import socket
import ssl

context = ssl.create_default_context()
# The default from Python 3.13 on.
context.verify_flags |= ssl.VERIFY_X509_STRICT
authorization = "Bearer " + os.environ["KEY"]

web = http.client.HTTPSConnection("a.test", context=context)
web.request("GET", "/reflect", headers={"Authorization": authorization})
print(web.getresponse().read().decode())

stream = context.wrap_socket(socket.create_connection(("a.test", 443)), server_hostname="a.test")
stream.sendall(
    b"GET /socket HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    b"Authorization: " + authorization.encode() + b"\r\n\r\n"
)
reader = stream.makefile("rb")
status = reader.readline()
assert b" 101 " in status, status
while reader.readline().strip():
    pass
stream.sendall(b"\x81\x85\0\0\0\0hello")
print(reader.read(reader.read(2)[1]).decode())
