"""PyTorch's own OpInfos on the device. None may give a wrong result, and the manual lists those that cannot run."""

import re

import pytest
import torch

import tensord.torch
from tests.client.torch import opinfos
from tests.support.sampling import is_full_pass, some
from tests.support.services import ROOT

PARTS = 8  # The OpInfos are split by position, since importing them to name each case would slow every run.
VARIATIONS = [
    *[("float32", check) for check in opinfos.CHECKS if check != "values"],
    *[(dtype, "values") for dtype in ("int64", "bool", "bfloat16")],
]


def listed_as_unsupported():
    page = (ROOT / "docs/reference/torch-ops.md").read_text()
    return set(re.findall(r"`([\w.]+)`", page.partition("## Unsupported ops")[2].partition("\n## ")[0]))


def outcomes(names, device, *options):
    return {name: opinfos.run(name, device, *options) for name in names}


def faults(found):
    return {name: outcome for name, outcome in found.items() if outcome.status in ("error", "wrong")}


@pytest.mark.parametrize("part", range(PARTS))
def test_each_opinfo_passes_for_float32_unless_the_manual_lists_it(tensord_device, part):
    names = some(list(opinfos.opinfos())[part::PARTS], 10)
    found = outcomes(names, tensord_device, torch.float32, "values", 12 if is_full_pass() else 3)
    assert faults(found) == {}

    # An op that is listed may pass the few samples that run here.
    assert {name for name, outcome in found.items() if outcome.status == "unsupported"} <= listed_as_unsupported()


def test_the_manual_lists_only_ops_that_are_unsupported_and_few_of_them(tensord_device):
    listed = listed_as_unsupported()
    assert 0 < len(listed) < 0.15 * len(opinfos.opinfos())
    found = outcomes(some(sorted(listed), 5), tensord_device)
    assert {name: outcome for name, outcome in found.items() if outcome.status != "unsupported"} == {}


@pytest.mark.parametrize(("dtype", "check"), VARIATIONS)
def test_no_opinfo_is_wrong_in_another_dtype_layout_or_variant(tensord_device, dtype, check):
    names = some(list(opinfos.opinfos())[VARIATIONS.index((dtype, check)) :], 15, 300)
    found = outcomes(names, tensord_device, getattr(torch, dtype), check, 2)
    assert faults(found) == {}
    assert "passed" in [outcome.status for outcome in found.values()]


@pytest.mark.parametrize("check", ["values", "gradients"])
def test_no_opinfo_is_wrong_on_xla(url, check):
    names = some(opinfos.opinfos(), 4, 100)
    assert faults(outcomes(names, tensord.torch.device(url, "xla"), torch.float32, check, 1)) == {}


def test_the_comparison_catches_a_wrong_result(tensord_device, monkeypatch):
    info = opinfos.opinfos()["sin"]
    monkeypatch.setattr(info, "op", lambda x: x.sin() * (1 if x.is_cpu else 1.001))
    assert [opinfos.run("sin", tensord_device, check=check).status for check in ("values", "gradients")] == [
        "wrong"
    ] * 2
