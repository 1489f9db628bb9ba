"""Runs in a box. For each number on its input, it makes that many connections to the hosts in its arguments.

A tenth of them is abandoned at each of five stages, with a FIN or with a reset.
"""

import os
import socket
import ssl
import struct
import sys
import urllib.parse

PORT = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"]).port
TLS = ssl.create_default_context(cafile=os.environ["CURL_CA_BUNDLE"])
CONNECTED, IN_CONNECT, IN_HELLO, IN_REQUEST, IN_REPLY = range(5)


def talk(tunnel: socket.socket, host: str, last_stage: int) -> None:
    if last_stage == CONNECTED:
        return
    tunnel.sendall(f"CONNECT {host}:443 HTTP/1.1\r\n".encode())
    if last_stage == IN_CONNECT:
        return
    tunnel.sendall(b"\r\n")
    assert b" 200 " in tunnel.recv(1000)
    if last_stage == IN_HELLO:
        return tunnel.sendall(b"\x16\x03\x01\x02\x00\x01")
    with TLS.wrap_socket(tunnel, server_hostname=host) as secure:
        size = 1_000_000 if last_stage == IN_REPLY else 100
        request = f"GET /{size} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()
        if last_stage == IN_REQUEST:
            return secure.sendall(request[:-2])
        secure.sendall(request)
        with secure.makefile("rb") as reply:
            assert b" 200 " in reply.readline()
            while reply.readline().strip():
                pass
            assert len(reply.read(100)) == 100


for line in sys.stdin:
    for number in range(int(line)):
        with socket.create_connection(("127.0.0.1", PORT)) as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            resets = struct.pack("ii", number // 20 % 2, 0)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, resets)
            talk(client, sys.argv[1 + number // 10 % 2], number % 10)
    print("done", flush=True)
