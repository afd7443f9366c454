"""The profiles cluster and gpu: the API, the scheduler and each worker on a host of its own, with mutual TLS."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tensord_service.auth import certificates
from tests.deploy.config_files import CLUSTER, resolved
from tests.deploy.hosts import Machine
from tests.deploy.stack import Stack

pytestmark = pytest.mark.full  # they start the whole stack

SETTINGS = {"TENSORD_LOCAL_ELEMENTS": 0, "TENSORD_CHUNK_SIZE": 3}
WORKERS = {"worker-1", "worker-2", "gpu-worker-1"}


def hosts_of(workers):
    return {name.rpartition("-")[0] for name in workers}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    with ExitStack() as cleanup:
        stack = Stack(
            cleanup, folder, Machine(cleanup), resolved(folder, "cluster", "gpu", settings=SETTINGS, **CLUSTER)
        )
        stack.wait_until_ready()
        yield stack


@pytest.fixture(scope="module")
def key(stack):
    key = stack.first_key()
    stack.wait_for(lambda: hosts_of(stack.workers(key)) == WORKERS)
    return key


def test_a_program_runs_on_a_worker_and_a_sharded_scan_on_the_cluster(stack, key):
    [host] = hosts_of(stack.scan(key, "cpu"))
    assert host in WORKERS
    stack.scan(key, "cluster")


@pytest.mark.usefixtures("key")
@pytest.mark.parametrize("service", ["scheduler", "worker", "gpu-worker"])
def test_a_node_has_one_port_and_refuses_a_peer_without_the_clusters_certificate(stack, service, tmp_path):
    certificates.create(tmp_path)
    [port], address = stack[service].listening(), stack[service].host.addresses["cluster"]
    peer = [sys.executable, Path(__file__).with_name("peer.py"), address, str(port), tmp_path, stack.volumes / "tls"]
    in_the_clear, with_none, with_another, with_ours = json.loads(stack.machine.add_host("cluster").run(*peer))
    assert (in_the_clear, with_none, with_another, with_ours) == (False, False, False, True)


@pytest.mark.usefixtures("key")
def test_the_api_opens_no_port_for_dask(stack):
    assert stack["tensord"].listening() == {8470}


def test_every_node_stops_cleanly_and_the_api_is_healthy_while_it_has_a_worker(stack, key):
    api, last = stack["tensord"], stack["gpu-worker"]
    assert [worker.stop() for worker in stack.containers["worker"]] == [0, 0]
    stack.wait_for(lambda: hosts_of(stack.workers(key)) == {last.name})
    assert hosts_of(stack.scan(key, "cpu")) == {last.name}
    assert api.exec(*api.image.health_check).returncode == 0

    assert last.stop() == 0
    stack.wait_for(lambda: "/readyz gave 503" in api.exec(*api.image.health_check).stderr)

    stack["worker"].start()
    stack.wait_until_ready()
    assert hosts_of(stack.scan(key, "cpu")) == {"worker-1"}

    # Compose may take the scheduler down first.
    assert [stack[name].stop() for name in ("scheduler", "worker", "tensord")] == [0, 0, 0]
