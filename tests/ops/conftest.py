import pytest

from tests.support.scans import why_no_card


@pytest.fixture(params=["cpu", "cuda"])
def device(request, service):
    if request.param == "cuda" and why_no_card():
        pytest.skip(why_no_card())
    return request.param
