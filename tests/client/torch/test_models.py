"""Whole models from transformers, unmodified, against eager PyTorch."""

import pytest
import torch
import transformers
from torch.utils import _pytree

from tests.support.devices import on_devices

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def tensors(output):
    cache = getattr(output.get("past_key_values"), "layers", ())
    found = _pytree.tree_leaves([*output.values(), *[(layer.keys, layer.values) for layer in cache]])
    return [x for x in found if torch.is_tensor(x)]


@torch.no_grad()
def check(url, sent, device, model, *calls):
    """Each output is within 1e-4 of its scale. Only the first call uploads more than its inputs."""
    compiled = torch.compile(model.eval(), backend="tensord", fullgraph=True, options={"url": url, "device": device})
    for number, inputs in enumerate([*calls, calls[-1]]):
        sent.clear()
        for got, expected in zip(tensors(compiled(**inputs)), tensors(model(**inputs)), strict=True):
            torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
        assert not number or sum(request.uploaded for request in sent) < sum(x.nbytes for x in inputs.values()) + 100
    assert len(sent) == 1


def text(count, vocabulary, batch=1):
    mask = torch.ones(batch, count, dtype=torch.int64)
    mask[1:, -2:] = 0
    return {"input_ids": torch.randint(vocabulary, (batch, count)), "attention_mask": mask}


def images(count, side):
    return {"pixel_values": torch.randn(count, 3, side, side)}


@pytest.mark.full
def test_a_small_resnet(url, sent):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    check(url, sent, "xla", transformers.ResNetForImageClassification(config), images(2, 32))


def test_a_small_gpt2(url, sent):
    config = transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=99, bos_token_id=0, eos_token_id=0)
    check(url, sent, "cpu", transformers.GPT2LMHeadModel(config), text(6, 99, 2), text(9, 99, 2))


@pytest.mark.full
@on_devices("cpu", "xla", "cuda")
def test_resnet_50(url, sent, device):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    check(url, sent, device, model, images(1, 224), images(2, 160))


@pytest.mark.full
@on_devices("cpu", "xla", "cuda")
def test_distilgpt2(url, sent, device):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    check(
        url, sent, device, model, {"input_ids": torch.randint(50257, (1, 64))}, text(20, 50257, 2), text(33, 50257, 2)
    )


@pytest.mark.full
@torch.no_grad()
def test_generate_with_a_cache(url):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    options = {**text(5, 50257), "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**options)
    model.forward = torch.compile(model.forward, backend="tensord", options={"url": url})
    assert model.generate(**options).tolist() == expected.tolist()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Bert", "ViT", "Llama", "MobileNetV2", "ConvNext"])
def test_other_architectures_with_seeded_weights(url, sent, kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
    settings = {
        "Bert": sizes, "ViT": {**sizes, "image_size": 32}, "Llama": {**sizes, "num_key_value_heads": 2},
        "MobileNetV2": {"depth_multiplier": 0.25, "initializer_range": 0.3},
        "ConvNext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    }[kind]  # fmt: skip
    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**settings))
    check(url, sent, "cpu", model, text(7, 99, 2) if kind in ("Bert", "Llama") else images(2, 32))
