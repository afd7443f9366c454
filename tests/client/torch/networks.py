"""Tiny networks of many kinds, with random weights. Each function returns a model and a maker of its batches.

A batch is the keyword arguments of the model, whose result has a `loss`.
"""

from types import SimpleNamespace

import torch
import transformers
from torch import nn
from torch.nn import functional

VOCABULARY = 50
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x, labels):
        return SimpleNamespace(loss=functional.cross_entropy(self.layers(x), labels))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0].mT


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 4), self.block(4, 8), self.block(8, 8)])
        self.widen = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up = nn.ModuleList([self.block(16, 4), self.block(8, 4)])

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())

    def forward(self, x):
        large = self.down[0](x)
        medium = self.down[1](functional.max_pool2d(large, 2))
        small = self.down[2](functional.avg_pool2d(medium, 2))
        x = self.up[0](torch.cat([self.widen(small), medium], 1))
        return self.up[1](torch.cat([functional.interpolate(x, scale_factor=2, mode="bilinear"), large], 1))


def _examples(shape, labels):
    return lambda: {"x": torch.randn(shape), "labels": torch.randint(4, labels)}


def _text():
    tokens = torch.randint(3, VOCABULARY, (2, 8))
    return {"input_ids": tokens, "labels": tokens}


def _images():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(2, (4,))}


def _built(name, **settings):
    """Build a model of transformers without dropout, whose random numbers differ between devices."""
    model_class = getattr(transformers, name)
    config = model_class.config_class(**settings)
    for key, value in config.to_dict().items():
        if type(value) is float and "drop" in key:
            setattr(config, key, 0.0)
    return model_class(config)


def mlp():
    return Classifier(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), _examples((6, 8), (6,))


def lstm():
    return Classifier(Recurrent(5, 4, num_layers=2, batch_first=True)), _examples((3, 4, 5), (3, 4))


def unet():
    return Classifier(UNet()), _examples((2, 3, 8, 8), (2, 8, 8))


def resnet():
    settings = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    return _built("ResNetForImageClassification", **settings), _images


def gpt2():
    """Like the published GPT-2, it has no padding token. With one, it would read each batch to warn of padding."""
    settings = {**_TOKENS, "pad_token_id": None}
    return _built("GPT2LMHeadModel", n_layer=2, n_embd=16, n_head=2, n_positions=32, **settings), _text


def llama():
    return _built("LlamaForCausalLM", num_key_value_heads=2, **_ENCODER, **_TOKENS), _text


def bert():
    return _built("BertForMaskedLM", **_ENCODER, **_TOKENS), _text


def t5():
    settings = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return _built("T5ForConditionalGeneration", **settings, **_TOKENS), _text


def mamba():
    return _built("MambaForCausalLM", hidden_size=16, state_size=4, num_hidden_layers=1, **_TOKENS), _text


def mixtral():
    return _built("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4, **_ENCODER, **_TOKENS), _text


def vit():
    return _built("ViTForImageClassification", image_size=16, patch_size=4, **_ENCODER), _images


def convnext():
    return _built("ConvNextForImageClassification", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]), _images


def swin():
    settings = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2]}
    return _built("SwinForImageClassification", window_size=4, **settings), _images


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 6, "decoder_start_token_id": 1}
    model = _built("WhisperForConditionalGeneration", **settings, **_TOKENS)
    return model, lambda: {"input_features": torch.randn(2, 8, 12), "labels": _text()["labels"]}


def wav2vec2():
    settings = {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [5, 3], "apply_spec_augment": False}
    settings |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = _built("Wav2Vec2ForCTC", **settings, **_ENCODER, **_TOKENS)
    return model, lambda: {"input_values": torch.randn(2, 90), "labels": _text()["labels"][:, :4]}
