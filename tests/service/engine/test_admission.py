"""Memory, quotas and the queue, on real services."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import pytest

import tensord as td
from tests.support.callers import NPY, Caller, MiB, answer, endless, npy, refusal, shared, step
from tests.support.services import tree_memory, wait_for, wait_until_ready

LIMIT, QUOTA = 128 * MiB, 96 * MiB


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    flags = "--memory-limit", "128MiB", "--max-running", "2", "--max-queue", "4", "--max-refs", "50"
    with shared(tmp_path_factory.mktemp("admission"), *flags, tenants=("ann", "bob", "cat")) as service:
        yield service


@pytest.fixture
def team(served):
    """Each test leaves the service as it found it."""
    yield served
    wait_for(lambda: served.ann.memory()["used"] == 0 == served.ann.metric("tensord_running_requests"), 20)


def ones(out, size):
    return step("ones", out, shape=size, dtype="uint8")


def test_a_program_that_can_never_fit_is_refused_before_it_runs_with_both_figures(team):
    before = team.ann.memory()["peak"]
    steps = [ones("a", 40 * MiB), step("sum", "s", x="a"), ones("b", 40 * MiB), step("concat", "c", arrays=["a", "b"])]
    problem = team.ann.run(*steps, fetch=["s"]).json()
    assert (problem["status"], problem["code"], problem["step"], problem["allowed"]) == (413, "too_large", 3, QUOTA)
    assert 160 * MiB <= problem["needed"] < 161 * MiB
    assert f"{problem['needed']} bytes" in problem["detail"]
    assert str(QUOTA) in problem["detail"]
    assert team.ann.memory()["peak"] < max(before + 1, MiB)


def test_the_peak_counts_and_not_the_sum(team):
    chain = [step("cummax", f"x{n + 1} i{n}", x=f"x{n}", dim=0) for n in range(30)]
    reply = team.ann.run(step("arange", "x0", start=2 * MiB), *chain, step("max", "m", x="x30"), fetch=["m"])
    assert reply.json()["outputs"]["m"]["data"] == 2 * MiB - 1


@pytest.mark.parametrize(
    ("steps", "fields"),
    [
        ([ones("x", 8 * MiB)], {}),  # as text
        (
            [step("broadcast_to", "x", x=[1.0], shape=[4000, 4000])],
            {"headers": {"accept": "application/x-safetensors"}},
        ),
        ([step("repeat", "y", x=[1.0], repeats=[100 * MiB]), step("sum", "x", x="y")], {}),
        ([ones("a", 20 * MiB), step("nonzero", "y", x="a"), step("sum", "x", x="y")], {}),
        (
            [
                ones("a", 5000),
                step("nonzero", "n", x="a"),
                step("linalg.outer", "y", x1="n", x2="n"),
                step("sum", "x", x="y"),
            ],
            {},
        ),
        ([ones("a", 600), step("einsum", "x", subscripts="i,j,k->ijk", operands=["a"] * 3)], {"fetch": []}),
        ([step("ones", "a", shape=5 * MiB), step("argsort", "y", x="a"), step("sum", "x", x="y")], {}),
        (
            [
                step("ones", "a", shape=[400, 1, 400]),
                step("broadcast_to", "w", x="v", shape=[400, 400]),
                step("matmul", "y", x1="a", x2="w"),
                step("multiply", "z", x1="y", x2="w"),
                step("sum", "s", x="z"),
                step("grad", "x", y="s", wrt=["v"]),
            ],
            {"inputs": {"v": {"data": 1.0, "requires_grad": True}}},
        ),
        (
            [step("ones", "a", shape=8 * MiB, dtype="float32"), step("exp", "b", x="a"), step("sum", "x", x="b")],
            {"modes": ["crosscheck"]},
        ),
        ([step("ones", "a", shape=20 * MiB, device="xla"), step("sum", "x", x="a")], {}),
    ],
    ids=["text", "broadcast", "repeat", "nonzero", "after nonzero", "composite", "scratch", "gradient", "mode", "xla"],
)
def test_memory_counts_wherever_it_comes_from(team, steps, fields):
    reply = team.ann.run(*steps, **{"fetch": ["x"], **fields})
    assert refusal(reply) == (413, "too_large")
    assert reply.json()["needed"] > QUOTA
    assert team.ann.memory()["peak"] <= LIMIT


def test_a_small_selection_of_a_large_tensor_is_not_charged_for_its_bound(team):
    steps = step("zeros", "a", shape=[5000, 4000], dtype="bool"), step("nonzero", "i j", x="a")
    assert team.ann.run(*steps, fetch=["i"]).json()["outputs"]["i"]["data"] == []


@pytest.mark.full
@pytest.mark.parametrize(("route", "device"), [("run", "cpu"), ("run", "xla"), ("explain", "cpu")])
def test_a_tape_and_a_graph_count_however_small_their_tensors(tmp_path, route, device):
    steps = [step("diff", f"y{n}", x="x", n=100) for n in range(30)]
    x = {"data": [1.0] * 101, "requires_grad": device == "cpu"}
    program = {"inputs": {"x": x}, "steps": steps, "fetch": [f"y{n}" for n in range(30)], "device": device}
    with shared(tmp_path, "--memory-limit", "8MiB") as small:
        assert refusal(small.anyone.post(f"/v1/{route}", json=program)) == (413, "too_large")


def test_reports_count(team):
    steps = [step("abs", f"y{n}", x="x") for n in range(2000)]
    assert team.ann.run(*steps, inputs={"x": [1]}).is_success
    assert refusal(team.ann.run(*steps, inputs={"x": [1]}, modes=["trace"] * 16)) == (413, "too_large")


def test_parsing_counts(team):
    assert refusal(team.ann.post("/v1/ops/abs", content='{"x": [' + "[]," * 3 * MiB + "[]]}")) == (413, "too_large")


def test_resident_tensors_count_against_their_tenant_and_a_view_once(team):
    ann, bob = team.ann, team.bob
    ref = ann.keep(60 * MiB)
    part = step("getitem", "v", x={"ref": ref}, key=[{"slice": [0, 9, None]}])
    view = ann.run(part, keep=["v"], release=[ref]).json()["kept"]["v"]["ref"]
    assert 60 * MiB <= ann.memory()["yours"] < 61 * MiB
    problem = ann.run(ones("x", 40 * MiB), keep=["x"]).json()
    assert (problem["code"], problem["needed"] // MiB, problem["allowed"]) == ("quota_exceeded", 100, QUOTA)
    assert bob.run(ones("x", 40 * MiB)).status_code == 200
    crowded = bob.run(ones("x", 80 * MiB))
    assert (refusal(crowded), crowded.headers["retry-after"]) == ((429, "busy"), "1")
    ann.run(release=[view])
    assert bob.run(ones("x", 80 * MiB)).status_code == 200


def test_small_calls_cannot_keep_more_than_the_quota_or_the_refs_allow(team):
    refs = [team.ann.keep(QUOTA - 100_000)]
    while (reply := team.ann.run(step("ones", "x", shape=1000), keep=["x"])).status_code == 200:
        refs.append(reply.json()["kept"]["x"]["ref"])
    assert (refusal(reply), len(refs)) == ((413, "quota_exceeded"), 11)
    assert team.ann.post("/v1/ops/sum", json={"x": {"ref": refs[1]}}).json()["outputs"]["out"]["data"] == 1000
    team.ann.run(release=refs)
    names = [f"x{n}" for n in range(51)]
    reply = team.ann.run(inputs={name: [1] for name in names}, keep=names)
    assert (refusal(reply), "50 refs" in reply.text) == ((413, "quota_exceeded"), True)


def test_idle_buffers_give_way(team):
    for size in (10, 20, 30, 40):
        team.ann.run(step("ones", "a", shape=size * MiB // 8), step("cumsum", "b", x="a", dim=0))
    ref = team.ann.keep(90 * MiB)
    assert team.ann.memory()["pooled"] <= LIMIT - 90 * MiB
    team.ann.run(release=[ref])


def waiting(caller, count):
    wait_for(lambda: caller.metric("tensord_queue_length") == count, 30)


def test_the_queue_is_bounded_and_fair_and_small_calls_pass_it(team):
    ann, bob, cat = team.ann, team.bob, team.cat
    large = [ones("a", 90 * MiB), step("sum", "s", x="a")]
    with ExitStack() as opened:
        running = opened.enter_context(ann.start(*endless(8 * MiB)))
        wait_for(lambda: ann.memory()["live"] >= 8 * MiB)
        hers = []
        for count in range(4):
            hers.append(opened.enter_context(ann.start(*large, store={"s": f"turn {count}"})))
            waiting(ann, count + 1)
        full = ann.run(*large)
        assert (refusal(full), full.headers["retry-after"]) == ((429, "busy"), "1")
        his = opened.enter_context(bob.start(*large, store={"s": "turn"}))
        assert answer(hers.pop())[0] == 429  # her youngest makes way for him
        x = np.arange(50_000.0)
        for caller in (ann, cat):
            assert caller.post("/v1/ops/sum", json={"x": [1, 2]}).json()["outputs"]["out"]["data"] == 3
            summed = caller.post("/v1/ops/sum", content=npy(x), headers={"content-type": NPY})
            assert summed.json()["outputs"]["out"]["data"] == x.sum()
        assert ann.metric("tensord_queue_length") == 4
        running.close()
        times = [answer(connection)[1]["stored"]["s"]["modified"] for connection in (his, *hers)]
        assert times == sorted(times)
    assert ann.metric("tensord_queue_seconds_count") >= 4


def test_one_tenant_cannot_take_every_slot(team):
    with team.ann.start(*endless()), team.ann.start(*endless()):
        waiting(team.ann, 1)
        assert team.bob.run(ones("a", 30 * MiB)).status_code == 200


def test_a_request_leaves_the_queue_at_its_deadline_or_when_its_caller_does(team):
    with team.ann.start(*endless()):
        wait_for(lambda: team.ann.memory()["live"] >= MiB)
        late = team.ann.run(ones("a", 30 * MiB), headers={"tensord-deadline": "0.3"})
        assert refusal(late) == (408, "deadline_exceeded")
        with team.ann.start(ones("a", 30 * MiB), store={"a": "never"}):
            waiting(team.ann, 1)
        waiting(team.ann, 0)
    assert "never" not in team.ann.names()


def test_a_body_on_its_way_counts(team):
    with team.ann.connection() as connection:
        connection.sendall(team.ann.head("/v1/ops/abs", 50 * MiB, **{"content-type": NPY}) + b"\0" * MiB)
        wait_for(lambda: team.ann.memory()["yours"] == 50 * MiB, 20)


def test_a_reply_counts_until_it_has_been_read(team):
    body = b'{"shape": 6000000}'
    with team.ann.connection() as connection:
        connection.sendall(team.ann.head("/v1/ops/ones", len(body), accept=NPY) + body)
        connection.recv(1)
        assert team.ann.memory()["yours"] >= 48_000_000


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_tensor_that_is_being_read_counts_once_even_after_it_has_gone(team, is_stored):
    ann, ref = team.ann, team.ann.keep(70 * MiB)
    if is_stored:
        ann.run(inputs={"x": {"ref": ref}}, store={"x": "w"}, release=[ref])
    with ann.start(
        inputs={"x": {"ref": "w" if is_stored else ref}}, fetch=["x"], accept="application/x-safetensors"
    ) as slow:
        slow.recv(1)
        assert ann.memory()["used"] // MiB == 70
        ann.delete("/v1/tensors/w") if is_stored else ann.run(release=[ref])
        assert ann.memory()["used"] // MiB == 70


def test_requests_that_want_one_stored_tensor_share_its_loading(team):
    team.ann.run(ones("x", 70 * MiB), store={"x": "w"})
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: team.ann.load("w", index=":2").tolist(), range(4))) == [[1, 1]] * 4
    team.ann.delete("/v1/tensors/w")


def test_a_long_chain_fits_in_the_little_that_is_left(team):
    ref, chain = team.ann.keep(QUOTA - 4 * MiB), [step("abs", f"x{n + 1}", x=f"x{n}") for n in range(10)]
    assert team.ann.run(ones("x0", MiB), *chain).is_success
    team.ann.run(release=[ref])


@pytest.mark.full
def test_a_small_call_may_keep_while_others_claim_all_the_memory(team):
    with ExitStack() as opened:
        for caller, size in ((team.ann, 20), (team.bob, 12)):
            connection = opened.enter_context(caller.connection())
            connection.sendall(caller.head("/v1/ops/abs", size * MiB, **{"content-type": NPY}))
        wait_for(lambda: team.cat.memory()["used"] == 32 * MiB)
        held = team.cat.keep(QUOTA - 1024)
        assert team.cat.memory()["used"] == LIMIT
        team.bob.run(release=[team.bob.keep(1)])
        team.cat.run(release=[held])


def test_the_sdk_sends_in_parts_what_would_not_fit_at_once(team):
    with td.connect(team.url, api_key=team.keys["ann"]) as service:
        total = td.zeros(())
        for n in range(60):
            total = total + td.mean(td.asarray(np.full(MiB // 2, float(n))))
        assert float(total) == sum(range(60))
        td.sync(*[td.asarray(np.ones(7 * MiB, np.uint8)) for _ in range(10)])
        for n in range(4):
            service.tensors[f"layer {n}"] = np.full(40 * MiB // 8, n + 1.0)
        for n in range(4):
            total = total * td.max(service.tensors[f"layer {n}"])
        assert float(total) == 24 * sum(range(60))
        service.tensors.clear()


def test_the_sdk_raises_at_the_op_that_cannot_fit_and_goes_on(team):
    with td.connect(team.url, api_key=team.keys["ann"]):
        fine, huge = td.ones(3) + 1, td.ones(50 * MiB)
        assert fine.tolist() == [2, 2, 2]
        with pytest.raises(td.TooLargeError, match=r"needs \d+ bytes"):
            td.sync(huge)


@pytest.mark.full
@pytest.mark.parametrize("is_chunked", [False, True])
def test_64_clients_that_ask_for_ten_times_the_limit_each_get_a_result_or_429(tmp_path, is_chunked):
    limit, count = 256 * MiB, 64
    x = np.random.default_rng(0).random(10 * limit // count // 16)  # in and out
    body, expected = npy(x), np.cumsum(x)[-1]
    with shared(tmp_path, "--memory-limit", str(limit), "--max-queue", "48") as served:
        wait_until_ready(served.url)
        served.anyone.run()
        start, idle = threading.Barrier(count), tree_memory(served.process)

        def one(_):
            content = (body[at : at + MiB] for at in range(0, len(body), MiB)) if is_chunked else body
            with Caller(served.url) as caller:
                start.wait()
                reply = caller.post(
                    "/v1/ops/cumsum?dim=0", content=content, headers={"content-type": NPY, "accept": NPY}
                )
            if reply.status_code == 200:
                assert np.load(io.BytesIO(reply.content))[-1] == pytest.approx(expected)
            return reply.status_code

        with ThreadPoolExecutor(count) as threads:
            calls, peak = [threads.submit(one, n) for n in range(count)], idle
            while wait(calls, 0.05).not_done:
                peak = max(peak, tree_memory(served.process))
        statuses = [call.result() for call in calls]
        assert set(statuses) <= {200, 429}
        assert statuses.count(200) >= (4 if is_chunked else 48)
        assert peak - idle < 1.25 * limit
        assert served.anyone.get("/readyz").status_code == 200
        wait_for(lambda: served.anyone.memory()["used"] == 0, 20)
