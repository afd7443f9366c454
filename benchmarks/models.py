"""Unmodified models through `torch.compile` over loopback, beside eager PyTorch in the caller's own process."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks import clients
from benchmarks.isolation import time_isolated
from benchmarks.report import Report, ratio

_TARGETS = {"xla": 1.2, "cpu": 2.0}
_MODELS: dict[str, tuple[Any, Callable[[], torch.Tensor]]] = {
    "microsoft/resnet-50": (transformers.AutoModelForImageClassification, lambda: torch.randn(1, 3, 224, 224)),
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, lambda: torch.randint(50257, (1, 64))),
}


@contextlib.contextmanager
def _calls(name: str, device: str | None) -> Iterator[Mapping[str, Callable[[], object]]]:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind, make = _MODELS[name]
    model, x = kind.from_pretrained(name).eval(), make()
    with torch.no_grad(), contextlib.ExitStack() as stack:
        if device is not None:
            options = {"url": stack.enter_context(clients.tensord_service())[0], "device": device}
            expected, model = model(x).logits, torch.compile(model, backend="tensord", fullgraph=True, options=options)
            torch.testing.assert_close(model(x).logits, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
        yield {"call": partial(model, x)}


def run(report: Report) -> None:
    header = ("model", "eager ms", *[f"{device} {what}" for device in _TARGETS for what in ("ms", "to eager")])
    report.table("One warm call of a model, with all its outputs: one image of 224 by 224, or 64 tokens.", *header)
    for name in _MODELS:
        setups = {device or "eager": partial(_calls, name, device) for device in (None, *_TARGETS)}
        times = time_isolated(setups, ("call", 1), "call", 3, 15)
        cells = [f"{1e3 * median(times['eager']):.0f}"]
        for device, limit in _TARGETS.items():
            slowdown = ratio(times[device], times["eager"])
            cells += [f"{1e3 * median(times[device]):.0f}", f"{slowdown:.2f}x"]
            report.target(slowdown <= limit, f"{name} on {device}: at most {limit}x eager PyTorch")
        report.row(name, *cells)
