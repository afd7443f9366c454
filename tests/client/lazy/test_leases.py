"""What the service holds for a client, over a long loop, a crash and a restart."""

import gc
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import tensord as td
from tests.support.services import memory, running_service, wait_for, wait_until_ready


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("short leases"), "--lease-seconds=2") as service:
        wait_until_ready(service.url)
        yield service


@pytest.mark.full
def test_a_long_loop_leaves_nothing_behind_and_grows_neither_end(tmp_path):
    def iterate(count):
        nonlocal state
        for step in range(count):
            state = td.tanh(state + td.asarray(np.full(1000, step % 3)))
            state[::2] *= 0.5
            if step % 4 == 0:
                float(state[0])

    with running_service(tmp_path) as served, td.connect(served.url):
        wait_until_ready(served.url)
        process, state = psutil.Process(served.process.pid), td.zeros(1000)
        iterate(2000)
        settled = process.memory_info().rss
        gc.collect()
        blocks = sys.getallocatedblocks()
        iterate(8000)
        gc.collect()
        blocks = sys.getallocatedblocks() - blocks
        state = None
        td.sync()
        assert process.memory_info().rss - settled < 2 << 20  # one leaked tensor in ten iterations would be 6 MB
        assert blocks < 4000  # one leaked object in each would be 8000
        assert memory(served.url)["live"] == 0
        assert memory(served.url)["peak"] < 200_000


@pytest.mark.full
def test_releases_keep_up_with_a_loop_that_drops_more_than_a_request_carries(served):
    with td.connect(served.url):
        for _ in range(3):
            batch = [td.ones(10) for _ in range(2000)]
            batch[0].numpy()
        assert memory(served.url)["live"] == 2000 * 80


def test_a_copy_of_a_part_does_not_keep_the_whole_alive(served):
    with td.connect(served.url):
        whole = td.arange(100_000)
        parts = [whole[:2].copy(), whole[2:4].flatten(), td.asarray(whole[4:6], copy=True)]
        assert [part.tolist() for part in parts] == [[0, 1], [2, 3], [4, 5]]
        del whole
        td.sync()
        assert memory(served.url)["live"] == 6 * 8


def test_the_sdk_renews_its_leases_and_gives_back_what_it_drops_while_idle(served):
    with td.connect(served.url):
        kept, dropped = td.ones(20_000), td.ones(50_000)
        td.sync()
        del dropped
        time.sleep(4.5)
        wait_for(lambda: memory(served.url)["live"] == 160_000)
        assert float(kept.sum()) == 20_000
    assert memory(served.url)["live"] == 0


CLIENT = """
import sys, tensord as td
with td.connect(sys.argv[1]):
    large, small = td.ones(100_000), td.arange(3) + 1
    small.numpy()
    print("holding", flush=True)
    input()
    print((small * 2).tolist())
    try:
        float(large.sum())
    except td.RefExpiredError as error:
        print(error)
"""


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "asleep"])
def test_a_silent_clients_tensors_are_freed_when_its_lease_runs_out(served, fate):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLIENT, served.url], **pipes) as client:
        assert client.stdout.readline() == "holding\n"
        assert memory(served.url)["live"] == 800_024
        client.send_signal(fate)
        wait_for(lambda: memory(served.url)["live"] == 0)
        if fate == signal.SIGSTOP:
            client.send_signal(signal.SIGCONT)
            small, large = client.communicate("\n")[0].splitlines()
            assert (small, "has expired: it was not renewed for 2 seconds" in large) == ("[2, 4, 6]", True)


@pytest.mark.full
def test_a_restart_fails_the_tensors_that_it_lost_and_no_others(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with td.connect(f"http://127.0.0.1:{port}", retries=1):
        with running_service(tmp_path, f"--port={port}"):
            lost = [td.ones(20_000) for _ in range(3)]
            td.sync()
        derived, fresh = sum(lost), td.asarray(np.ones(20_000)) * 2
        with pytest.raises(td.ConnectionFailedError):
            fresh.numpy()
        with running_service(tmp_path, f"--port={port}"):
            assert float(fresh.sum()) == 40_000
            for failed in (derived, lost[2]):
                with pytest.raises(td.RefLostError, match="lost in a restart"):
                    failed.numpy()
