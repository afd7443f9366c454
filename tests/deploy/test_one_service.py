"""The service of a plain `up`, with the profile metrics beside it."""

import json
from contextlib import ExitStack

import pytest

from tests.deploy.config_files import resolved
from tests.deploy.hosts import Machine
from tests.deploy.stack import Stack

pytestmark = pytest.mark.full  # they start the whole stack

CUMMIN = ("/v1/ops/cummin", "--data", '{"x": [3.0, 1.0, 2.0], "dim": 0}')


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    with ExitStack() as cleanup:
        stack = Stack(cleanup, folder, Machine(cleanup), resolved(folder, "metrics"))
        stack.wait_until_ready()
        yield stack


@pytest.fixture(scope="module")
def key(stack):
    return stack.first_key()


def test_a_caller_needs_a_key_and_the_readmes_command_prints_one(stack, key):
    assert stack.call("tensord", *CUMMIN)[0] == 401
    status, reply = stack.call("tensord", *CUMMIN, *key)
    assert (status, reply["outputs"]["indices"]["data"]) == (200, [0, 1, 1])


def test_a_new_container_has_the_keys_and_the_named_tensors_and_its_health_check_follows(stack, key):
    api = stack["tensord"]
    program = {"inputs": {"x": [4, 5]}, "store": {"x": "kept"}, "fetch": []}
    assert stack.call("tensord", "/v1/run", "--data", json.dumps(program), *key)[0] == 200
    assert api.stop() == 0
    assert "no answer" in api.exec(*api.image.health_check).stderr

    api.start()
    stack.wait_until_ready()
    assert api.exec(*api.image.health_check).returncode == 0
    program = {"inputs": {"x": {"ref": "kept"}}, "fetch": ["x"]}
    assert stack.call("tensord", "/v1/run", "--data", json.dumps(program), *key)[1]["outputs"]["x"]["data"] == [4, 5]


def test_prometheus_scrapes_the_service_with_a_key_that_each_start_replaces(stack, key):
    file, maker = stack.volumes / "metrics-key/key", stack["metrics-key"]
    old = file.read_text().strip()
    assert maker.exec(*maker.service["command"]).returncode == 0
    assert file.stat().st_mode & 0o004, "Prometheus has another user"
    assert stack.call("tensord", "/metrics", "--header", f"Authorization: Bearer {old}")[0] == 401

    assert stack.call("tensord", "/v1/ops/cummax", "--data", "{}", *key)[0] == 422
    query = 'query=tensord_requests_total{job="tensord", route="/v1/ops/{op}", status="422"}'

    def scraped():
        status, reply = stack.call("prometheus", "/api/v1/query", "--data-urlencode", query)
        return status == 200 and reply["data"]["result"]

    assert [series["value"][1] for series in stack.wait_for(scraped)] == ["1"]
