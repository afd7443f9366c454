"""The devices `torch`, `strict` and `few`, installed in a folder that no other test has on its path."""

import subprocess
import sys
from contextlib import closing

import httpx
import pytest

import tensord as td
from tensord.spec.buffers import BufferPool
from tensord_service.backends import installed
from tensord_service.engine.runner import Runner
from tests.service.autograd import harness as differentiating
from tests.service.autograd import test_edges
from tests.support import scans
from tests.support.services import ROOT, running_service
from tests.support.sites import on_path


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run(
        [*pip, ROOT / "examples/torch-device", ROOT / "tests/service/backends/plug_ins/package"],
        check=True,
        capture_output=True,
    )
    return folder


@pytest.fixture(scope="session")
def url(site, tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service"), env=on_path(site)) as served:
        yield served.url
    assert "Traceback" not in served.log.read_text(), served.log.read_text()


@pytest.fixture(scope="session")
def http(url):
    with httpx.Client(base_url=url, timeout=120) as client:
        yield client


@pytest.fixture(scope="module", params=["torch", "strict"])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def service(url, device):
    with td.connect(url, device=device) as connection:
        yield connection


@pytest.fixture(scope="session")
def runner(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        made = Runner(installed.backends(BufferPool(0)))
        for name in ("torch", "strict"):  # which imports their namespaces
            made.device(name).describe()
    with closing(made):
        yield made


@pytest.fixture
def in_process(runner, monkeypatch):
    """The suites that need no service find the plug-ins."""
    for module, name in ((scans, "_as_installed"), (differentiating, "runner"), (test_edges, "runner")):
        monkeypatch.setattr(module, name, lambda: runner)
