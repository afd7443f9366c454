import pytest

import tensord as td
from tests.support.services import running_service


@pytest.fixture(scope="session")
def export_url(tmp_path_factory):
    """A service of their own, since these tests list and clear its names."""
    with running_service(tmp_path_factory.mktemp("export")) as served:
        yield served.url


@pytest.fixture
def store(export_url):
    """A connection to an empty service."""
    with td.connect(export_url) as service:
        for name in list(service.programs):
            del service.programs[name]
        service.tensors.clear()
        yield service


@pytest.fixture
def traffic(monkeypatch):
    """The bytes of each request and of each reply from now on."""
    from tensord._http.connections import Connection

    sizes, send = [], Connection.send

    def recording(self, request, progress=None):
        response = send(self, request, progress)
        sizes.extend([request.body.size, len(response.body)])
        return response

    monkeypatch.setattr(Connection, "send", recording)
    return sizes
