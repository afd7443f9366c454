"""A call's reply: its outputs, its reports, and where the service's time went."""

from collections.abc import Mapping
from typing import Any

from tensord._display.blocks import Block, Heading, duration
from tensord._display.reports import report_blocks
from tensord._display.tensors import array_blocks
from tensord.spec.dtypes import Array

_MOST_OUTPUTS = 8


def reply_blocks(outputs: Mapping[str, Array], reports: Mapping[str, Any], timings: Mapping[str, float]) -> list[Block]:
    blocks = [block for name in list(outputs)[:_MOST_OUTPUTS] for block in array_blocks(name, outputs[name])]
    if len(outputs) > _MOST_OUTPUTS:
        blocks.append(Heading("", f"these are {_MOST_OUTPUTS} of {len(outputs):,} outputs"))
    blocks += [block for name, report in reports.items() for block in report_blocks(name, report)]
    if timings:
        blocks.append(Heading("timings", ", ".join(f"{name} {duration(taken)}" for name, taken in timings.items())))
    return blocks
