"""Here, `device`, `service` and `http` lead to xla, so a test that is imported from another suite runs there."""

import zlib
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from hypothesis import settings

import tensord as td
from tensord.spec.buffers import BufferPool
from tensord_service.backends import installed
from tensord_service.runtime.runner import Runner


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each case costs compilations. Of a test that a module's `SAMPLED` names, all but that many cases are `full`."""
    cases = defaultdict(list)
    for item in items:
        if item.path.parent == Path(__file__).parent and item.originalname in getattr(item.module, "SAMPLED", {}):
            cases[item.module, item.originalname].append(item)
    for (module, name), found in cases.items():
        for item in sorted(found, key=lambda item: zlib.crc32(item.name.encode()))[module.SAMPLED[name] :]:
            item.add_marker(pytest.mark.full)


@pytest.fixture(autouse=True)
def few_draws():
    """The full pass takes every op and dtype. With the full profile's draws for each as well, it would take hours."""
    profile = settings.get_current_profile_name()
    settings.load_profile("sample")
    yield
    settings.load_profile(profile)


@pytest.fixture
def device():
    return "xla"


@pytest.fixture(autouse=True)
def service(url):
    with td.connect(url, device="xla") as connection:
        yield connection


@pytest.fixture
def http(url):
    class OnXla(httpx.Client):
        def post(self, path, *, json, params=()):
            if path == "/v1/run":
                return super().post(path, json={"device": "xla", **json})
            return super().post(path, json=json, params={"device": "xla", **dict(params)})

    with OnXla(base_url=url, timeout=120) as client:
        yield client


@pytest.fixture
def runner():
    """With a cache and a count of bytes of its own."""
    with closing(Runner(installed.backends(BufferPool(0)))) as own:
        yield own
