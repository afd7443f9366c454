"""`td.explain` of the distilgpt2 example, at its real size and with a symbolic length, from recording to the answer."""

from statistics import median

import numpy as np

import tensord as td
from benchmarks import clients
from benchmarks.report import Report, seconds
from examples.distilgpt2 import GPT2

CONFIG = {"n_layer": 6, "n_head": 12, "n_positions": 1024, "layer_norm_epsilon": 1e-5}
WIDTH, WORDS = 768, 50257


def _weights() -> dict[str, np.ndarray]:
    """Return zeros in the shapes of distilgpt2's weights."""
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (1024, WIDTH)}
    layers = {
        "ln_1": (1,),
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "ln_2": (1,),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, sizes in {"ln_f": (1,), **{f"h.{n}.{name}": s for n in range(6) for name, s in layers.items()}}.items():
        shapes |= {f"{name}.weight": tuple([WIDTH * size for size in sizes]), f"{name}.bias": (WIDTH * sizes[-1],)}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def run(report: Report) -> None:
    with clients.tensord_service() as (url, _), td.connect(url):
        model, names = GPT2(CONFIG, _weights()), (f"T{n}" for n in range(99))

        def explain() -> None:
            plan = td.explain(model.logits(td.placeholder("tokens", next(names), td.int64), 0, {}))
            assert plan.values["out"]["shape"] == [WORDS]

        first, *later = (
            seconds(explain) for _ in range(10)
        )  # each with a new symbol, so that no cache has its algebra
    report.table("Explaining distilgpt2 with a symbolic length.", "call", "ms")
    report.row("the first, in which both ends import SymPy", f"{1000 * first:.0f}")
    report.row("later ones", f"{1000 * median(later):.0f}")
    report.target(median(later) < 1, "explaining distilgpt2: under a second")
    report.target(first < 1, "explaining distilgpt2, with the import of SymPy: under a second")
