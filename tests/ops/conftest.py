import pytest

from tests.service.backends.harness import why_no_card


@pytest.fixture(params=["cpu", "cuda"])
def device(request, service):
    if request.param == "cuda" and why_no_card():
        pytest.skip(why_no_card())
    return request.param
