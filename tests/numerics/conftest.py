"""A test in this folder that takes `device` makes its tensors on that device."""

import pytest


@pytest.fixture
def cluster_url(large_chunks_url):
    return large_chunks_url


@pytest.fixture(autouse=True)
def default_device(request):
    if "device" in request.fixturenames:
        request.getfixturevalue("device_service")
