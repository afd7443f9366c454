"""Small servers on loopback that answer as a test tells them to."""

import http.client
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

import numpy as np
import safetensors.numpy

OUT = np.arange(50_000)
BODY = safetensors.numpy.save({"out": OUT})


def sized(body=BODY, status=b"200 OK", extra=b""):
    """Return an HTTP reply that has a Content-Length."""
    return b"HTTP/1.1 %b\r\n%bContent-Length: %d\r\n\r\n%b" % (status, extra, len(body), body)


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (
    BODY[:5], len(BODY) - 5, BODY[5:],
)  # fmt: skip


@contextmanager
def scripted(*connections, tls=None):
    """Start a server, and yield its URL, the requests that it gets, and a semaphore that counts closed connections.

    Each argument lists the replies on one connection, which is then closed. A reply of None is never sent.
    """
    requests, closed = [], threading.Semaphore(0)

    def serve():
        for replies in connections:
            connection = listener.accept()[0]
            try:
                connection = tls.wrap_socket(connection, server_side=True) if tls else connection
            except OSError:  # the client refused the certificate
                continue
            with connection, connection.makefile("rb") as file, suppress(ConnectionError, ssl.SSLEOFError):
                for reply in replies:
                    line, headers = file.readline(), http.client.parse_headers(file)
                    file.read(int(headers["content-length"]))
                    requests.append((line.decode().split()[1], headers))
                    file.read() if reply is None else connection.sendall(reply)
            closed.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        thread = threading.Thread(target=serve)
        thread.start()
        yield f"http{'s' if tls else ''}://127.0.0.1:{listener.getsockname()[1]}", requests, closed
        thread.join()


def certified(folder):
    """Write a self-signed certificate and its key to `cert` and `key`, and return a server's TLS context."""
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    subprocess.run(["openssl", "req", *options.split()], cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert", folder / "key")
    return tls
