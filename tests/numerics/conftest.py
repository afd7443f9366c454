"""Every test here runs on each backend. `torch` and `strict` are plug-in devices, which use the portable kernels."""

import pytest

import tensord as td
from tests.service.backends.plug_ins.conftest import site  # noqa: F401
from tests.support.devices import why_no_gpu
from tests.support.services import Cluster, running_service
from tests.support.sites import on_path

DEVICES = ["cpu", "xla", "cuda", "torch", "strict", "cluster"]
SLOW_DEVICES = ["strict", "cluster"]


@pytest.fixture(scope="session")
def plug_in_url(site, tmp_path_factory):  # noqa: F811
    with running_service(tmp_path_factory.mktemp("service"), env=on_path(site)) as served:
        yield served.url
    assert "Traceback" not in served.log.read_text(), served.log.read_text()


@pytest.fixture(scope="session")
def cluster_url(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), "--chunk-size", str(1 << 19)) as cluster:
        yield cluster.url
        assert cluster.failures() == []


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.full] * (name in SLOW_DEVICES)) for name in DEVICES])
def device(request):
    """Connect to a service that has the device, and make it the default for new tensors."""
    name = request.param
    if name == "cuda" and why_no_gpu():
        pytest.skip(why_no_gpu())
    url = {"torch": "plug_in_url", "strict": "plug_in_url", "cluster": "cluster_url"}.get(name, "url")
    with td.connect(request.getfixturevalue(url), device=name):
        yield name
