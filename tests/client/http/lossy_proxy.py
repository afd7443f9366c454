"""A TCP proxy on loopback, in front of a test's own service, that loses replies on demand."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace


@contextmanager
def lossy_proxy(url):
    """`lose(count, after)` cuts that many replies short after that many bytes. `sent` has all that clients wrote."""
    cuts, threads, stopping = [], [], threading.Event()
    proxy = SimpleNamespace(sent=bytearray(), cuts=cuts, lose=lambda count=1, after=0: cuts.extend([after] * count))

    def relay(client):
        with client, socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as service, suppress(OSError):
            while not stopping.is_set():
                for end in select.select([client, service], [], [], 0.05)[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    if end is client:
                        proxy.sent += data
                        service.sendall(data)
                    elif cuts:
                        client.sendall(data[: cuts.pop()])
                        return
                    else:
                        client.sendall(data)

    def accept():
        while not stopping.is_set():
            if select.select([listener], [], [], 0.05)[0]:
                threads.append(threading.Thread(target=relay, args=[listener.accept()[0]]))
                threads[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threads.append(threading.Thread(target=accept))
        threads[0].start()
        try:
            yield proxy
        finally:
            stopping.set()
            for thread in threads:
                thread.join()
