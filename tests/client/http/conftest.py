import asyncio
from contextlib import contextmanager

import pytest

import tensord as td


@pytest.fixture(params=["blocking", "async"])
def connected(request):
    """A context manager that connects either kind of client, and yields a function that makes one call."""

    @contextmanager
    def connect(url, **options):
        if request.param == "blocking":
            with td.connect(url, **options) as service:
                yield lambda: service.call("cumsum", x=[1], dim=0)
        else:
            with asyncio.Runner() as loop:
                service = td.connect_async(url, **options)
                try:
                    yield lambda: loop.run(service.call("cumsum", x=[1], dim=0))
                finally:
                    loop.run(service.aclose())

    return connect
