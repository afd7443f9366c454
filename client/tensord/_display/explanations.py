"""An explanation as a table of its steps, with its guards and its memory below."""

from collections.abc import Mapping
from typing import Any

from tensord._display.blocks import Block, Facts, Listing, Sheet, byte_size, listed
from tensord._display.steps import dtype_of, layout_of, step_cells

_COLUMNS = ("step", "op", "name", "dtype", "shape", "layout", "device", "dispatch", "casts", "source")


def explanation_blocks(reply: Mapping[str, Any], aliases: Mapping[str, str]) -> list[Block]:
    """`aliases` has the caller's own names for some values, each with the name that it has in the program."""
    values, steps = reply["values"], reply["steps"]
    devices = sorted({value["device"] for value in values.values()})

    def cells(name: str) -> dict[str, str]:
        value, given = values[name], [alias for alias, own in aliases.items() if own == name != alias]
        return {
            "name": ", ".join(given if given and name.isdigit() else [name, *given]),  # the SDK numbers its values
            "dtype": dtype_of(value),
            "shape": listed(value["shape"]),
            "layout": layout_of(value),
            "device": value["device"] if devices[1:] else "",
        }

    made = {name for step in steps for name in step["out"]}
    records = [
        {"op": "input", **cells(name)} for name in values if name not in made and aliases.get(name, name) == name
    ]
    for position, step in enumerate(steps):
        first, *others = [cells(name) for name in step["out"]] or [{}]
        records += [{"step": str(position), **step_cells(step), **first}, *others]

    facts = [("device", ", ".join(devices))] * bool(devices)
    facts += [
        (name, f"at most {new['max']}; it depends on the data of step {new['step']}")
        for name, new in reply["symbols"].items()
    ]
    facts += [("" if n else "guards", guard) for n, guard in enumerate(reply["guards"] or ["none"])]
    facts.append(("peak memory", _memory(reply["peak_bytes"])))
    if reply["resident_bytes"]:
        facts.append(("of that in refs", _memory(reply["resident_bytes"])))
    graph = [Listing("IR", reply["ir"])] if reply.get("ir") else []
    return [Sheet.of(_COLUMNS, records, ["step"]), Facts(facts), *graph]


def _memory(count: int | str) -> str:
    if isinstance(count, str) or not 1024 <= count < 1 << 69:
        return f"{count} bytes"
    return f"{byte_size(count)} ({count} bytes)"
