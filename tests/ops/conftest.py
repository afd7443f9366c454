import pytest

from tests.support.devices import why_no_gpu


@pytest.fixture(params=["cpu", "cuda"])
def device(request, service):
    if request.param == "cuda" and why_no_gpu():
        pytest.skip(why_no_gpu())
    return request.param
