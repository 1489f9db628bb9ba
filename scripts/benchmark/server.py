"""The benchmarks' HTTPS server: /N answers with N bytes, and /packages/ lists the files of that folder."""

import contextlib
import socket
import ssl
import threading
from pathlib import Path

BLOCK = memoryview(bytes(1 << 20))
HEAD = "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nConnection: close\r\nContent-Length: {}\r\n\r\n"


def package(name: str) -> bytes:
    if name:
        return Path("packages", name).read_bytes()
    names = [file.name for file in Path("packages").iterdir()]
    return "".join(f'<a href="{name}">{name}</a>' for name in names).encode()


def answer(connection: ssl.SSLSocket) -> None:
    path = connection.recv(1 << 16).split()[1].decode().partition("?")[0]
    if path.startswith("/packages/"):
        body = package(path.rpartition("/")[2])
        connection.sendall(HEAD.format(len(body)).encode() + body)
    else:
        size = int(path[1:])
        connection.sendall(HEAD.format(size).encode())
        for sent in range(0, size, len(BLOCK)):
            connection.sendall(BLOCK[: size - sent])
    # Until the client closes.
    connection.recv(1)


def serve(listener: socket.socket, tls: ssl.SSLContext) -> None:
    while True:
        with (
            contextlib.suppress(OSError, IndexError),
            tls.wrap_socket(listener.accept()[0], server_side=True) as connection,
        ):
            answer(connection)


def main() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("host.pem", "host.key")
    listener = socket.create_server(("", 443))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(8):
        threading.Thread(target=serve, args=(listener, tls)).start()
    print("listening", flush=True)


main()
