"""For a folder whose tests are other suites', run on another device."""

import functools

import httpx
import pytest
from hypothesis import settings

from tensord.spec.errors import DeviceError
from tensord_service.backends.cuda.driver import find_drivers


@pytest.fixture(autouse=True)
def few_draws():
    """The full pass takes every op and dtype. With the full profile's draws for each as well, it would take hours."""
    profile = settings.get_current_profile_name()
    settings.load_profile("sample")
    yield
    settings.load_profile(profile)


class OnDevice(httpx.Client):
    def __init__(self, url, device):
        super().__init__(base_url=url, timeout=120)
        self._device = device

    def post(self, path, *, json, params=()):
        if path == "/v1/run":
            return super().post(path, json={"device": self._device, **json})
        return super().post(path, json=json, params={"device": self._device, **dict(params)})


@functools.cache
def why_no_gpu():
    """Return the reason why the device cuda cannot be used here, or None if it can."""
    try:
        return None if find_drivers() else "there is no NVIDIA GPU"
    except DeviceError as error:
        return str(error)
