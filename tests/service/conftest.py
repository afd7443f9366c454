import pytest


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    """A service that requires keys, with a caller for each of the tenants `ann` and `bob`."""
    from tests.support.callers import shared  # the kernels' tests in this folder must run without httpx

    with shared(tmp_path_factory.mktemp("team"), tenants=("ann", "bob")) as served:
        yield served
