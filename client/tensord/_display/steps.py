"""The table cells that a trace and an explanation have in common."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from tensord._display.blocks import format_list


def dtype_of(tensor: Mapping[str, Any]) -> str:
    return f"{'masked ' * bool(tensor.get('masked'))}{tensor['dtype']}"


def layout_of(tensor: Mapping[str, Any]) -> str:
    """Describe a tensor's layout, or return "" if it is contiguous. A symbolic flag is not known to be true."""
    if tensor["is_contiguous"] is True:
        return ""
    if tensor["is_channels_last_contiguous"] is True or tensor["is_channels_last_3d_contiguous"] is True:
        return "channels last"
    return f"strides {format_list(tensor['strides'])}"


def step_cells(step: Mapping[str, Any]) -> dict[str, str]:
    return {
        "op": step["op"],
        "dispatch": step.get("dispatch", "").removeprefix("DispatchKeySet(").removesuffix(")"),
        "casts": ", ".join(f"{cast['operand']}: {cast['from']} to {cast['to']}" for cast in step.get("casts", ())),
        "source": PurePath(step.get("source", "")).name,
    }
