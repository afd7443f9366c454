"""`tensord.torch.load`, against the module whose weights were stored."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tensord as td
import tensord.torch
from tensord._cli.checkpoints import push
from tensord.torch import load, save

close = torch.testing.assert_close


class Tied(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, width), nn.Linear(width, 10)
        self.head.weight = self.embedding.weight
        self.register_buffer("scale", torch.rand(width))
        self.register_buffer("shift", torch.arange(width) / width, persistent=False)
        self.bias = torch.full((10,), 3.0)

    def forward(self, tokens):
        return self.head(self.embedding(tokens) * self.scale + self.shift) + self.bias


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def put(store, prefix, tensors):
    store.tensors.update({prefix + key: x.detach().numpy() for key, x in tensors.items()})


def test_a_meta_module_runs_on_saved_weights_without_a_transfer(store, traffic):
    original, tokens = Tied(20_000), torch.tensor([1, 2, 9])
    save("tied", original, tokens)
    traffic.clear()
    model = load(on_meta(Tied, 20_000), "tied.")
    assert model.head.weight is model.embedding.weight
    close(model(tokens.to(tensord.torch.device())).cpu(), original(tokens), rtol=1e-4, atol=1e-2)
    assert sum(traffic) < 20_000


def test_training_changes_the_module_and_not_what_is_stored(store):
    original, model, x = nn.Linear(3, 2), nn.Linear(3, 2), torch.randn(4, 3)
    put(store, "m/", original.state_dict())
    before = original.weight.detach().clone()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (original, model)]
    load(model, "m/")
    for each, optimizer in zip((original, model), optimizers, strict=True):
        each(x.to(each.weight.device)).square().sum().backward()
        optimizer.step()
    close(model.weight.cpu(), original.weight)
    np.testing.assert_array_equal(store.tensors.read("m/weight"), before)


def test_saving_a_loaded_module_writes_only_the_weights_that_differ(store):
    original, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)), torch.randn(4, 3)
    put(store, "m.", original.state_dict())
    model, etag = (
        load(on_meta(lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))), "m."),
        store.tensors.info("m.0.weight").etag,
    )
    store.tensors["m.1.weight"] = np.zeros((2, 3), np.float32)
    with torch.no_grad():
        for each in (original, model):
            each[0].bias.add_(1)
    close(torch.from_numpy(save("m", model, x)(x.numpy())), original(x))
    assert store.tensors.info("m.0.weight").etag == etag


def test_either_name_of_a_tied_weight_will_do_and_the_modules_dtype_wins(store):
    original = Tied()
    put(store, "m/", {key: x.half() for key, x in original.state_dict().items() if key != "embedding.weight"})
    model = load(Tied(), "m/")
    assert model.head.weight is model.embedding.weight
    close(model.embedding.weight.cpu(), original.head.weight.half().float())
    close(model.shift.cpu(), original.shift)
    assert model.shift.device == model.scale.device == tensord.torch.device()


def test_one_error_lists_every_mismatch_and_the_module_is_untouched(store):
    put(store, "m/", {"head.bias": torch.ones(9), "scale": torch.ones(8) * 1j, "bias": torch.ones(10)})
    model = on_meta(Tied)
    with pytest.raises(td.InvalidArgumentError) as raised:
        load(model, "m/")
    assert [line.strip().partition(";")[0] for line in raised.value.detail.splitlines()[1:]] == [
        "embedding.weight or head.weight is not stored",
        "head.bias has shape (10,), and is stored with (9,)",
        "scale is torch.float32, which cannot hold the stored torch.complex64",
        "shift has no data, and is not part of a state_dict",
    ]
    assert all(x.is_meta for x in (*model.parameters(), *model.buffers(), model.bias))


@pytest.mark.full
def test_a_llama_on_meta_runs_on_a_pushed_sharded_checkpoint(store, export_url, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.LlamaConfig(**sizes, vocab_size=99, tie_word_embeddings=True, initializer_range=0.3)
    original, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(99, (2, 7))
    original.save_pretrained(tmp_path, max_shard_size="20KB")
    push(tmp_path / "model.safetensors.index.json", "llama/", export_url)

    device = tensord.torch.device(device="xla")
    model = load(on_meta(transformers.LlamaForCausalLM, config).eval(), "llama/", device=device)
    close(model(tokens.to(device)).logits.cpu(), original(tokens).logits, rtol=1e-4, atol=1e-4)
