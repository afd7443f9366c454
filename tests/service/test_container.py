"""The service in a container: under a CPU quota, and among Kubernetes's variables."""

import json
import os
import sys

import httpx
import pytest

from tensord.spec.errors import StartupError
from tensord_service.cluster.options import SchedulerOptions, WorkerOptions
from tensord_service.container import default_memory_limit, usable_cores
from tensord_service.settings import Settings
from tests.deploy.tools import output, tool
from tests.support.callers import MiB
from tests.support.services import ROOT, TENSORD, running_service

V1 = "3:cpuset:/other\n2:cpu,cpuacct:/pod/app\n0::/"


def v1(folder, quota, period=100_000):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": period}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "200000 50000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "12800000 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "300000 100000"}, 3),
        (V1, v1("cpu,cpuacct/pod/app", 300_000), 3),
        (V1, v1("cpu/pod", 500_000) | v1("cpu/pod/app", -1), 5),
        (V1, v1("cpu", 100_000, 50_000), 2),
        (V1, v1("cpu", -1) | v1("cpu/other", 100_000), 64),
        (None, {}, 64),
    ],
)
def test_the_usable_cores_follow_the_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    write_files(tmp_path, {"proc/self/cgroup": groups} if groups else {})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert usable_cores(tmp_path) == cores


@pytest.fixture
def with_one_core(tmp_path):
    """The start of a command that sees a quota of one core, in both versions of cgroups."""
    if usable_cores() < 2:
        pytest.skip("this machine has one core anyway")
    write_files(tmp_path / "cgroup", {"cpu.max": "100000 100000", **v1("cpu", 100_000)})
    return [tool("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", "--bind", tmp_path / "cgroup", "/sys/fs/cgroup"]


THREAD_COUNTS = """
import json, pathlib, numpy, threadpoolctl
from tensord_service import process
process.prepare()
import scipy.linalg, jax
jax.numpy.ones(3).sum().block_until_ready()
names = [task.read_text() for task in pathlib.Path("/proc/self/task").glob("*/comm")]
blas = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
print(json.dumps({"blas": blas, "xla": sum("XLAEigen" in name for name in names)}))
"""


@pytest.mark.parametrize(
    ("variables", "threads"),
    [({}, 1), pytest.param({"OMP_NUM_THREADS": "2", "PJRT_NPROC": "2"}, 2, marks=pytest.mark.full)],
)
def test_blas_and_xla_follow_the_quota_unless_the_operator_sets_them(with_one_core, variables, threads):
    inherited = {name: value for name, value in os.environ.items() if not name.endswith(("_THREADS", "NPROC"))}
    counts = json.loads(output(*with_one_core, sys.executable, "-c", THREAD_COUNTS, env=inherited | variables))
    assert counts == {"blas": [threads] * 2, "xla": threads}


@pytest.mark.full
def test_the_kernels_threads_follow_the_quota(with_one_core, tmp_path):
    with running_service(tmp_path, command=(*with_one_core, *TENSORD, "serve")) as served:
        assert httpx.get(f"{served.url}/v1/devices", timeout=60).json()["devices"][0]["threads"] == 1


def service_links(address):
    """What the kubelet sets for the Services tensord, tensord-scheduler and tensord-worker."""
    variables = {}
    for service in ("TENSORD", "TENSORD_SCHEDULER", "TENSORD_WORKER"):
        variables |= {f"{service}_SERVICE_HOST": "192.0.2.1", f"{service}_SERVICE_PORT": "80"}
        variables |= {f"{service}_SERVICE_PORT_HTTP": "80", f"{service}_PORT": address}
        link = f"{service}_PORT_80_TCP"
        variables |= {link: address, f"{link}_PROTO": "tcp", f"{link}_PORT": "80", f"{link}_ADDR": "192.0.2.1"}
    return variables


@pytest.mark.parametrize("address", ["tcp://192.0.2.1:80", "udp://192.0.2.1:80", "sctp://[2001:db8::1]:80"])
@pytest.mark.parametrize("command", [Settings, SchedulerOptions, WorkerOptions])
def test_service_links_change_no_setting(monkeypatch, command, address):
    monkeypatch.setenv("TENSORD_SCHEDULER", "tcp://127.0.0.1:8786")  # this one is no link
    expected = command.from_options({})
    for name, value in service_links(address).items():
        monkeypatch.setenv(name, value)
    assert command.from_options({}) == expected
    assert command.from_options({"port": "9000"}).port == 9000
    with pytest.raises(StartupError, match="the setting port"):
        command.from_options({"port": address})


def test_the_service_and_its_health_check_use_the_default_port_among_service_links(tmp_path):
    links = service_links("tcp://192.0.2.1:80")
    script = (
        '"$0" -m tensord serve & for _ in $(seq 200); do "$0" "$1" && exit; sleep 0.5; kill -0 $! || exit; done; false'
    )
    private_network = [tool("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid"]
    environment = {**os.environ, **links, "TENSORD_HOST": "127.0.0.1", "TENSORD_DATA_DIR": str(tmp_path)}
    printed = output(
        *private_network, "sh", "-c", script, sys.executable, ROOT / "deploy/health_check.py", env=environment
    )
    assert "listening on http://127.0.0.1:8470" in printed


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 2048}),
        ("0::/a/b", {"a/b/memory.max": None, "a/memory.max": 2048, "other/memory.max": 1}),
        ("4:memory:/seen/from/outside\n1:cpu:/", {"memory/memory.limit_in_bytes": 2048}),
    ],
)
def test_the_default_limit_follows_the_containers(tmp_path, groups, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(groups + "\n")
    for name, size in files.items():
        (file := tmp_path / "sys/fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{size * MiB if size else 'max'}\n")
    assert default_memory_limit(tmp_path) == int((2048 - 384) * MiB * 0.8)
