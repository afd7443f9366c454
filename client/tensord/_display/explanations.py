"""Display an explanation as a table of its steps, followed by its guards and its memory."""

from collections.abc import Mapping
from typing import Any

from tensord._display.blocks import Block, KeyValues, Listing, TextTable, byte_size, format_list
from tensord._display.steps import dtype_of, layout_of, step_cells

_COLUMNS = ("step", "op", "name", "dtype", "shape", "layout", "device", "dispatch", "casts", "source")


def explanation_blocks(reply: Mapping[str, Any], aliases: Mapping[str, str]) -> list[Block]:
    """Return the blocks for a reply of `/v1/explain`. `aliases` maps the caller's names to the program's."""
    values, steps = reply["values"], reply["steps"]
    devices = sorted({value["device"] for value in values.values()})

    def cells(name: str) -> dict[str, str]:
        value = values[name]
        caller_names = [alias for alias, target in aliases.items() if target == name != alias]
        # The number that the SDK gives a value is shown only if it has no better name.
        names = caller_names if caller_names and name.isdigit() else [name, *caller_names]
        return {
            "name": ", ".join(names),
            "dtype": dtype_of(value),
            "shape": format_list(value["shape"]),
            "layout": layout_of(value),
            "device": value["device"] if devices[1:] else "",
        }

    computed = {name for step in steps for name in step["out"]}
    records = [
        {"op": "input", **cells(name)} for name in values if name not in computed and aliases.get(name, name) == name
    ]
    for position, step in enumerate(steps):
        first, *others = [cells(name) for name in step["out"]] or [{}]
        records += [{"step": str(position), **step_cells(step), **first}, *others]

    summary = [("device", ", ".join(devices))] if devices else []
    summary += [
        (name, f"at most {symbol['max']}; it depends on the data of step {symbol['step']}")
        for name, symbol in reply["symbols"].items()
    ]
    summary += [("" if n else "guards", guard) for n, guard in enumerate(reply["guards"] or ["none"])]
    summary.append(("peak memory", _format_memory(reply["peak_bytes"])))
    if reply["resident_bytes"]:
        summary.append(("of that in refs", _format_memory(reply["resident_bytes"])))
    graph = [Listing("IR", reply["ir"])] if reply.get("ir") else []
    return [TextTable.from_records(_COLUMNS, records, ["step"]), KeyValues(summary), *graph]


def _format_memory(count: int | str) -> str:
    if isinstance(count, str) or not 1024 <= count < 1 << 69:
        return f"{count} bytes"
    return f"{byte_size(count)} ({count} bytes)"
