"""Copying, saving and loading tensors of the device, and moving modules to it and from it."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from tensord.torch._device.storage import _prototype


def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7))
    model[2].weight = model[0].weight
    return model


def assert_same_state(model, expected):
    assert_close(model.state_dict(), expected.state_dict(), check_device=False)


def shared_views(device):
    base = torch.arange(12.0).to(device) * 2
    return {
        "base": base,
        "view": base.view(3, 4).T[1:],
        "half": base.bfloat16(),
        "mask": base > 5,
        "none": base[:0] + 1,
    }


def assert_shared_views(loaded, device):
    assert {x.device for x in loaded.values()} == {torch.device(device)}
    expected = shared_views("cpu")
    for each in (loaded, expected):
        each["base"] += 1
    assert_close(loaded, expected, check_device=False, check_stride=True)


def test_deepcopy_sends_nothing_and_keeps_what_is_shared(tensord_device, programs):
    model, views = tied().to(tensord_device), shared_views(tensord_device)
    before = copy.deepcopy(model).cpu()
    programs.clear()

    twin, twin_views = copy.deepcopy((model, views))
    with torch.no_grad():
        model[0].weight.zero_()

    assert not programs
    assert twin[0].weight is twin[2].weight
    assert_same_state(twin, before)
    assert_shared_views(twin_views, tensord_device)
    assert views["base"][0].item() == 0


def test_pickle_keeps_the_device(tensord_device):
    x = pickle.loads(pickle.dumps(nn.Parameter(torch.arange(6.0).to(tensord_device).view(2, 3).T)))  # noqa: S301
    assert (x.device, type(x), x.stride()) == (tensord_device, nn.Parameter, (1, 3))
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("saved_on", ["cpu", "device"])
@pytest.mark.parametrize("location", [None, "cpu", "device"])
def test_saved_views_stay_shared(tensord_device, tmp_path, is_zip, saved_on, location):
    devices = {"cpu": "cpu", "device": tensord_device, None: None}
    torch.save(shared_views(devices[saved_on]), tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    loaded = torch.load(tmp_path / "file", map_location=devices[location], weights_only=True, mmap=is_zip)
    assert_shared_views(loaded, devices[location or saved_on])


def test_loaded_weights_are_not_reinterpreted_in_each_request(tensord_device, programs):
    torch.save(torch.ones(5), file := io.BytesIO())
    x = torch.load(io.BytesIO(file.getvalue()), map_location=tensord_device)
    assert [(x * 2).sum().item(), (x * 3).sum().item()] == [10, 15]
    assert "bitcast" not in [step["op"] for step in programs[-1].steps]


@pytest.mark.full
def test_a_saved_file_loads_without_tensord(tensord_device, tmp_path):
    torch.save([torch.ones(2, device=tensord_device), torch.ones(1).to(tensord_device, torch.uint16)], tmp_path / "f")
    code = "import sys; sys.modules['tensord'] = None; import torch; print(torch.load('f', map_location='cpu'))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed == "[tensor([1., 1.]), tensor([1], dtype=torch.uint16)]\n"


def test_safetensors_saves_a_model_with_tied_weights(tensord_device, tmp_path):
    expected, model = tied(), tied().to(tensord_device)
    safetensors.torch.save_model(copy.deepcopy(expected).to(tensord_device), tmp_path / "file")
    assert len(safetensors.torch.load_file(tmp_path / "file")) == 4
    safetensors.torch.load_model(model, tmp_path / "file")
    assert_same_state(model, expected)


@pytest.mark.full
def test_transformers_saves_a_model_from_the_device(tensord_device, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    expected = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, n_positions=8))
    copy.deepcopy(expected).to(tensord_device).save_pretrained(tmp_path)
    assert_same_state(GPT2LMHeadModel.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_in_both_directions(tensord_device, assign):
    expected, remote, local = tied(), tied().to(tensord_device), tied()
    remote.load_state_dict(expected.state_dict())
    local.load_state_dict(remote.state_dict(), assign=assign)
    assert local[0].weight.device == (tensord_device if assign else torch.device("cpu"))
    assert_same_state(local, expected)


def test_a_module_moves_both_ways_with_its_ties_and_gradients(tensord_device):
    model = tied()
    expected, weight, tokens = copy.deepcopy(model), model[0].weight, torch.tensor([1, 5])
    for device in ("cpu", tensord_device, "cpu"):
        model.to(device)(tokens.to(device)).square().sum().backward()
        expected(tokens).square().sum().backward()
        assert model[2].weight is model[0].weight is weight
        assert weight.device == weight.grad.device == torch.device(device)
        assert_close(weight.grad.cpu(), expected[0].weight.grad, atol=1e-4, rtol=1e-4)


def test_modules_are_created_on_the_device(tensord_device):
    with torch.device("meta"):
        empty = nn.Linear(3, 2)
    with tensord_device:
        model, x = nn.Linear(3, 2), torch.tensor([1.0, 2, 3])
    empty.to_empty(device=tensord_device).load_state_dict(model.state_dict())

    assert x.device == model.weight.device == empty.weight.device == tensord_device
    assert_close(empty(x).cpu(), model.cpu()(x.cpu()))


def test_a_file_loads_while_the_device_is_the_default(tensord_device):
    _prototype.cache_clear()  # The load must create the first tensor of its dtype.
    torch.save(torch.arange(3), file := io.BytesIO())
    with tensord_device:
        assert torch.load(io.BytesIO(file.getvalue()), map_location=tensord_device).tolist() == [0, 1, 2]


def _swapped(storage):
    storage.byteswap(torch.int16)
    return storage


@pytest.mark.parametrize(
    "use",
    [
        lambda device, _: torch.UntypedStorage([1, 2], device=device),
        lambda device, _: torch.UntypedStorage(3, device=device).fill_(7),
        lambda device, _: torch.UntypedStorage([3]).to(device=device),
        lambda _, storage: storage.new(),
        lambda _, storage: storage.clone(),
        lambda _, storage: storage.resize_(8).fill_(1),
        lambda _, storage: _swapped(storage),
    ],
)
def test_a_storage_works_without_an_allocator(tensord_device, use):
    actual, expected = [
        use(device, torch.arange(4, dtype=torch.uint8).to(device).untyped_storage())
        for device in (tensord_device, "cpu")
    ]
    assert (actual.device, actual.tolist()) == (tensord_device, expected.tolist())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: x.untyped_storage().resize_(0), "cannot shrink"),
        (lambda x: x.untyped_storage()[:4], "cannot be sliced"),
        (lambda x: torch.from_dlpack(torch.to_dlpack(x)).cpu(), "DLPack"),
        (lambda x: x.numpy(), r"Use Tensor.cpu\(\)"),
    ],
)
def test_what_needs_memory_is_refused(tensord_device, use, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        use(torch.ones(3, device=tensord_device))
