"""In this folder, `url` is the shared cluster's, and `service` and `http` run their ops on the device cluster."""

import pytest

import tensord as td
from tests.support.callers import DeviceClient


@pytest.fixture
def url(cluster):
    return cluster.url


@pytest.fixture
def service(url):
    with td.connect(url, device="cluster") as connection:
        yield connection


@pytest.fixture
def http(url):
    with DeviceClient(url, "cluster") as client:
        yield client
