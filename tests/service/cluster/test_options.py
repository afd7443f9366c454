"""What a node refuses to start with, and whom the scheduler refuses."""

import os
import shutil
import subprocess

import pytest

from tensord.spec.errors import StartupError
from tensord_service.auth import certificates
from tensord_service.cluster.nodes import Network
from tensord_service.cluster.options import SchedulerOptions, WorkerOptions
from tests.support.services import ROOT, TENSORD
from tests.support.sites import on_path

ELSEWHERE = "192.0.2.1"  # for documentation, and never dialled: each command refuses it first


def refusal(*words, env=None):
    done = subprocess.run(
        [*TENSORD, *words], capture_output=True, text=True, env={**os.environ, **(env or {})}, timeout=100
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "scheduler --host 0.0.0.0",
        "worker --scheduler 127.0.0.1:1 --host 0.0.0.0",
        pytest.param(f"worker --scheduler {ELSEWHERE}", marks=pytest.mark.full),
        pytest.param(f"worker --scheduler 127.0.0.1:1 --contact {ELSEWHERE}:1", marks=pytest.mark.full),
        pytest.param(f"serve --port 0 --scheduler {ELSEWHERE}:1", marks=pytest.mark.full),
    ],
)
def test_beyond_loopback_a_node_needs_certificates(words, tmp_path):
    assert "--cluster-tls" in refusal(*words.split(), env={"TENSORD_DATA_DIR": str(tmp_path)})


@pytest.mark.parametrize(
    ("given", "expected"),
    [("localhost", "tcp://localhost:8786"), ("tcp://127.0.0.1:9/", "tcp://127.0.0.1:9"), ("[::1]:9", "tcp://[::1]:9")],
)
def test_an_address_may_be_written_in_several_ways(given, expected):
    assert Network(None).address("--scheduler", given) == expected


@pytest.mark.parametrize(
    "given", ["", ":1", "localhost:port", "localhost:99999", "http://localhost", "tls://localhost"]
)
def test_a_bad_address_is_refused_with_its_flag(given):
    with pytest.raises(StartupError, match=r"^--scheduler is "):
        Network(None).address("--scheduler", given)


def test_certificates_must_be_there_and_then_nothing_goes_without_them(tmp_path):
    with pytest.raises(StartupError, match="`tensord certs` makes them"):
        Network(tmp_path)
    certificates.create(tmp_path)
    assert Network(tmp_path).address("--scheduler", ELSEWHERE) == f"tls://{ELSEWHERE}:8786"
    with pytest.raises(StartupError, match="--cluster-tls is given"):
        Network(tmp_path).address("--scheduler", "tcp://localhost")


def test_the_api_servers_host_and_port_are_not_the_other_nodes(monkeypatch):
    monkeypatch.setenv("TENSORD_PORT", "8470")
    monkeypatch.setenv("TENSORD_THREADS", "3")
    assert (SchedulerOptions.from_options({}).port, WorkerOptions.from_options({}).port) == (8786, 0)
    assert WorkerOptions.from_options({}).threads == 3


@pytest.mark.full
def test_a_worker_of_another_version_is_refused_with_the_reason(cluster, tmp_path):
    shutil.copytree(ROOT / "service/tensord_service", tmp_path / "tensord_service")
    with (tmp_path / "tensord_service/auth/keys.py").open("a") as file:
        file.write("# changed\n")
    said = refusal("worker", "--scheduler", cluster.address, "--spill-dir", tmp_path, env=on_path(tmp_path))
    assert "refused this worker: the worker has tensord 0." in said
    assert ", and the scheduler has tensord 0." in said
    assert len(cluster.listed_workers()) == 2


@pytest.mark.full
def test_a_name_or_a_port_that_is_taken_is_refused(cluster, tmp_path):
    joining, port = ("worker", "--scheduler", cluster.address, "--spill-dir", tmp_path), cluster.address.split(":")[1]
    assert "name taken, worker-0" in refusal(*joining, "--name", "worker-0")
    assert f"cannot listen on 127.0.0.1, port {port}" in refusal(*joining, "--port", port)
    assert f"cannot listen on 127.0.0.1, port {port}" in refusal("scheduler", "--port", port)
