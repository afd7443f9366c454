"""A session after a limit, a deadline and Ctrl-C."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import tensord as td
from tests.support.services import memory, running_service, wait_for, wait_until_ready

MB = 1 << 17  # in float64s


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    flags = "--memory-limit=256MiB", "--memory-quota=64MiB", "--max-steps=1500"
    with running_service(tmp_path_factory.mktemp("limited"), *flags) as service:
        wait_until_ready(service.url)
        yield service
    assert "Traceback" not in service.log.read_text()


def endless():
    """Minutes of work, in short steps."""
    x = td.eye(1200)
    for _ in range(1400):
        x = x @ x
    return x


def ops(programs):
    return [step["op"] for program in programs for step in program.steps]


def test_a_program_with_too_many_steps_is_split(served, programs):
    with td.connect(served.url):
        x = td.zeros(2)
        for _ in range(3 * 2048):
            x = x + 1
        assert x.tolist() == [3 * 2048] * 2
    assert [len(program.steps) > 1500 for program in programs].count(True) == 1  # from whose refusal it learnt


@pytest.mark.parametrize(
    "use",
    [
        lambda service: td.ones(40 * MB).sum().item(),
        lambda service: service.call("sum", x=np.ones(40 * MB)),
        lambda service: service.tensors.put("large", np.ones(40 * MB)).shape[0],
    ],
    ids=["program", "call", "put"],
)
def test_dropped_tensors_are_given_back_when_the_quota_is_short(served, use):
    with td.connect(served.url, retries=0) as service:
        kept = td.ones(50 * MB)
        td.sync()
        del kept
        assert use(service) == 40 * MB


def test_a_tensor_past_the_quota_waits_for_memory_and_holds_up_no_other(served):
    with td.connect(served.url):
        kept = td.ones(40 * MB)
        td.sync()
        second = td.full(40 * MB, 2.0)
        for _ in range(2):
            with pytest.raises(td.QuotaError):
                td.sync()
        assert kept[:2].tolist() == [1, 1]
        del kept
        assert second[:2].tolist() == [2, 2]


def test_a_step_that_can_never_fit_fails_alone_with_both_figures(served):
    with td.connect(served.url):
        huge, beside = td.ones(1000 * MB), td.ones(2)
        assert beside.tolist() == [1, 1]
        with pytest.raises(td.TooLargeError, match=r"test_failures\.py") as raised:
            td.sync(huge)
        assert raised.value.needed >= 1000 << 20 > raised.value.allowed


def test_after_a_deadline_only_what_is_needed_is_sent_again_and_then_kept(served, programs):
    with td.connect(served.url, deadline=2):
        doomed, data = endless(), td.asarray(np.ones(20_000))
        doubled = data * 2
        with pytest.raises(td.DeadlineError):
            doomed.numpy()
        programs.clear()
        assert [float(doubled.sum()), float(doubled.max()), float(data.min())] == [40_000, 2, 1]
        assert ops(programs) == ["multiply", "sum", "max", "min"]
        assert sum(program.uploaded for program in programs) == 160_000
        with pytest.raises(td.DeadlineError):
            td.sync()


def test_a_mode_block_that_ran_out_of_time_is_not_sent_again(served, programs):
    with td.connect(served.url, deadline=2):
        with pytest.raises(td.DeadlineError), td.mode("trace"):
            endless()
        with td.mode("trace") as trace:
            td.ones(2)
        td.sync()
        assert ([entry["op"] for entry in trace.report], ops(programs[1:])) == (["ones"], ["ones"])


CLIENT = """
import signal, sys, tensord as td
signal.signal(signal.SIGINT, signal.default_int_handler)
with td.connect(sys.argv[1]):
    x = td.eye(1200)
    for _ in range(1400):
        x = x @ x
    try:
        x.numpy()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    input()
    print((td.arange(3) + 1).tolist())
"""


def test_ctrl_c_stops_the_program_and_leaves_the_session_usable(served):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLIENT, served.url], **pipes) as client:
        try:
            wait_for(lambda: memory(served.url)["live"] >= 1200 * 1200 * 8)
            client.send_signal(signal.SIGINT)
            assert client.stdout.readline() == "interrupted\n"
            wait_for(lambda: memory(served.url)["live"] == 0)  # had it run to its end, x would be kept
            assert client.communicate("\n", 120)[0] == "[1, 2, 3]\n"
        finally:
            client.kill()
    assert memory(served.url)["live"] == 0
