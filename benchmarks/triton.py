"""cummin through `tritonclient`, beside a server that answers with the same bytes and computes nothing."""

import contextlib
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median

import httpx
import numpy as np
import tritonclient.http as triton

from benchmarks import clients
from benchmarks.calls import LARGE, SMALL, sample
from benchmarks.isolation import SPAWN, Isolated
from benchmarks.report import Report, interleaved, ratio
from tensord.spec.dtypes import Array

_LENGTH = "Inference-Header-Content-Length"


def _inputs(x: Array) -> list[triton.InferInput]:
    return [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]


def _key() -> dict[str, str]:
    return {"Authorization": f"Bearer {os.environ['TENSORD_API_KEY']}"}


def _reply(url: str, x: Array) -> bytes:
    """Return tensord's reply to this input, as the bytes that go over the wire."""
    body, length = triton.InferenceServerClient.generate_request_body(_inputs(x), parameters={"dim": 0})
    headers = {**_key(), _LENGTH: str(length)}
    reply = httpx.post(f"{url}/v2/models/cummin/infer", content=body, headers=headers, trust_env=False, timeout=60)
    head = f"HTTP/1.1 200 OK\r\nContent-Length: {len(reply.content)}\r\n{_LENGTH}: {reply.headers[_LENGTH]}\r\n\r\n"
    return head.encode() + reply.content


def _answer(listener: socket.socket, small: bytes, large: bytes) -> None:
    """Serve fixed replies. Each request is read into one buffer, and only its length is parsed."""
    end = clients.RawEnd(connection := listener.accept()[0])
    while start := connection.recv(1 << 16):
        head, _, body = start.partition(b"\r\n\r\n")
        [length] = map(int, re.findall(rb"(?i)\ncontent-length: *(\d+)", head))
        end.fill(end.buffer[: length - len(body)])
        end.send(memoryview(large if length > LARGE else small))


@contextlib.contextmanager
def _calls(is_echo: bool) -> Iterator[Mapping[str, Callable[[], object]]]:
    samples = {"small": sample(SMALL), "large": sample(LARGE)}
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(clients.tensord_service())[0]
        key = _key()
        if is_echo:
            replies = [_reply(url, x) for x in samples.values()]
            stack.close()
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = SPAWN.Process(target=_answer, args=(listener, *replies))
            server.start()
            stack.callback(server.join)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = stack.enter_context(triton.InferenceServerClient(url.removeprefix("http://")))

        def call(inputs: list[triton.InferInput]) -> tuple[Array, Array]:
            result = client.infer("cummin", inputs, parameters={"dim": 0}, headers={**key})
            return result.as_numpy("values"), result.as_numpy("indices")

        for x in samples.values():
            np.testing.assert_array_equal(call(_inputs(x))[0], np.minimum.accumulate(x))
        yield {size: partial(call, _inputs(x)) for size, x in samples.items()}


def run(report: Report) -> None:
    with contextlib.ExitStack() as stack:
        running = {
            name: stack.enter_context(contextlib.closing(Isolated(partial(_calls, name == "echo"), ("small", 5))))
            for name in ("tensord", "echo")
        }
        times = interleaved({name: partial(one.time, "large", 1) for name, one in running.items()}, 21)
    behind = ratio(times["tensord"], times["echo"])
    report.table("cummin of 64 MiB through tritonclient, in binary.", "tensord ms", "the same bytes, ms", "ratio")
    report.row(*[f"{1e3 * median(taken):.0f}" for taken in times.values()], f"{behind:.2f}x")
    report.target(behind <= 1.2, "tritonclient: at most 1.2x a server that computes nothing")
