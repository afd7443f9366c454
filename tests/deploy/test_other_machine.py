"""The manual's recipe for a worker on another machine."""

import shutil
from contextlib import ExitStack

import pytest

from tests.deploy.config_files import other_machine, resolved
from tests.deploy.hosts import Machine
from tests.deploy.stack import Stack

SETTINGS = {"TENSORD_LOCAL_ELEMENTS": 0, "TENSORD_CHUNK_SIZE": 3}


@pytest.mark.full
def test_a_worker_on_another_machine_joins_and_serves(tmp_path):
    variables, command = other_machine()
    config = resolved(tmp_path, settings=SETTINGS, **variables)
    with ExitStack() as cleanup:
        first = Machine(cleanup)
        first.add_network("private")
        second = first.add_host("private")
        assert (first.addresses["private"], second.addresses["private"]) == ("10.0.0.1", "10.0.0.2")
        stack = Stack(cleanup, tmp_path, first, config)

        copy = {"type": "bind", "source": shutil.copytree(stack.volumes / "tls", tmp_path / "tls"), "target": "/tls"}
        command = [word.replace("~/tls", "/tls") for word in command]
        stack.add("far", {"build": {"target": "cpu"}, "command": command, "volumes": [copy]}, second).start()
        stack.wait_until_ready()
        key = stack.first_key()
        stack.wait_for(lambda: len(stack.workers(key)) == 3)
        stack.scan(key, "cluster")

        assert [worker.stop() for worker in stack.containers["worker"]] == [0, 0]
        [name] = stack.scan(key, "cpu")
        assert name.startswith("far-1-")
