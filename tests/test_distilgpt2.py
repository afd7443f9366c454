"""The examples against transformers."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import tensord as td
from examples.distilgpt2 import GPT2, MODEL
from examples.fine_tune import TEXT
from tests.support.devices import on_devices
from tests.support.services import ROOT


def greedy(model, prompt, count):
    given = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.eval().generate(given, attention_mask=torch.ones_like(given), **options)[0].tolist()


@on_devices("cpu", "cuda")
def test_the_architecture_with_seeded_weights_takes_one_request_a_token(url, programs, device):
    torch.manual_seed(0)
    sizes = {"n_layer": 6} if device == "cuda" else {"n_layer": 2, "n_embd": 96, "vocab_size": 500}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    reference, prompt = transformers.GPT2LMHeadModel(config), [5, 17, 400, 3]
    expected = greedy(reference, prompt, 12)[4:]
    assert len(set(expected)) > 4

    with td.connect(url, device=device):
        model = GPT2(config.to_dict(), {name: array.numpy() for name, array in reference.state_dict().items()})
        programs.clear()
        assert list(model.generate(prompt, 12)) == expected
        assert [program.uploaded for program in programs] == [32, *[8] * 11]
        logits = reference(torch.tensor([prompt])).logits[0, -1].detach().numpy()
        np.testing.assert_allclose(model.logits(td.asarray(prompt), 0, {}), logits, atol=2e-3)


@pytest.mark.full
def test_a_model_that_is_fine_tuned_on_the_device_is_served_after_a_restart():
    done = subprocess.run([sys.executable, ROOT / "examples/fine_tune.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *steps, trained, served = [line.partition(": ")[2] for line in done.stdout.splitlines()]
    assert float(steps[-1].removeprefix("loss")) < float(steps[0].removeprefix("loss")) / 5
    assert trained == served == TEXT.removesuffix(".")


@pytest.mark.full
@on_devices("cpu", "cuda")
def test_the_real_model_continues_a_text_as_transformers_does(url, device):
    text, tokenizer = "The weather in Seattle", transformers.AutoTokenizer.from_pretrained(MODEL)
    expected = greedy(transformers.GPT2LMHeadModel.from_pretrained(MODEL), tokenizer.encode(text), 30)
    command = [sys.executable, ROOT / "examples/distilgpt2.py", text, "--tokens=30", f"--device={device}"]
    done = subprocess.run(command, env={**os.environ, "TENSORD_URL": url}, capture_output=True, text=True)
    assert done.stdout == tokenizer.decode(expected) + "\n", done.stderr
