"""In this folder, `service` and `http` run their ops on xla."""

from contextlib import closing

import pytest

import tensord as td
from tests.support.callers import DeviceClient
from tests.support.devices import new_runner


@pytest.fixture(autouse=True)
def service(url):
    with td.connect(url, device="xla") as connection:
        yield connection


@pytest.fixture
def http(url):
    with DeviceClient(url, "xla") as client:
        yield client


@pytest.fixture
def runner():
    with closing(new_runner()) as runner:
        yield runner
