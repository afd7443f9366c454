"""A TCP relay on loopback that delays the bytes in each direction, as a distant network does."""

import asyncio
import contextlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

from benchmarks.isolation import SPAWN


@contextlib.contextmanager
def delayed(url: str, round_trip: float) -> Iterator[str]:
    """Yield the URL of a relay to a service on loopback, which adds this many seconds to each round trip."""
    pipe, child_pipe = SPAWN.Pipe()
    relay = SPAWN.Process(target=_serve, args=(urlsplit(url).port, round_trip / 2, child_pipe))
    relay.start()
    try:
        yield f"http://127.0.0.1:{pipe.recv()}"
    finally:
        relay.terminate()
        relay.join()


def _serve(port: int, delay: float, pipe: Connection) -> None:
    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        service_reader, service_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(forward(reader, service_writer), forward(service_reader, writer))

    async def main() -> None:
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        pipe.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(main())
