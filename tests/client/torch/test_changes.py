"""A compiled model follows its weights, however they change."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tensord.torch._compile import changes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
SMALL, LARGE = 4, 160  # only a large weight is watched by a copy-on-write mark


def assert_follows(compiled, model):
    x = torch.randn(2, model.in_features)
    with torch.no_grad():
        got = compiled(x)
        # Reading a copy leaves the weight itself exactly as the backend left it.
        torch.testing.assert_close(got, nn.functional.linear(x, model.weight.clone(), model.bias), rtol=1e-4, atol=1e-4)


def optimizer_step(kind, **options):
    def step(weight):
        weight.grad = torch.ones_like(weight)
        kind([weight], lr=0.5, **options).step()

    return step


def swap_rows(weight):
    weight.data[[0, 1]] = weight.data[[1, 0]]


WRITES = {
    "data": lambda weight: weight.data.mul_(2),
    "one element": lambda weight: weight.data[-1, -1].add_(1),
    "a permutation": swap_rows,
    "out": lambda weight: torch.neg(weight.data, out=weight.data),
    "NumPy": lambda weight: np.negative(array := weight.detach().numpy(), out=array),
    "DLPack": lambda weight: np.negative(array := np.from_dlpack(weight.detach()), out=array),
    "storage": lambda weight: weight.untyped_storage().copy_(torch.randn_like(weight).untyped_storage()),
    "fused Adam": optimizer_step(torch.optim.Adam, fused=True),
    "fused SGD": optimizer_step(torch.optim.SGD, fused=True),
    "foreach AdamW": optimizer_step(torch.optim.AdamW, foreach=True),
    "inference mode": torch.inference_mode()(lambda weight: weight.data.add_(1)),
    "a vector": lambda weight: nn.utils.vector_to_parameters(torch.randn(weight.numel()), [weight]),
    "shared memory": lambda weight: weight.share_memory_().data.add_(1),
}


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_every_kind_of_write_is_seen(remote, subtests, width):
    for name, write in WRITES.items():
        with subtests.test(name):
            compiled = remote(model := nn.Linear(width, width))
            assert_follows(compiled, model)
            for _ in range(2):
                write(model.weight)
                assert_follows(compiled, model)


ALIASES = {
    "NumPy": lambda weight: weight.detach().numpy(),
    "DLPack": lambda weight: np.from_dlpack(weight.detach()),
    "a capsule": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)),
    "a tensor over NumPy": lambda weight: torch.from_numpy(weight.detach().numpy()),
    "a view": lambda weight: weight.data[1:],
}


@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_write_through_a_lasting_alias_is_seen(remote, subtests, calls_before):
    for name, take in ALIASES.items():
        with subtests.test(name):
            compiled = remote(model := nn.Linear(LARGE, LARGE))
            for _ in range(calls_before):
                assert_follows(compiled, model)
            alias = take(model.weight)
            for _ in range(3):
                assert_follows(compiled, model)
                alias += 1


def test_memory_that_pytorch_does_not_own_is_followed(remote, tmp_path):
    compiled = remote(model := nn.Linear(LARGE, LARGE))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=True)
    for _ in range(2):
        assert_follows(compiled, model)
        model.weight.data.neg_()

    array = np.ones((LARGE, LARGE), np.float32)
    model.weight = nn.Parameter(torch.from_numpy(array))
    for _ in range(2):
        assert_follows(compiled, model)
        array[0] += 1


@pytest.mark.parametrize("width", [SMALL, LARGE])
@torch.inference_mode()
def test_a_model_made_under_inference_mode_is_followed(remote, width):
    compiled = remote(model := nn.Linear(width, width))
    for _ in range(3):
        assert_follows(compiled, model)
        model.weight.add_(1)


def test_one_device_seeing_a_write_does_not_hide_it_from_another(remote):
    model = nn.Linear(LARGE, LARGE)
    compiled = [remote(model, device=device) for device in ("cpu", "xla")]
    for _ in range(3):
        for each in compiled:
            assert_follows(each, model)
        model.weight.data.neg_()


def test_a_write_during_a_checksum_is_seen_at_the_next_call(remote, monkeypatch):
    compiled = remote(model := nn.Linear(LARGE, LARGE, bias=False))
    assert_follows(compiled, model)
    model.weight.detach().numpy()  # this removes the mark, so the next call computes a checksum
    checksum = changes._checksum

    def interrupted(x):
        found = checksum(x)
        model.weight.data.neg_()  # as another thread might
        return found

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(changes, "_checksum", interrupted)
        compiled(torch.randn(2, LARGE))
    assert_follows(compiled, model)


def test_an_unchanged_weight_is_neither_read_nor_sent(remote, sent, monkeypatch):
    compiled = remote(model := nn.Linear(LARGE, LARGE, bias=False))
    assert_follows(compiled, model)
    model.weight.detach().numpy()  # this removes the mark, but changes nothing
    sent.clear()
    assert_follows(compiled, model)

    monkeypatch.setattr(changes, "_checksum", lambda x: pytest.fail("the weight was read"))
    assert_follows(compiled, model)
    assert [request.uploaded for request in sent] == [2 * LARGE * 4] * 2


@torch.no_grad()
def test_inputs_and_small_buffers_can_still_be_resized(remote):
    model, x = nn.BatchNorm1d(3).eval(), torch.randn(2, 3)
    remote(model)(x)
    for tensor in (x, model.running_mean):
        assert tensor.resize_(100).fill_(1).sum() == 100
