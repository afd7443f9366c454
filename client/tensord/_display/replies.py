"""Display the reply to a call: its outputs, its reports and its timings."""

from collections.abc import Mapping
from typing import Any

from tensord._display.blocks import Block, Heading, format_ms
from tensord._display.reports import report_blocks
from tensord._display.tensors import array_blocks
from tensord.spec.dtypes import Array

_MAX_OUTPUTS = 8


def reply_blocks(outputs: Mapping[str, Array], reports: Mapping[str, Any], timings: Mapping[str, float]) -> list[Block]:
    blocks = [block for name in list(outputs)[:_MAX_OUTPUTS] for block in array_blocks(name, outputs[name])]
    if len(outputs) > _MAX_OUTPUTS:
        blocks.append(Heading("", f"these are {_MAX_OUTPUTS} of {len(outputs):,} outputs"))
    blocks += [block for name, report in reports.items() for block in report_blocks(name, report)]
    if timings:
        blocks.append(
            Heading("timings", ", ".join(f"{name} {format_ms(seconds)}" for name, seconds in timings.items()))
        )
    return blocks
