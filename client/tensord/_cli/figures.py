"""Draw each series and its scan in a panel. Nothing else imports matplotlib."""

import math
from typing import Any, BinaryIO

import matplotlib.style
import numpy as np
from matplotlib import dates, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tensord._cli.downsample import thinned_line, thinned_marks
from tensord._cli.outputs import Result
from tensord._cli.series import Axis, Selection, Series
from tensord._display.blocks import printable
from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.ops import OPS, scans

_GIVEN, _SCAN, _RECORD, _ODD, _FAINT = "#9aa5b1", "#0b63b6", "#d95f02", "#7b3294", "#52606d"
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a column may have dollar signs in its name
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "figure.constrained_layout.h_pad": 0.09,
    "figure.constrained_layout.w_pad": 0.12,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _FAINT,
    "axes.formatter.limits": (-5, 7),
    "axes.xmargin": 0.015,
    "axes.ymargin": 0.12,
    "grid.color": "#e9edf1",
    "savefig.dpi": 150,
}
_WORDS = {"cummin": ("lowest", "new low"), "cummax": ("highest", "new high")}
_INPUT = "input"
_FEW = 60  # points, up to which each gets a dot
_LARGEST = 1e100  # matplotlib overflows near the ends of float64


def save(file: BinaryIO, kind: str, selection: Selection, result: Result, source: str) -> None:
    with matplotlib.style.context(["default", _STYLE]):  # whatever the user's matplotlibrc says, such as to run TeX
        _figure(selection, result, source).savefig(file, format=kind)


def _figure(selection: Selection, result: Result, source: str) -> Figure:
    axis, series, count = selection
    across = 1 if len(series) <= 4 else 2
    down = math.ceil(len(series) / across)
    figure = Figure(figsize=(10 if across == 1 else 14, max(4.8, 1.2 + 2.3 * down)), layout="constrained")
    is_shared = axis.times is not None or not any(own.group for own in series)
    keys: dict[str, Artist] = {}
    for number, own in enumerate(series):
        first = figure.axes[0] if number and is_shared else None
        panel = figure.add_subplot(down, across, number + 1, sharex=first)
        keys |= _draw(panel, own, axis, result, 115 if across == 1 else 75)
        if first is None:
            _mark_axis(panel, own, axis, 8 if across == 1 else 6)
        if number >= len(series) - across:
            panel.set_xlabel(_label(axis.name if axis.labels or not own.group else "row of the file"))

    title = f"{result.op} of {_label(source, 60)}" + ", from the far end" * result.reverse
    if result.table is not None and result.table.groups:
        title += f", by {_label(', '.join(result.table.groups.columns))}"
    title += f" (the first {len(series)} of {count:,} series)" * (len(series) < count)
    figure.suptitle(title, x=0.01, ha="left", fontsize=12, fontweight="bold")

    names = {own.name for own in series}
    given = (_label(series[0].name) if len(names) == 1 else _INPUT) + " (right scale)" * _has_own_scale(result)
    legend = figure.legend(keys.values(), list(keys), loc="outside lower center", ncols=len(keys), frameon=False)
    legend.get_texts()[0].set_text(given)  # only now, since a legend may drop a name that starts with an underscore
    return figure


def _has_own_scale(result: Result) -> bool:
    """A running sum or product soon dwarfs its input."""
    return OPS[result.op].function in (scans.cumsum, scans.cumprod)


def _draw(panel: Axes, series: Series, axis: Axis, result: Result, room: int) -> dict[str, Artist]:
    """Gives what the legend is to explain, the input first. `room` is the characters that fit above the panel."""
    order = slice(None, None, -1 if result.reverse else 1)
    if axis.times is not None:
        x = dates.date2num(axis.times[series.places])[order]  # type: ignore[no-untyped-call]
    else:
        x = (np.arange(len(series.places)) if axis.labels else series.places).astype(np.float64)[order]
    (given, mask), exact = missing.split(series.given[order]), missing.split(series.scanned[order])[0]
    is_present = np.ones(len(x), bool) if mask is None else ~mask
    given, scanned = np.where(is_present, given.astype(np.float64), np.nan), exact[is_present].astype(np.float64)
    panel.update_datalim([(x[0], 0), (x[-1], 0)], updatey=False)  # so that gaps at the ends keep their room
    panel.grid()

    behind = panel
    if _has_own_scale(result):
        behind = panel.twinx()
        behind.tick_params(axis="y", colors=_FAINT)
        panel.tick_params(axis="y", labelcolor=_SCAN)
        panel.set(zorder=behind.get_zorder() + 1, facecolor="none")
        panel.grid(alpha=0.1, color=_FAINT)
        [heights], [levels] = _drawable(behind, given), _drawable(panel, scanned)
    else:
        heights, levels = _drawable(panel, given, scanned)
    steps = "steps-post" if result.op in _WORDS else "default"
    keys = {
        _INPUT: _line(behind, x, heights, color=_GIVEN, linewidth=0.8),
        # The scan passes over a gap, so its line does too.
        result.op: _line(panel, x[is_present], levels, color=_SCAN, linewidth=1.7, drawstyle=steps),
    }

    remark = "every value is missing"
    if len(scanned):
        last = np.flatnonzero(is_present)[-1]
        remark = f"ends at {_number(exact[last])}"
        if series.indices is not None:
            word, record = _WORDS[result.op]
            place = int(series.indices[order][last])
            remark = f"{word} {_number(exact[last])} {_label(axis.where(place))}"
            values = exact[is_present]  # float64 could take two large integers for a tie
            is_new = np.append(True, values[1:] != values[:-1]) & np.isfinite(levels)
            if len(new := thinned_marks(x[is_present], is_new)):
                size = 4.5 if len(new) <= 200 else 2
                [keys[record]] = panel.plot(x[is_present][new], levels[new], "o", color=_RECORD, ms=size, mew=0)
            if np.isfinite(levels[-1]):
                at = x[series.places[order] == place]
                [keys[word]] = panel.plot(at, levels[-1:], "o", color=_RECORD, ms=10, mfc="none", mew=1.3)
    keys |= _mark_odd(panel, x[is_present], given[is_present], scanned)
    if len(lost := thinned_marks(x, ~is_present)):
        keys["missing"] = _at_edge(panel, x[lost], 0, "s", _FAINT, mfc="none", mew=0.7)
    name = f"{_label(series.name, 36)} for {_label(series.group, 36)}" if series.group else _label(series.name, room)
    panel.set_title(name + "\n" * (len(name + remark) > room), loc="left")
    panel.set_title(remark, loc="right", color=_FAINT, fontsize=9)
    return keys


def _drawable(panel: Axes, *arrays: Array) -> list[Array]:
    """With NaN for what is not finite, and in a unit that the panel names if the numbers are huge."""
    finite = [np.where(np.isfinite(array), array, np.nan) for array in arrays]
    largest = max(np.fmax.reduce(np.abs(array), initial=0) for array in finite)
    if all(np.isnan(array).all() for array in finite):
        panel.set_yticks([])
    if largest < _LARGEST:
        return finite
    power = math.floor(math.log10(largest))
    panel.set_ylabel(f"\N{MULTIPLICATION SIGN} 1e{power}")
    return [array / 10.0**power for array in finite]


def _line(panel: Axes, x: Array, y: Array, **style: Any) -> Artist:
    """A point with no neighbour would make no line, so it gets a dot."""
    x, y = thinned_line(x, y)
    is_there = np.pad(np.isfinite(y), 1)
    is_alone = is_there[1:-1] & ~is_there[:-2] & ~is_there[2:]
    has_dot = is_there[1:-1] if len(x) <= _FEW and style["color"] == _GIVEN else is_alone
    dots: dict[str, Any] = {"marker": "o", "markevery": has_dot, "ms": 3, "mew": 0} if has_dot.any() else {}
    [line] = panel.plot(x, y, **style, **dots)
    return line


def _mark_odd(panel: Axes, x: Array, given: Array, scanned: Array) -> dict[str, Artist]:
    """What has no height goes on the panel's edge: wherever the input has it, and where the scan turns into it."""
    keys = {}
    kinds = ("NaN", np.isnan, 1, "x"), ("infinity", np.isposinf, 1, "^"), ("-infinity", np.isneginf, 0, "v")
    for name, test, edge, marker in kinds:
        turns = test(scanned)
        turns[1:] &= ~turns[:-1].copy()
        if len(odd := thinned_marks(x, test(given) | turns)):
            keys[name] = _at_edge(panel, x[odd], edge, marker, _ODD)
    return keys


def _at_edge(panel: Axes, x: Array, edge: int, marker: str, color: str, **style: Any) -> Artist:
    height, size = np.full(len(x), 0.965 if edge else 0.035), 5 if len(x) <= _FEW else 3
    [line] = panel.plot(x, height, marker, color=color, ms=size, transform=panel.get_xaxis_transform(), **style)
    return line


def _mark_axis(panel: Axes, series: Series, axis: Axis, most: int) -> None:
    if axis.times is not None:
        locator = dates.AutoDateLocator(minticks=3, maxticks=most + 2)  # type: ignore[no-untyped-call]
        panel.xaxis.set_major_locator(locator)
        panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    elif axis.labels is None:
        panel.xaxis.set_major_locator(ticker.MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    else:
        count = len(series.places)
        longest = max(len(axis.labels[series.places[n]]) for n in (0, count // 2, -1))
        ticks = range(0, count, math.ceil(count / max(most * 12 // (min(longest, 24) + 3), 1)))
        panel.set_xticks(ticks, [_label(axis.labels[series.places[n]], 24) for n in ticks])


def _number(value: Any) -> str:
    if isinstance(value, np.integer | np.bool_):
        return str(value)
    return f"{float(str(value)):.10g}".replace("nan", "NaN")  # through text, which has only a narrow float's digits


def _label(text: str, most: int = 40) -> str:
    """The middle goes, since long names often differ only at their ends."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}\N{HORIZONTAL ELLIPSIS}{text[1 - most // 2 :]}"
