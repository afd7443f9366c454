"""`tensord.torch.save`, against the module in eager PyTorch."""

import math

import httpx
import numpy as np
import pytest
import torch
import transformers
import tritonclient.http as triton
from torch import nn
from torch.export import Dim
from torch.nn import functional

import tensord as td
import tensord.torch
from tensord._lazy import export
from tensord.torch import save
from tests.support.custom_ops import doubled

BATCH = Dim("batch")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(width=16):
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.GELU(), nn.Linear(width, 2))
    model(torch.randn(9, 4))
    return model.eval()


def close(got, expected, tolerance=1e-5):
    torch.testing.assert_close(torch.as_tensor(np.array(got)), expected.detach(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.full)])
def test_plain_http_and_tritons_client_call_it_at_any_batch_size(store, export_url, device):
    with td.connect(export_url, device=device):
        program = save("mlp", model := mlp(), (torch.randn(3, 4),), dynamic_shapes=[{0: BATCH}])
    assert program.inputs == {"input": {"dtype": "float32", "shape": ["batch", 4]}}
    assert (program.outputs, program.device) == ({"out": {"dtype": "float32", "shape": ["batch", 2]}}, device)
    assert set(store.tensors) == {f"mlp.{key}" for key in model.state_dict()}

    with triton.InferenceServerClient(export_url.removeprefix("http://")) as client:
        for rows in (1, 2, 7):
            x = torch.randn(rows, 4)
            reply = httpx.post(f"{export_url}/v1/programs/mlp", json={"inputs": {"input": x.tolist()}})
            close(np.float32(reply.json()["outputs"]["out"]["data"]), model(x))
            given = triton.InferInput("input", list(x.shape), "FP32").set_data_from_numpy(x.numpy())
            close(client.infer("mlp", [given]).as_numpy("out"), model(x))


def test_a_saved_inverse_still_refuses_a_singular_matrix(store):
    program = save("inverse", Calls(torch.linalg.inv), (torch.eye(3).repeat(2, 1, 1),), dynamic_shapes=[{0: BATCH}])
    x = torch.randn(4, 3, 3) + 4 * torch.eye(3)
    close(program(x=x.numpy()), torch.linalg.inv(x))
    with pytest.raises(td.LinAlgError, match="singular"):
        np.array(program(x=np.zeros((2, 3, 3), np.float32)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x ** x.shape[0],
        lambda x: x.clone().fill_(x.shape[0]),
        lambda x: x.masked_fill(x > 0, x.shape[0]),
        lambda x: (x * 9).clamp(max=x.shape[0]),
        lambda x: (x.shape[0] - x).add(x, alpha=x.shape[0]),
    ],
)
def test_a_dynamic_size_can_be_the_scalar_of_an_op(store, function):
    program, x = save("scalar", Calls(function), (torch.randn(3, 2),), dynamic_shapes=[{0: BATCH}]), torch.randn(5, 2)
    close(program(x=x.numpy()), function(x))


def test_inputs_and_outputs_take_their_names_from_forward(store):
    class Model(nn.Module):
        def forward(self, min, pair, *, scale=1.0, Mask=None):
            return {"pair_0": pair[0] - pair[1], "none": None, "parts": [min * scale, Mask.sum()], "rows": len(min)}

    x = torch.ones(2)
    program = save("names", Model(), (x, [x, x]), {"scale": 3.0, "Mask": x})
    assert list(program.inputs) == ["min_", "pair_0", "pair_1", "Mask"]
    outputs = program.request({"min_": [1, 2], "pair_0": [5, 7], "pair_1": [1, 1], "Mask": [4, 4]}).outputs
    expected = {"pair_0_": [4, 6], "parts_0": [3, 6], "parts_1": 8, "rows": 2}
    assert {name: array.tolist() for name, array in outputs.items()} == expected


SIZES = {
    "a size as a number": lambda x: x / x.shape[1] + x.shape[0] - (x < x.shape[1]).float(),
    "a float of a size": lambda x: x * x.shape[1] ** -0.5 + x / math.sqrt(4) / (x.numel() / 3),
    "slices": lambda x: torch.cat([x[:, 1:], x[:, -1:], x[:, ::2]], 1).flatten(),
    "creation": lambda x: x.new_full(x.shape, x.shape[1]) + torch.arange(x.shape[1]) + torch.ones(x.shape).tril(),
    "reductions": lambda x: x.softmax(-1).cumsum(1).mean(0) + x.var() + x.argmax(1).sum(),
    "padding": lambda x: functional.pad(x, (1, 2)).mT.repeat(2, 1),
    "upsampling": lambda x: functional.interpolate(x[:, None], scale_factor=2),
    "interpolation": lambda x: functional.interpolate(x[None, None], scale_factor=(2, 1.5), mode="bilinear"),
    "a constant": lambda x: x[..., None] * torch.tensor([1.0, 2.0]) + torch.tensor(list(range(400))).sum(),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", SIZES)
def test_sizes_stay_symbolic(store, name):
    program = save("f", Calls(SIZES[name]), torch.randn(3, 6), dynamic_shapes=[(Dim.DYNAMIC, Dim.DYNAMIC)])
    for shape in [(3, 6), (1, 9), (5, 4)]:
        close(program((x := torch.randn(shape)).numpy()), SIZES[name](x))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("form", ["list", "dict", "collection"])
def test_the_example_may_be_a_batch_of_one(store, form):
    model, x, collection = nn.Linear(4, 2), torch.randn(1, 4), torch.export.ShapesCollection()
    collection[x] = {0: BATCH}
    shapes = {"list": [(BATCH, None)], "dict": {"input": {0: Dim.DYNAMIC}}, "collection": collection}[form]
    program = save("f", model, x, dynamic_shapes=shapes)
    for rows in (x, torch.randn(5, 4)):
        close(program(rows.numpy()), model(rows))
    assert x.shape == (1, 4)


def checked(x):
    torch._check(x.shape[0] % 3 == 0)
    return x * 2


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("function", "dim", "right", "wrong"),
    [
        (torch.sin, Dim("n", min=3, max=8), [3, 8], [1, 2, 9]),
        (torch.sin, 2 * Dim("n"), [2, 10], [0, 5]),
        (torch.sin, Dim.STATIC, [6], [1, 7]),
        (lambda x: x * 2 if x.shape[0] > 4 else x, Dim.AUTO, [5, 20], [1, 4]),
        (lambda x: x * 2 if x.shape[0] % 2 else x, Dim.AUTO, [2, 8], [1, 7]),
        (checked, Dim.AUTO, [3, 9], [1, 4]),
        (lambda x: x if x.shape[0] == 1 else x - x.mean(), BATCH, [2, 3], [0, 1]),
        (lambda x: x.squeeze() + 1, BATCH, [2, 3], [1]),
    ],
)
def test_a_size_for_which_the_graph_does_not_hold_is_refused(store, function, dim, right, wrong):
    program = save("f", Calls(function), torch.zeros(6), dynamic_shapes=[{0: dim}])
    for size in right:
        close(program((x := torch.randn(size)).numpy()), function(x))
    for size in wrong:
        with pytest.raises(td.InvalidArgumentError, match=r"the program needs|disagrees"):
            program(np.ones(size, np.float32))


@pytest.mark.full
def test_only_the_combination_of_ones_that_differs_is_refused(store):
    def function(x):
        return x + 1 if x.shape[0] == 1 and x.shape[1] != 1 else x * 2

    program = save("f", Calls(function), torch.zeros(3, 4), dynamic_shapes=[(Dim.DYNAMIC, Dim.DYNAMIC)])
    for shape in [(1, 1), (2, 1), (2, 2)]:
        close(program((x := torch.randn(shape)).numpy()), function(x))
    with pytest.raises(td.InvalidArgumentError, match="the program needs"):
        program(np.ones((1, 2), np.float32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.full)])
def test_a_bad_index_and_an_assertion_fail_the_call(store, device):
    class Model(nn.Embedding):
        def forward(self, index):
            torch._assert_async(index.sum() != 3, "the sum must not be 3")
            return super().forward(index)

    program = save("f", Model(5, 2), torch.tensor([0, 1]))
    for index, message in [([0, -1], "out of range"), ([0, 5], "out of range"), ([1, 2], "must not be 3")]:
        with pytest.raises(td.TensordError, match=message):
            program.request({"index": index}, device=device)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.BatchNorm1d(4), r"writes to .*running_mean.*module\.eval"),
        (nn.Dropout(), r"cannot be random.*module\.eval"),
        (Calls(lambda x: x.add_(1) * 2), "writes to x"),
        (Calls(doubled), r"lacks these ops.*\n.*tests\.doubled.*test_save"),
        (Calls(lambda x: x[x > 0]), "cannot depend on data"),
        (nn.Linear(4, 2, device="meta"), "weight is on the meta device"),
    ],
)
def test_what_a_program_cannot_do_is_refused_before_anything_is_stored(store, module, message):
    with pytest.raises(td.TensordError, match=message):
        save("f", module, torch.randn(3, 4))
    assert not store.tensors
    assert not store.programs


@pytest.mark.full
def test_one_hot_refuses_a_class_that_is_out_of_range(store):
    program = save("f", Calls(lambda x: functional.one_hot(x, 3)), torch.tensor([0, 1]))
    assert program([2, 0]).tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(td.OutOfRangeError):
        program([3, 0])


def test_a_second_save_replaces_the_weights_unless_it_fails(store, monkeypatch):
    x, first, second = torch.randn(3, 4), mlp(), nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    store.tensors["f.notes"] = [1]
    program, names = save("f", first, x), set(store.tensors)

    # The service refuses this guard only when the program is put, after the weights have been overwritten.
    encode = export.encode
    with monkeypatch.context() as patch:
        patch.setattr(export, "encode", lambda *args, **kwargs: encode(*args, guards=["1 > 2"]))
        with pytest.raises(td.InvalidArgumentError, match="the program needs"):
            save("f", second, x)
    close(program(x.numpy()), first(x))
    assert set(store.tensors) == names

    save("f", second, x)
    close(program(x.numpy()), second(x))
    assert "f.notes" in store.tensors
    assert "f.4.weight" not in store.tensors


def test_weights_on_the_device_are_stored_without_a_transfer(store, traffic):
    model, x = mlp(20_000), torch.randn(3, 4)
    expected = model(x)
    model.to(tensord.torch.device())
    torch.tensord.synchronize()
    traffic.clear()
    program = save("f", model, x, dynamic_shapes=[{0: BATCH}])
    assert sum(traffic) < 60_000
    close(program(x[:1].numpy()), expected[:1], 1e-4)


def text_program(name, model):
    shapes = {0: BATCH, 1: Dim("length", max=model.config.max_position_embeddings)}
    tokens = torch.ones(2, 5, dtype=torch.int64)
    kwargs = {"attention_mask": tokens, "use_cache": False}
    shapes = {"input_ids": shapes, "attention_mask": shapes, "use_cache": None}
    return save(name, model.eval(), (tokens,), kwargs, dynamic_shapes=shapes)


def check_text(program, model, device):
    assert list(program.outputs) == ["logits"]
    for shape in [(1, 1), (1, 7), (3, 12)]:
        inputs = {
            "input_ids": torch.randint(model.config.vocab_size, shape),
            "attention_mask": torch.ones(shape).long(),
        }
        inputs["attention_mask"][1:, -2:] = 0
        got = program.request({name: x.numpy() for name, x in inputs.items()}, device=device).outputs["logits"]
        close(got, model(**inputs).logits, 1e-3)


@pytest.mark.full
@pytest.mark.parametrize("is_on_device", [False, True])
@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
def test_a_small_language_model_with_tied_weights(store, kind, is_on_device):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 99}
    config = getattr(transformers, f"{kind}Config")(**sizes, tie_word_embeddings=True, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config)
    program = text_program("lm", model.to(tensord.torch.device() if is_on_device else "cpu"))
    assert "lm.lm_head.weight" not in store.tensors
    check_text(program, model.cpu(), "cpu")


@pytest.mark.full
def test_distilgpt2(store):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    program = text_program("distilgpt2", model)
    for device in ("cpu", "xla"):
        check_text(program, model, device)


@pytest.mark.full
def test_a_resnet_at_any_batch_and_image_size(store):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    model = transformers.ResNetForImageClassification(config).eval()
    shapes = [{0: BATCH, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    program = save("resnet", model, torch.randn(2, 3, 40, 48), dynamic_shapes=shapes)
    for device, shape in [("cpu", (1, 3, 40, 48)), ("cpu", (3, 3, 33, 64)), ("xla", (4, 3, 32, 32))]:
        x = torch.randn(shape)
        close(program.request({"pixel_values": x.numpy()}, device=device).outputs["logits"], model(x).logits, 1e-4)


def test_saving_does_not_overwrite_another_programs_weights(store):
    x, head = torch.ones(1, 2), torch.nn.Linear(2, 1)
    program = tensord.torch.save("nested.0", head, (x,))
    with pytest.raises(td.InvalidArgumentError, match=r"a weight of the program nested\.0"):
        tensord.torch.save("nested", torch.nn.Sequential(torch.nn.Linear(2, 1)), (x,))
    torch.testing.assert_close(torch.from_numpy(program(x.numpy())), head(x))
