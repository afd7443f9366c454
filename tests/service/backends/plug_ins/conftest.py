"""In this folder, `url` and `http` lead to the shared service that has the plug-in devices."""

import httpx
import pytest


@pytest.fixture(scope="session")
def url(plug_in_url):
    return plug_in_url


@pytest.fixture(scope="session")
def http(url):
    with httpx.Client(base_url=url, timeout=120) as client:
        yield client
