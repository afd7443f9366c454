"""Build the CPU image, and call a container of it."""

import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

import tensord as td
from tests.deploy import config_files, engines
from tests.deploy.tools import output, works
from tests.support.services import ROOT, wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]  # the first test builds the image
LIST_KERNELS = ("find", "/kernels", "-name", "*.nb?", "-printf", "%f %T@\n")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    kind = engines.Docker if works("docker", "info") else engines.Buildah
    with ExitStack() as cleanup:
        yield kind(cleanup, tmp_path_factory.mktemp("image"))


def test_it_answers_a_request_as_its_own_user_with_the_kernels_that_it_came_with(engine):
    kernels = set(output(*engine.in_image, *LIST_KERNELS).splitlines())
    assert any("cumprod_float64" in name for name in kernels)

    url, (_, *health_check) = engine.start(), engine.config["Healthcheck"]["Test"]
    wait_for(lambda: subprocess.run([*engine.in_container, *health_check], capture_output=True).returncode == 0)
    key = output(*engine.in_container, *config_files.first_key_command()[1]).strip()
    with td.connect(url, api_key=key) as service:
        assert service.call("cummin", x=[3.0, 1.0, 2.0], dim=0).indices.tolist() == [0, 1, 1]
        assert service.call("cumprod", x=[2.0, 3.0], dim=0).tolist() == [2, 6]
    with pytest.raises(td.UnauthorizedError), td.connect(url, api_key="") as service:
        service.call("cummin", x=[1], dim=0)

    assert output(*engine.in_container, "stat", "--format=%U %u", "/data/index.sqlite") == "tensord 10001\n"
    assert set(output(*engine.in_container, *LIST_KERNELS).splitlines()) == kernels


def test_it_is_a_scheduler_and_a_worker_too_and_a_sharded_scan_compiles_nothing(engine):
    script = Path(__file__).with_name("small_cluster.py").read_text()
    both = f'python -c "$0" && {shlex.join(LIST_KERNELS)}'  # in one container, since Docker removes each
    kernels = output(*engine.in_image, *LIST_KERNELS).splitlines()
    indices, *after = output(*engine.in_image, "sh", "-c", both, script).splitlines()
    assert (indices, set(after)) == ("[0, 1, 1, 3, 3, 5, 5]", set(kernels))


def test_its_user_can_fill_the_volumes_but_cannot_change_the_code(engine):
    output(*engine.in_image, "sh", "-ec", "tensord certs /tls; touch /metrics-key/key")
    assert output(*engine.in_image, "find", "/opt", "-writable") == ""


def test_every_package_in_it_is_pinned(engine):
    def versions(text):
        return {re.sub(r"[-_.]+(?=.*==)", "-", line.partition(" ;")[0].lower()) for line in text.splitlines()}

    installed = versions(output(*engine.in_image, "pip", "freeze", "--exclude=tensord"))
    assert any(line.startswith("distributed==") for line in installed)
    assert installed <= versions((ROOT / "constraints.txt").read_text())
