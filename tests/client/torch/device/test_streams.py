"""Failures of a real service, after which a program goes on as it would in eager PyTorch."""

import contextlib
import gc
import math
import multiprocessing
import select
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import tensord as td
import tensord.torch
from tensord._http.connections import Connection
from tensord._lazy.graph import Node, Value
from tests.support.services import memory, running_service, wait_until_ready

GOOD, OTHER, BAD = [1, 2, 3], [4, 0, 4], [1, 99, 3]
OPTIMIZERS = {
    "momentum": lambda parameters: optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1),
    "adamw": lambda parameters: optim.AdamW(parameters, 0.1),
    "fused": lambda parameters: optim.AdamW(parameters, 0.1, fused=True),
}


class Trainer:
    def __init__(self, device, optimizer="adamw"):
        torch.manual_seed(0)
        self.device = device
        self.model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(device)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def loss(self, tokens):
        return self.model(torch.tensor(tokens, device=self.device)).square().mean()

    def step(self, tokens):
        self.optimizer.zero_grad()
        (loss := self.loss(tokens)).backward()
        self.optimizer.step()
        return loss

    def assert_as_after(self, *batches, optimizer="adamw"):
        expected = Trainer("cpu", optimizer)
        for tokens in batches:
            expected.step(tokens)
        actual_state, expected_state = [
            (each.model.state_dict(), each.optimizer.state_dict()["state"]) for each in (self, expected)
        ]
        assert_close(actual_state, expected_state, check_device=False, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    flags = "--memory-limit=256MiB", "--memory-quota=32MiB", "--max-steps=200", "--max-body-size=256KiB"
    with running_service(tmp_path_factory.mktemp("limited"), *flags) as served:
        wait_until_ready(served.url)
        yield served.url


@pytest.fixture
def limited_device(limited):
    with td.connect(limited, retries=0):
        yield tensord.torch.device()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("batches", [[BAD, GOOD, OTHER], [GOOD, BAD, BAD, OTHER]], ids=["first", "later"])
def test_a_bad_batch_is_skipped(tensord_device, optimizer, batches):
    trainer = Trainer(tensord_device, optimizer)
    for tokens in batches:
        expectation = pytest.raises(IndexError, match=r"(?s)99.*test_streams\.py.*return self\.model\(")
        with expectation if tokens is BAD else contextlib.nullcontext():
            trainer.step(tokens).item()
    trainer.assert_as_after(GOOD, OTHER, optimizer=optimizer)


# The derivatives of these do not read the result that fails.
FAILING_TERMS = {
    "binary_cross_entropy": lambda w: nn.functional.binary_cross_entropy(w * math.nan, w.detach().sigmoid()),
    "negative_index": lambda w: nn.functional.embedding(torch.tensor([-1], device=w.device), w).sum(),
    "singular": lambda w: torch.linalg.inv(w[:4] * 0).sum(),
    "assertion": lambda w: torch._assert_async(w.sum() > 1e9) or w.sum(),
}


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("term", FAILING_TERMS)
def test_a_failed_forward_pass_gives_no_gradient(tensord_device, term, accumulates):
    trainer = Trainer(tensord_device)
    trainer.step(GOOD).item()
    trainer.optimizer.zero_grad()

    def bad_batch():
        (loss := trainer.loss(OTHER) + FAILING_TERMS[term](trainer.model[0].weight)).backward()
        if not accumulates:
            trainer.optimizer.step()
        loss.item()

    with pytest.raises(RuntimeError):
        bad_batch()
    trainer.loss(OTHER).backward()
    trainer.optimizer.step()
    trainer.assert_as_after(GOOD, OTHER)


@pytest.mark.parametrize("reads_loss", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_loop_that_clips_and_clears_its_gradients_last_skips_a_bad_batch(tensord_device, reads_loss, set_to_none):
    def train(device):
        trainer, failures = Trainer(device), 0
        for tokens in (GOOD, OTHER, BAD, GOOD, BAD, BAD, OTHER):
            try:
                (loss := trainer.loss(tokens)).backward()
                nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)
                trainer.optimizer.step()
                trainer.optimizer.zero_grad(set_to_none)
                if reads_loss:
                    loss.item()
            except IndexError:
                failures += 1
        return failures, trainer.model.state_dict()

    assert_close(train(tensord_device), train("cpu"), check_device=False, atol=1e-4, rtol=1e-4)


def test_a_step_is_undone_in_an_optimizer_that_also_has_local_parameters(tensord_device):
    weight = nn.Parameter(torch.ones(2, device=tensord_device))
    optimizer = optim.Adam([nn.Parameter(torch.ones(1)), weight])
    for index in (0, 9):
        weight[torch.tensor([index], device=tensord_device)].sum().backward()
        with pytest.raises(IndexError) if index else contextlib.nullcontext():
            optimizer.step()  # The second one sends both, since nothing was read in between.
    assert optimizer.state[weight]["step"] == 1


def test_an_error_reaches_the_thread_that_called_the_op(tensord_device):
    trainer = Trainer(tensord_device)
    trainer.step(BAD)
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(lambda: torch.full((99,), 3, device=tensord_device).tolist()).result() == [3] * 99
    with pytest.raises(IndexError, match="99"):
        torch.tensord.synchronize(tensord_device)


def test_a_good_step_in_the_same_request_is_kept(tensord_device):
    trainer = Trainer(tensord_device)
    trainer.step(GOOD)
    with pytest.raises(IndexError):
        trainer.step(BAD).item()
    trainer.assert_as_after(GOOD)


def test_a_failure_in_one_gradient_undoes_the_whole_step(tensord_device):
    trainer = Trainer(tensord_device)
    trainer.step(GOOD).item()
    hook = trainer.model[0].weight.register_hook(lambda gradient: gradient[torch.tensor([0, 1, 2, 3, 99])])
    with pytest.raises(IndexError, match="register_hook"):
        trainer.step(OTHER).item()
    hook.remove()
    trainer.step(GOOD).item()
    trainer.assert_as_after(GOOD, GOOD)


def test_the_gradients_of_a_bad_batch_do_not_spoil_the_next(tensord_device):
    trainer = Trainer(tensord_device)
    for tokens in (BAD, GOOD, BAD, OTHER):
        with contextlib.suppress(IndexError):
            (loss := trainer.loss(tokens)).backward()
            loss.item()
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()
    trainer.assert_as_after(GOOD, OTHER)


def test_a_tensor_goes_back_to_before_the_first_of_several_failures(tensord_device):
    x, other = torch.zeros(2, 3, device=tensord_device), torch.zeros(3, device=tensord_device)
    table = torch.ones(5, device=tensord_device)
    x[0] += 1
    first = table[torch.tensor([0, 1, 77])]
    x.T[1] *= 5
    x[1] += first
    other += 2
    x.copy_(table[torch.tensor([0, 1, 88])] + x)
    with pytest.raises(IndexError, match="77"):
        other.tolist()
    assert (x.tolist(), other.tolist()) == ([[1, 1, 1], [0, 0, 0]], [2, 2, 2])

    x += 1
    x += first
    with pytest.raises(IndexError, match="77"):
        x.tolist()
    assert x.tolist() == [[2, 2, 2], [1, 1, 1]]


def test_writes_are_undone_if_the_sdk_ran_the_failed_op(service):
    x = torch.ones(3, device=tensord.torch.device())
    x += x[torch.tensor(BAD)]
    assert td.arange(2).tolist() == [0, 1]
    with pytest.raises(IndexError):
        x.tolist()
    assert x.tolist() == [1, 1, 1]


@contextlib.contextmanager
def unreliable(url, drops):
    """Yield the URL of a relay. It cuts a connection at the next "request" or "reply" for each such word in `drops`."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as upstream:
                routes = {self.request: ("request", upstream), upstream: ("reply", self.request)}
                while data := (source := select.select(routes, [], [])[0][0]).recv(1 << 16):
                    kind, destination = routes[source]
                    if kind in drops:
                        drops.remove(kind)
                        break
                    destination.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_a_lost_connection_is_retried_and_applies_the_step_once(url, lost):
    with unreliable(url, drops := []) as relayed, td.connect(relayed):
        trainer = Trainer(tensord.torch.device())
        for tokens in (GOOD, OTHER, GOOD, GOOD):
            drops.append(lost)
            trainer.step(tokens).item()
            assert not drops
        trainer.assert_as_after(GOOD, OTHER, GOOD, GOOD)


def interrupt_next_request(monkeypatch, *, after):
    send = Connection.send

    def interrupted(self, request, progress=None):
        if threading.current_thread() is not threading.main_thread():  # It renews the leases.
            return send(self, request, progress)
        monkeypatch.setattr(Connection, "send", send)
        if after:
            send(self, request, progress)
        raise KeyboardInterrupt

    monkeypatch.setattr(Connection, "send", interrupted)


@pytest.mark.parametrize(("tokens", "after"), [(OTHER, False), (OTHER, True), (BAD, False)])
def test_an_interrupted_request_runs_with_the_next(tensord_device, monkeypatch, after, tokens):
    trainer = Trainer(tensord_device)
    trainer.step(GOOD).item()
    interrupt_next_request(monkeypatch, after=after)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(tokens).item()

    with pytest.raises(IndexError) if tokens is BAD else contextlib.nullcontext():
        torch.tensord.synchronize(tensord_device)
    trainer.assert_as_after(GOOD, *([OTHER] if tokens is OTHER else []))


def test_a_batch_that_does_not_fit_fails_at_its_line_and_training_goes_on(limited_device):
    trainer = Trainer(limited_device)
    trainer.step(GOOD)
    trainer.optimizer.zero_grad()
    loss = (trainer.loss(OTHER) * torch.arange(1 << 26, device=limited_device)).sin().sum()
    loss.backward()
    with pytest.raises(td.TooLargeError, match=r"(?s)bytes of memory.*torch\.arange\(1 << 26"):
        trainer.optimizer.step()  # Nothing has been read since the last step, so this one sends the request.
    trainer.step(OTHER).item()
    trainer.assert_as_after(GOOD, OTHER)


def test_a_tensor_past_the_quota_fails_and_the_others_stay(limited_device):
    first = torch.arange(1 << 19, device=limited_device)
    copies = [first + count for count in range(20)]
    with pytest.raises(td.QuotaError, match=r"(?s)quota.*first \+ count"):
        copies[-1][3].item()
    del copies[2:]
    assert (copies[0] + copies[1])[3].item() == 7


def test_a_step_past_the_limits_of_one_request_runs(limited_device):
    def gradient(x):
        y = x.requires_grad_().view(70, -1).mean(1)
        for _ in range(150):
            y = y.sin() + 0.1
        return torch.autograd.grad(y.sum() * x.sum(), x)[0].cpu()

    x = torch.rand(70_000)
    assert_close(gradient(x.to(limited_device)), gradient(x))


@pytest.mark.full
def test_after_a_restart_a_lost_tensor_raises_and_a_checkpoint_loads(tmp_path):
    with running_service(tmp_path) as first:
        connection = td.connect(first.url).__enter__()
        trainer = Trainer(tensord.torch.device())
        trainer.step(GOOD).item()
    with running_service(tmp_path, "--port", first.url.rpartition(":")[2]), contextlib.ExitStack() as stack:
        stack.push(connection)
        with pytest.raises(td.RefLostError, match="restart"):
            trainer.step(OTHER).item()

        checkpoint = Trainer("cpu")
        checkpoint.step(GOOD)
        trainer.model.load_state_dict(checkpoint.model.state_dict())
        trainer.optimizer.load_state_dict(checkpoint.optimizer.state_dict())
        trainer.step(OTHER).item()
        trainer.assert_as_after(GOOD, OTHER)


def test_a_tensor_of_a_closed_connection_says_so(url):
    with td.connect(url):
        x = torch.ones(3, device=tensord.torch.device()) * 2
    for use in (x.tolist, x.sin):
        with pytest.raises(td.ConnectionFailedError, match="connection is closed"):
            use()
    assert "its connection is closed" in repr(x)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_use_its_parents_tensors(tensord_device):
    x = torch.ones(3, device=tensord_device) * 2

    def child():
        for use in (x.tolist, x.sin):
            with pytest.raises(td.ForkError):
                use()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, x.tolist()) == (0, [2, 2, 2])


@pytest.mark.full
def test_memory_is_flat_over_a_thousand_steps(tmp_path):
    def figures(steps):
        for step in range(steps):
            trainer.optimizer.param_groups[0]["lr"] *= 0.999
            with contextlib.suppress(IndexError):
                loss = trainer.step(BAD if step % 100 == 50 else GOOD)
                if step % 3 == 0 or step > steps - 3:
                    loss.item()
        gc.collect()
        td.sync()
        objects = gc.get_objects()
        counts = [sum(type(x) is kind for x in objects) for kind in (Value, Node, torch.Tensor)]
        return len(objects), (counts, len(connection._session()._leases._refs), memory(served.url)["yours"])

    with running_service(tmp_path) as served, td.connect(served.url) as connection:
        wait_until_ready(served.url)
        trainer = Trainer(tensord.torch.device())
        early_objects, early = figures(100)
        late_objects, late = figures(1000)
    assert late == early
    assert late_objects - early_objects < 500
