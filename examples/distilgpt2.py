"""distilgpt2 in tensord ops: the weights are uploaded once, and each token takes one request.

    pip install '.[examples]'
    python examples/distilgpt2.py "The weather in Seattle" --tokens 20 --device cuda

It uses the service at TENSORD_URL, or else the one on this machine. The model is Hugging Face's, under Apache 2.0.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensord as td

MODEL = "distilbert/distilgpt2"


class GPT2:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> None:
        self.config = config
        self.weights = {
            name.removeprefix("transformer."): td.asarray(array)
            for name, array in weights.items()
            if not name.endswith((".attn.bias", "lm_head.weight"))  # the causal mask, and the tied embedding
        }
        td.sync()

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Yield `count` tokens by greedy decoding. The KV cache stays on the service."""
        if not 0 < len(prompt) <= self.config["n_positions"] - count:
            raise ValueError(f"the prompt needs a token, and with the new ones may have {self.config['n_positions']}")
        cache: dict[int, tuple[td.Tensor, td.Tensor]] = {}
        new, start = list(prompt), 0
        for _ in range(count):
            token = int(td.argmax(self.logits(td.asarray(new), start, cache)))  # reading it sends one request
            yield token
            new, start = [token], start + len(new)

    def logits(self, tokens: td.Tensor, start: int, cache: dict[int, tuple[td.Tensor, td.Tensor]]) -> td.Tensor:
        """Return the logits of the token that follows `tokens`, the first of which has position `start`."""
        embedding, stop = self.weights["wte.weight"], start + tokens.shape[0]
        x = embedding[tokens] + self.weights["wpe.weight"][start:stop]
        is_visible = td.arange(stop) <= td.arange(start, stop)[:, None]
        for layer in range(self.config["n_layer"]):
            x = x + self._attention(layer, self._norm(f"h.{layer}.ln_1", x), is_visible, cache)
            hidden = self._linear(f"h.{layer}.mlp.c_fc", self._norm(f"h.{layer}.ln_2", x))
            x = x + self._linear(f"h.{layer}.mlp.c_proj", td.gelu(hidden, approximate="tanh"))
        return embedding @ self._norm("ln_f", x[-1])

    def _attention(
        self, layer: int, x: td.Tensor, is_visible: td.Tensor, cache: dict[int, tuple[td.Tensor, td.Tensor]]
    ) -> td.Tensor:
        joined = self._linear(f"h.{layer}.attn.c_attn", x).reshape(x.shape[0], 3, self.config["n_head"], -1)
        queries, keys, values = td.permute_dims(joined, (1, 2, 0, 3))  # each is (head, token, feature)
        if layer in cache:
            keys, values = td.concat([cache[layer][0], keys], axis=1), td.concat([cache[layer][1], values], axis=1)
        cache[layer] = keys, values
        scores = td.where(is_visible, queries @ keys.mT / queries.shape[-1] ** 0.5, -td.inf)
        attended = td.permute_dims(td.softmax(scores) @ values, (1, 0, 2)).reshape(x.shape)
        return self._linear(f"h.{layer}.attn.c_proj", attended)

    def _linear(self, name: str, x: td.Tensor) -> td.Tensor:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: td.Tensor) -> td.Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return td.layer_norm(x, weight, bias, eps=self.config["layer_norm_epsilon"])


def main() -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Continue a text with distilgpt2.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--device")
    options = parser.parse_args()

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    with td.connect(device=options.device):
        model = GPT2(config, load_file(hf_hub_download(MODEL, "model.safetensors")))
        prompt = tokenizer.encode(options.prompt).ids
        print(tokenizer.decode([*prompt, *model.generate(prompt, options.tokens)], skip_special_tokens=False))


if __name__ == "__main__":
    main()
