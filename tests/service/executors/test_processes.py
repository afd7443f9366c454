"""Worker processes: their crashes, their ends, their number and their memory."""

import http.client
import os
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

import tensord as td
from tests.support.callers import MiB, answer, endless, refusal, shared, step
from tests.support.services import is_alive, wait_for, wait_until_ready, worker_of


def one_long_op(size=3000):
    """At the default size it takes ten seconds or more."""
    return step("random.normal", "a", shape=[size, size], seed=0), step("linalg.eigvals", "values", x="a")


def total(caller, ref):
    return caller.post("/v1/ops/sum", json={"x": {"ref": ref}})


def value(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"]["out"]["data"]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("workers"), "--stop-seconds", "3", tenants=("ann", "bob")) as served:
        wait_until_ready(served.url)
        yield served


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSEGV], ids=["killed", "crashed"])
def test_a_worker_that_dies_in_a_request_costs_only_its_tenants_leased_tensors(team, fate):
    ann, bob, x = team.ann, team.bob, np.random.default_rng(0).random(MiB)
    hers, his, worker = ann.keep(MiB), bob.keep(MiB), worker_of(team, "ann")
    ann.save("weights", x)
    body = b'{"x": [3, 1, 2], "dim": 0}'.ljust(MiB)
    with ann.start(*endless()) as running, bob.connection() as uploading:
        wait_for(lambda: ann.memory()["live"] >= 2 * MiB)
        uploading.sendall(bob.head("/v1/ops/cumsum", len(body)) + body[:9])
        worker.send_signal(fate)
        status, problem = answer(running)
        uploading.sendall(body[9:])
        assert answer(uploading)[1]["outputs"]["out"]["data"] == [3, 4, 6]

    assert (status, problem["code"]) == (500, "worker_lost")
    assert refusal(lost := total(ann, hers)) == (410, "ref_lost")
    assert "crashed" in lost.json()["detail"]
    assert (ann.memory()["yours"], worker_of(team, "ann") == worker) == (0, False)
    np.testing.assert_array_equal(ann.load("weights"), x)
    assert value(total(bob, his)) == MiB
    assert refusal(total(bob, hers)) == (404, "not_found")
    bob.run(release=[his])
    ann.delete("/v1/tensors/weights")


def is_stopped(process):
    """Return whether every thread has stopped. SIGSTOP reaches them one by one, after `kill` has returned."""
    return all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in process.threads())


def test_the_request_just_after_a_crash_gets_a_new_worker(team):
    for _ in range(5):
        assert team.ann.run().is_success
        (worker := worker_of(team, "ann")).suspend()  # so that it cannot read the request, however late it dies
        wait_for(partial(is_stopped, worker))
        with team.ann.start(step("ones", "x", shape=2), fetch=["x"]) as connection:
            team.bob.run()
            worker.kill()
            assert answer(connection)[1]["outputs"]["x"]["data"] == [1, 1]
        wait_for(lambda: not is_alive(worker.pid))


def test_the_sdk_reports_lost_tensors_and_goes_on(team):
    with td.connect(team.url, api_key=team.keys["ann"]):
        td.sync(x := td.arange(5) * 2)
        (worker := worker_of(team, "ann")).kill()
        wait_for(lambda: not is_alive(worker.pid))
        with pytest.raises(td.RefLostError):
            (x + 1).tolist()
        assert (td.arange(5) * 2).tolist() == [0, 2, 4, 6, 8]


def test_others_are_served_while_a_worker_answers_nothing(team):
    ref, worker = team.ann.keep(3), worker_of(team, "ann")
    worker.suspend()
    try:
        with team.ann.start(inputs={"x": [0] * 100_000}):
            assert refusal(team.ann.run(headers={"tensord-deadline": "0.2"})) == (408, "deadline_exceeded")
            assert value(team.bob.post("/v1/ops/sum", json={"x": [1, 2]})) == 3
            assert team.bob.save("w", np.ones(MiB)).is_success
            assert team.bob.delete("/v1/tensors/w").is_success
            assert team.anyone.get("/healthz").is_success
            assert team.bob.get("/metrics").is_success
    finally:
        worker.resume()
    assert value(total(team.ann, ref)) == 3
    team.ann.run(release=[ref])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("how", ["deadline", "lost caller"])
def test_a_long_op_that_nobody_waits_for_is_stopped_by_ending_its_worker(team, how):
    ref, worker = team.ann.keep(3), worker_of(team, "ann")
    if how == "deadline":
        reply = team.ann.run(*one_long_op(), keep=["values"], headers={"tensord-deadline": "3"})
        assert refusal(reply) == (408, "deadline_exceeded")
        assert is_alive(worker.pid)  # the answer did not wait for that
    else:
        before = worker.cpu_times().user
        with team.ann.start(*one_long_op(), keep=["values"]):
            wait_for(lambda: worker.cpu_times().user > before + 1.5)
    wait_for(lambda: not is_alive(worker.pid), 30)
    assert "nobody waited" in total(team.ann, ref).json()["detail"]
    wait_for(lambda: team.bob.memory()["used"] == 0 == team.bob.metric("tensord_running_requests"), 30)


@pytest.mark.full
def test_a_request_that_gives_up_behind_a_long_op_does_not_end_the_worker(team):
    ref, worker = team.ann.keep(3), worker_of(team, "ann")
    before = worker.cpu_times().user
    with team.ann.start(*one_long_op(1200), keep=["values"]) as wanted:
        wait_for(lambda: worker.cpu_times().user > before + 0.3)
        worker.suspend()  # as if the op held the global lock for longer than --stop-seconds
        assert team.ann.run(headers={"tensord-deadline": "0.1"}).status_code == 408
        assert team.ann.run(headers={"tensord-deadline": "4"}).status_code == 408
        worker.resume()
        status, reply = answer(wanted)
    assert (status, value(total(team.ann, ref))) == (200, 3)
    team.ann.run(release=[ref, reply["kept"]["values"]["ref"]])


def test_a_program_that_stops_between_two_ops_keeps_its_worker_and_its_tensors(team):
    ref, worker = team.ann.keep(3), worker_of(team, "ann")
    assert team.ann.run(*endless(), headers={"tensord-deadline": "1"}).status_code == 408
    wait_for(lambda: team.ann.metric("tensord_running_requests") == 0)
    assert (value(total(team.ann, ref)), worker_of(team, "ann")) == (3, worker)
    team.ann.run(release=[ref])


def test_an_abandoned_compile_gives_its_slot_back(team):
    steps = [step("cummin", f"x{n + 1} i{n}", x=f"x{n}", dim=n % 2) for n in range(400)]
    team.ann.run(step("ones", "x", shape=2), fetch=["x"], device="xla")
    worker = worker_of(team, "ann")
    before = worker.cpu_times().user
    with team.ann.start(step("ones", "x0", shape=[3000, 3001]), *steps, keep=["x400"], device="xla"):
        wait_for(lambda: worker.cpu_times().user > before + 2)
    wait_for(lambda: not is_alive(worker.pid) and team.bob.metric("tensord_running_requests") == 0, 30)


def test_no_shared_buffer_is_mapped_by_two_tenants(team):
    def segments(tenant):
        with td.connect(team.url, api_key=team.keys[tenant]) as service:
            x = np.random.default_rng(0).random(MiB)
            np.testing.assert_array_equal(service.call("cummin", x=x, dim=0).values, np.minimum.accumulate(x))
        maps = Path(f"/proc/{worker_of(team, tenant).pid}/maps").read_text()
        return set(re.findall(r"(\d+) +/memfd:tensord", maps))

    hers, his = segments("ann"), segments("bob")
    assert (len(hers) >= 3, len(his) >= 3, hers & his) == (True, True, set())  # the body, and both results


def test_a_worker_that_dies_while_it_stores_leaves_no_file(team):
    files, worker = team.data / "tensors", (team.ann.run(), worker_of(team, "ann"))[1]
    wait_for(lambda: not os.listdir(files))
    names = {f"x{n}": f"layer {n}" for n in range(100)}
    with team.ann.start(*[step("ones", name, shape=MiB // 2) for name in names], store=names) as connection:
        wait_for(lambda: os.listdir(files))
        worker.kill()
        assert answer(connection)[1]["code"] == "worker_lost"
    wait_for(lambda: not os.listdir(files), 30)
    assert team.ann.names() == []


@pytest.mark.full
def test_a_worker_that_dies_as_it_commits_a_store_leaves_the_old_tensor_or_the_new(tmp_path):
    """The worker stops the API process, asks for the commit and dies, so that both are found at once."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, socket\n"
        "send = socket.socket.send\n"
        "def dying(connection, data):\n"
        f"    if b'call_index' in bytes(data) and b'change' in bytes(data) and os.path.exists('{tmp_path}/api'):\n"
        f"        os.kill(int(open('{tmp_path}/api').read()), signal.SIGSTOP)\n"
        "        send(connection, data)\n"
        "        os._exit(1)\n"
        "    return send(connection, data)\n"
        "socket.socket.send = dying\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with shared(tmp_path, env={"PYTHONPATH": path}) as served:
        served.anyone.save("w", np.zeros(3))
        worker = worker_of(served)
        (tmp_path / "api").write_text(str(served.process.pid))
        with served.anyone.start(step("ones", "x", shape=3), store={"x": "w"}) as connection:
            wait_for(lambda: not is_alive(worker.pid))
            served.process.send_signal(signal.SIGCONT)
            assert answer(connection)[1]["code"] == "worker_lost"
        assert served.anyone.load("w").tolist() in ([0, 0, 0], [1, 1, 1])


def test_a_reply_of_many_large_outputs_takes_few_descriptors(team):
    names = [f"x{n}" for n in range(100)]
    steps = [step("add", name, x1="ones", x2=n) for n, name in enumerate(names)]
    steps.insert(0, step("ones", "ones", shape=MiB // 16))
    with team.ann.start(*steps, fetch=names, accept="application/x-safetensors") as unread:
        reply = http.client.HTTPResponse(unread)
        reply.begin()
        assert worker_of(team, "ann").num_fds() < 100
        outputs = safetensors.numpy.load(reply.read())
    assert [set(outputs[name].tolist()) for name in names] == [{n + 1} for n in range(100)]


def test_a_worker_that_dies_during_a_download_ends_that_connection(team):
    ref = team.ann.keep(200 * MiB)
    with team.ann.start(inputs={"x": {"ref": ref}}, fetch=["x"], accept="application/x-safetensors") as connection:
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        worker_of(team, "ann").kill()
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            reply.read()
    assert team.ann.run().is_success


def test_workers_outlive_their_fork_server_and_a_new_one_starts_more(team):
    ref, _ = team.bob.keep(3), team.ann.run()
    [fork_server] = psutil.Process(team.process.pid).children()
    for process in (fork_server, *fork_server.children()):
        if process != worker_of(team, "bob"):
            process.kill()
    wait_for(lambda: "fork server ended" in team.log.read_text())
    assert (value(total(team.bob, ref)), value(total(team.ann, team.ann.keep(5)))) == (3, 5)


def test_idle_workers_exit_and_free_a_slot_but_not_those_that_hold_tensors(tmp_path):
    flags = "--max-workers", "2", "--worker-idle-seconds", "2"
    with shared(tmp_path, *flags, tenants=("ann", "bob", "cat")) as team:
        hers, his = team.ann.keep(3), team.bob.keep(3)
        crowded = team.cat.run()
        assert (refusal(crowded), crowded.headers["retry-after"]) == ((429, "busy"), "1")

        bobs = worker_of(team, "bob")
        team.bob.run(release=[his])
        assert team.cat.run().is_success
        wait_for(lambda: not is_alive(bobs.pid), 30)
        wait_for(lambda: team.ann.metric("tensord_worker_processes") == 1, 30)
        assert value(total(team.ann, hers)) == 3


@pytest.mark.full
def test_the_workers_own_memory_counts_against_the_limit(tmp_path):
    tenants = [f"tenant{n}" for n in range(14)]
    with shared(tmp_path, "--memory-limit", "64MiB", tenants=tenants) as team:
        wait_until_ready(team.url)
        callers = [getattr(team, tenant) for tenant in tenants]
        replies = [caller.run(step("ones", "x", shape=1), keep=["x"]) for caller in callers]
        statuses = [reply.status_code for reply in replies]
        assert (statuses[:4], statuses[-1]) == ([200] * 4, 429)
        assert 32 * MiB < callers[0].memory()["used"] <= 96 * MiB
        for caller, reply in zip(callers[:4], replies, strict=False):
            caller.run(release=[reply.json()["kept"]["x"]["ref"]])
        assert callers[-1].run(step("ones", "x", shape=32 * MiB, dtype="uint8")).is_success


@pytest.mark.full
def test_no_process_outlives_a_service_that_is_killed(tmp_path):
    with shared(tmp_path) as served:
        served.anyone.run()
        worker_of(served).suspend()  # as deaf as one that holds the global lock
        descendants = psutil.Process(served.process.pid).children(recursive=True)
        served.process.kill()
        wait_for(lambda: not any(is_alive(process.pid) for process in descendants), 60)


@pytest.mark.full
def test_an_op_that_takes_far_longer_than_its_estimate_is_stopped(tmp_path):
    """Subnormal numbers slow down only some processors, so here NumPy's product is replaced by one that never ends."""
    (tmp_path / "sitecustomize.py").write_text(
        "import numpy\ndef slow(*arguments, **options):\n    while True: pass\nnumpy.matmul = slow\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with shared(tmp_path, "--max-step-work", "0.5", env={"PYTHONPATH": path}) as served:
        steps = step("full", "a", shape=[1000, 1000], fill_value=1e-160), step("matmul", "b", x1="a", x2="a")
        reply = served.anyone.run(*steps, keep=["b"], headers={"tensord-deadline": "40"})
        assert (refusal(reply), reply.json()["step"]) == ((413, "too_large"), 1)
        wait_for(lambda: served.anyone.metric("tensord_running_requests") == 0, 30)


@pytest.mark.full
def test_workers_run_without_forking_and_without_memfd_as_on_macos(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, platform\ndel os.memfd_create\nplatform.system = lambda: 'Darwin'\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with shared(tmp_path, env={"PYTHONPATH": path}) as served, td.connect(served.url) as service:
        x = np.random.default_rng(0).random(MiB)
        np.testing.assert_array_equal(service.call("cummin", x=x, dim=0).values, np.minimum.accumulate(x))
        worker = worker_of(served)
        assert "tensord_service.executors.processes.worker" in worker.cmdline()
        assert "memfd" not in Path(f"/proc/{worker.pid}/maps").read_text()
