"""Draw each series and its scan in a panel of a figure. No other module imports matplotlib."""

import math
from typing import Any, BinaryIO

import matplotlib.style
import numpy as np
from matplotlib import dates, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tensord._cli.downsample import downsample_line, downsample_marks
from tensord._cli.outputs import Result
from tensord._cli.series import Axis, Selection, Series
from tensord._display.blocks import printable
from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.ops import OPS
from tensord.spec.ops.recurrences import ewm_std, ewm_var
from tensord.spec.ops.rolling import rolling_std, rolling_sum, rolling_var
from tensord.spec.ops.scans import cumprod, cumsum

_INPUT_COLOR, _SCAN_COLOR, _FAINT_COLOR = "#9aa5b1", "#0b63b6", "#52606d"
_EXTREME_COLOR, _NON_FINITE_COLOR = "#d95f02", "#7b3294"
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A column may have dollar signs in its name.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "figure.constrained_layout.h_pad": 0.09,
    "figure.constrained_layout.w_pad": 0.12,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _FAINT_COLOR,
    "axes.formatter.limits": (-5, 7),
    "axes.xmargin": 0.015,
    "axes.ymargin": 0.12,
    "grid.color": "#e9edf1",
    "savefig.dpi": 150,
}
_EXTREME_LABELS = {"cummin": ("lowest", "new low"), "cummax": ("highest", "new high")}
_OTHER_SCALE = (cumsum, cumprod, rolling_sum, rolling_var, rolling_std, ewm_var, ewm_std)
_INPUT = "input"
_FEW_POINTS = 60  # Up to this many points each get a dot.
_MAX_MAGNITUDE = 1e100  # matplotlib overflows near the limits of float64.


def save(file: BinaryIO, file_format: str, selection: Selection, result: Result, source: str) -> None:
    # Ignore the user's matplotlibrc, which might for example run TeX.
    with matplotlib.style.context(["default", _STYLE]):
        _figure(selection, result, source).savefig(file, format=file_format)


def _figure(selection: Selection, result: Result, source: str) -> Figure:
    axis, series, count = selection
    columns = 1 if len(series) <= 4 else 2
    rows = math.ceil(len(series) / columns)
    figure = Figure(figsize=(10 if columns == 1 else 14, max(4.8, 1.2 + 2.3 * rows)), layout="constrained")
    is_shared = axis.times is not None or not any(one_series.group for one_series in series)
    handles: dict[str, Artist] = {}
    for number, one_series in enumerate(series):
        first = figure.axes[0] if number and is_shared else None
        panel = figure.add_subplot(rows, columns, number + 1, sharex=first)
        handles |= _draw(panel, one_series, axis, result, 115 if columns == 1 else 75)
        if first is None:
            _set_x_ticks(panel, one_series, axis, 8 if columns == 1 else 6)
        if number >= len(series) - columns:
            panel.set_xlabel(_shorten(axis.name if axis.labels or not one_series.group else "row of the file"))

    title = f"{result.op} of {_shorten(source, 60)}" + ", from the far end" * result.reverse
    if result.table is not None and result.table.groups:
        title += f", by {_shorten(', '.join(result.table.groups.columns))}"
    title += f" (the first {len(series)} of {count:,} series)" * (len(series) < count)
    figure.suptitle(title, x=0.01, ha="left", fontsize=12, fontweight="bold")

    names = {one_series.name for one_series in series}
    input_label = _shorten(series[0].name) if len(names) == 1 else _INPUT
    if _needs_second_axis(result):
        input_label += " (right scale)"
    legend = figure.legend(
        handles.values(), list(handles), loc="outside lower center", ncols=len(handles), frameon=False
    )
    # Set this label afterwards, because a legend drops a label that starts with an underscore.
    legend.get_texts()[0].set_text(input_label)
    return figure


def _needs_second_axis(result: Result) -> bool:
    """Return whether the input needs a y axis of its own, because a sum, a product or a spread has another scale."""
    return OPS[result.op].function in _OTHER_SCALE


def _draw(panel: Axes, series: Series, axis: Axis, result: Result, title_width: int) -> dict[str, Artist]:
    """Draw one series in a panel, and return the legend's handles by label, with the input's first.

    `title_width` is the number of characters that fit above the panel.
    """
    order = slice(None, None, -1 if result.reverse else 1)
    if axis.times is not None:
        x = dates.date2num(axis.times[series.positions])[order]  # type: ignore[no-untyped-call]
    else:
        x = (np.arange(len(series.positions)) if axis.labels else series.positions).astype(np.float64)[order]
    (inputs, input_mask), (exact, mask) = missing.split(series.inputs[order]), missing.split(series.scanned[order])
    has_input, is_present = (np.ones(len(x), bool) if flags is None else ~flags for flags in (input_mask, mask))
    inputs, scanned = np.where(has_input, inputs.astype(np.float64), np.nan), exact[is_present].astype(np.float64)
    present_x = x[is_present]
    # Include missing values at either end in the x range.
    panel.update_datalim([(x[0], 0), (x[-1], 0)], updatey=False)
    panel.grid()

    input_panel = panel
    if _needs_second_axis(result):
        input_panel = panel.twinx()
        input_panel.tick_params(axis="y", colors=_FAINT_COLOR)
        panel.tick_params(axis="y", labelcolor=_SCAN_COLOR)
        panel.set(zorder=input_panel.get_zorder() + 1, facecolor="none")
        panel.grid(alpha=0.1, color=_FAINT_COLOR)
        [input_y], [scan_y] = _rescale(input_panel, inputs), _rescale(panel, scanned)
    else:
        input_y, scan_y = _rescale(panel, inputs, scanned)
    drawstyle = "steps-post" if result.op in _EXTREME_LABELS else "default"
    handles = {
        _INPUT: _draw_line(input_panel, x, input_y, color=_INPUT_COLOR, linewidth=0.8),
        # The scan skips missing values, so its line does too.
        result.op: _draw_line(panel, present_x, scan_y, color=_SCAN_COLOR, linewidth=1.7, drawstyle=drawstyle),
    }

    remark = "no row has a result" if has_input.any() else "every value is missing"
    if len(scanned):
        last = np.flatnonzero(is_present)[-1]
        remark = f"ends at {_format_number(exact[last])}"
        if series.indices is not None and result.op in _EXTREME_LABELS:
            label, new_label = _EXTREME_LABELS[result.op]
            position = int(series.indices[order][last])
            remark = f"{label} {_format_number(exact[last])} {_shorten(axis.describe(position))}"
            values = exact[is_present]  # In float64, two large integers could look equal.
            is_new = np.append(True, values[1:] != values[:-1]) & np.isfinite(scan_y)
            if len(marks := downsample_marks(present_x, is_new)):
                size = 4.5 if len(marks) <= 200 else 2
                [handles[new_label]] = panel.plot(
                    present_x[marks], scan_y[marks], "o", color=_EXTREME_COLOR, ms=size, mew=0
                )
            if np.isfinite(scan_y[-1]):
                at = x[series.positions[order] == position]
                [handles[label]] = panel.plot(at, scan_y[-1:], "o", color=_EXTREME_COLOR, ms=10, mfc="none", mew=1.3)

    handles |= _mark_non_finite(panel, present_x, np.where(has_input, inputs, 0)[is_present], scanned)
    if len(missing_points := downsample_marks(x, ~has_input)):
        handles["missing"] = _mark_at_edge(panel, x[missing_points], 0, "s", _FAINT_COLOR, mfc="none", mew=0.7)
    name = _shorten(series.name, title_width)
    if series.group:
        name = f"{_shorten(series.name, 36)} for {_shorten(series.group, 36)}"
    panel.set_title(name + "\n" * (len(name + remark) > title_width), loc="left")
    panel.set_title(remark, loc="right", color=_FAINT_COLOR, fontsize=9)
    return handles


def _rescale(panel: Axes, *arrays: Array) -> list[Array]:
    """Replace values that are not finite with NaN. Divide huge values by a power of ten, which the y label shows."""
    finite = [np.where(np.isfinite(array), array, np.nan) for array in arrays]
    largest = max(np.fmax.reduce(np.abs(array), initial=0) for array in finite)
    if all(np.isnan(array).all() for array in finite):
        panel.set_yticks([])
    if largest < _MAX_MAGNITUDE:
        return finite
    power = math.floor(math.log10(largest))
    panel.set_ylabel(f"\N{MULTIPLICATION SIGN} 1e{power}")
    return [array / 10.0**power for array in finite]


def _draw_line(panel: Axes, x: Array, y: Array, **style: Any) -> Artist:
    """Draw a line. An isolated point would be invisible, so it gets a dot."""
    x, y = downsample_line(x, y)
    is_finite = np.pad(np.isfinite(y), 1)
    is_alone = is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]
    has_dot = is_finite[1:-1] if len(x) <= _FEW_POINTS and style["color"] == _INPUT_COLOR else is_alone
    dots: dict[str, Any] = {"marker": "o", "markevery": has_dot, "ms": 3, "mew": 0} if has_dot.any() else {}
    [line] = panel.plot(x, y, **style, **dots)
    return line


def _mark_non_finite(panel: Axes, x: Array, inputs: Array, scanned: Array) -> dict[str, Artist]:
    """Mark NaN and infinities on the panel's edge, wherever the input has one and wherever the scan becomes one."""
    handles = {}
    kinds = ("NaN", np.isnan, 1, "x"), ("infinity", np.isposinf, 1, "^"), ("-infinity", np.isneginf, 0, "v")
    for name, test, edge, marker in kinds:
        is_start = test(scanned)
        is_start[1:] &= ~is_start[:-1].copy()
        if len(marked := downsample_marks(x, test(inputs) | is_start)):
            handles[name] = _mark_at_edge(panel, x[marked], edge, marker, _NON_FINITE_COLOR)
    return handles


def _mark_at_edge(panel: Axes, x: Array, edge: int, marker: str, color: str, **style: Any) -> Artist:
    height, size = np.full(len(x), 0.965 if edge else 0.035), 5 if len(x) <= _FEW_POINTS else 3
    [line] = panel.plot(x, height, marker, color=color, ms=size, transform=panel.get_xaxis_transform(), **style)
    return line


def _set_x_ticks(panel: Axes, series: Series, axis: Axis, max_ticks: int) -> None:
    if axis.times is not None:
        locator = dates.AutoDateLocator(minticks=3, maxticks=max_ticks + 2)  # type: ignore[no-untyped-call]
        panel.xaxis.set_major_locator(locator)
        panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    elif axis.labels is None:
        panel.xaxis.set_major_locator(ticker.MaxNLocator(max_ticks, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    else:
        count = len(series.positions)
        longest = max(len(axis.labels[series.positions[n]]) for n in (0, count // 2, -1))
        ticks = range(0, count, math.ceil(count / max(max_ticks * 12 // (min(longest, 24) + 3), 1)))
        panel.set_xticks(ticks, [_shorten(axis.labels[series.positions[n]], 24) for n in ticks])


def _format_number(value: Any) -> str:
    if isinstance(value, np.integer | np.bool_):
        return str(value)
    # Convert through text, so that a narrow float shows only its significant digits.
    return f"{float(str(value)):.10g}".replace("nan", "NaN")


def _shorten(text: str, max_length: int = 40) -> str:
    """Shorten a long label by removing its middle, since long names often differ only at their ends."""
    text = printable(text)
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[1 - half :]}"
