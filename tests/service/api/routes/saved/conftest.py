import pytest

import tensord as td
from tests.support.callers import shared


@pytest.fixture(scope="package")
def team(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("saved"), "--disk-quota=40MiB", tenants=("ann", "bob")) as served:
        yield served


@pytest.fixture
def ann(team):
    """She starts with nothing stored."""
    with td.connect(team.url, api_key=team.keys["ann"]) as service:
        service.tensors.clear()
        for name in service.programs:
            del service.programs[name]
    return team.ann


@pytest.fixture
def service(team, ann):
    with td.connect(team.url, api_key=team.keys["ann"]) as connection:
        yield connection
