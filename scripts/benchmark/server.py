"""The benchmarks' HTTPS server: /N answers with N bytes."""

import contextlib
import socket
import ssl

BLOCK = memoryview(bytes(1 << 20))


def answer(connection: ssl.SSLSocket) -> None:
    size = int(connection.recv(1 << 16).split()[1][1:])
    connection.sendall(f"HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n".encode())
    for sent in range(0, size, len(BLOCK)):
        connection.sendall(BLOCK[: size - sent])
    # Until the client closes.
    connection.recv(1)


def main() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("host.pem", "host.key")
    listener = socket.create_server(("", 443))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print("listening", flush=True)
    while True:
        with (
            contextlib.suppress(OSError, IndexError),
            tls.wrap_socket(listener.accept()[0], server_side=True) as connection,
        ):
            answer(connection)


main()
