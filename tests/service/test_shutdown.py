"""How a service stops, and what must not stop it."""

import signal
import subprocess

import pytest

from tests.support.callers import Caller, MiB, answer, endless, refusal, shared
from tests.support.services import TENSORD, wait_for, wait_until_ready


def test_sigterm_fails_readiness_finishes_what_runs_and_exits(tmp_path):
    with shared(tmp_path) as served, served.anyone.connection() as connection:
        caller, body = served.anyone, b'{"inputs": {"x": [7]}, "store": {"x": "last"}}'.ljust(MiB)
        wait_until_ready(served.url)
        connection.sendall(caller.head("/v1/run", len(body)) + body[:9])
        wait_for(lambda: caller.memory()["used"])
        served.process.send_signal(signal.SIGTERM)
        wait_for(lambda: caller.get("/readyz").status_code == 503)
        assert (caller.get("/readyz").json(), caller.get("/healthz").status_code) == ({"status": "stopping"}, 200)
        assert refusal(caller.run()) == (503, "shutting_down")
        connection.sendall(body[9:])
        assert answer(connection)[0] == 200
        assert served.process.wait(60) == 0
    with shared(tmp_path) as served:
        assert served.anyone.load("last") == 7


@pytest.mark.full
def test_what_outlasts_the_shutdown_time_is_stopped(tmp_path):
    with shared(tmp_path, "--shutdown-seconds", "0.2") as served, served.anyone.start(*endless()) as connection:
        wait_for(lambda: served.anyone.memory()["live"] >= MiB)
        served.process.terminate()
        assert answer(connection)[1]["code"] == "shutting_down"
        assert served.process.wait(60) == 0


@pytest.mark.full
def test_a_log_that_nobody_reads_does_not_stop_the_service(tmp_path):
    command = [*TENSORD, "serve", "--port=0", "--data-dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            with Caller(process.stdout.readline().split()[-1]) as caller:
                assert all(caller.run().is_success for _ in range(1000))  # a pipe holds about 300 lines
        finally:
            process.terminate()
        assert process.wait(60) == 0
