"""Fine-tune distilgpt2 on a service, and then serve it to a client that has no PyTorch.

    pip install '.[service,torch]' transformers 'tritonclient[http]'
    python examples/fine_tune.py --device cuda

It starts a service of its own, so that it can restart it. The model is Hugging Face's, under Apache 2.0.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import tritonclient.http as triton

import tensord as td
import tensord.torch

MODEL = "distilbert/distilgpt2"
PROMPT = "The tensor service"
TEXT = f"{PROMPT} keeps every weight on the shared machine, and sends back only the loss."
NEW_TOKENS = 14


@contextlib.contextmanager
def running_service(folder: Path) -> Iterator[str]:
    """Run `tensord serve` on a free port with its data in this folder, and yield its URL."""
    command = [sys.executable, "-m", "tensord", "serve", "--host=127.0.0.1", "--port=0", f"--data-dir={folder}/data"]
    log = folder / "service.log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            while not (listening := re.search(r"listening on (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield listening[1]
        finally:
            process.terminate()


def fine_tune(model: Any, tokens: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-4)
    for step in range(steps):
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")  # This read sends the whole step as one request.


def generate(model: Any, prompt: torch.Tensor) -> list[int]:
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    tokens: list[int] = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].tolist()
    return tokens


def save(model: Any) -> None:
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=model.config.n_positions)}
    example, shapes = torch.ones(2, 8, dtype=torch.int64), {"input_ids": dims, "use_cache": None}
    tensord.torch.save("distilgpt2", model.eval(), (example,), {"use_cache": False}, dynamic_shapes=shapes)


def generate_through_triton(url: str, prompt: list[int]) -> list[int]:
    """Continue the prompt with the saved program. This function uses neither PyTorch nor tensord."""
    tokens = list(prompt)
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        for _ in range(NEW_TOKENS):
            given = triton.InferInput("input_ids", [1, len(tokens)], "INT64")
            given.set_data_from_numpy(np.array([tokens], np.int64))
            tokens.append(int(client.infer("distilgpt2", [given]).as_numpy("logits")[0, -1].argmax()))
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="the service's device")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(PROMPT)
    with tempfile.TemporaryDirectory() as folder:
        with running_service(Path(folder)) as url, td.connect(url):
            device = tensord.torch.device(device=options.device)
            model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(device)
            fine_tune(model, torch.tensor([tokenizer.encode(TEXT)], device=device), options.steps)
            print("on the device:", tokenizer.decode(generate(model, torch.tensor([prompt], device=device))))
            save(model)

        with running_service(Path(folder)) as url:
            print("after a restart:", tokenizer.decode(generate_through_triton(url, prompt)))


if __name__ == "__main__":
    main()
