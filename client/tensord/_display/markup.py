"""Blocks as HTML for a notebook. It sets no colour, so the theme's own hold, and has no script or style sheet."""

from collections.abc import Iterable, Sequence
from html import escape

from tensord._display.blocks import Block, Facts, Grid, Heading, Listing, Sheet, counted, printable

_EDGE_ROWS, _MOST_ROWS = 50, 200
_CELL = "padding:0.15em 0.6em;vertical-align:top;"
_LEFT, _RIGHT = "text-align:left;", "text-align:right;"
_UNBROKEN = "white-space:nowrap;"
_NUMBER = "text-align:right;white-space:pre;font-family:monospace;"
_PRE = '<pre style="white-space:pre-wrap">'
_FAINT = "font-weight:normal;opacity:0.7;"


def to_html(blocks: Iterable[Block]) -> str:
    # Without these classes, Jupyter would typeset what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{"".join(map(_block, blocks))}</div>'


def _block(block: Block) -> str:
    match block:
        case Heading(title, remark):
            return f'<div style="margin:0.3em 0">{_tag("strong", title, "")} {_tag("span", remark, _FAINT)}</div>'
        case Listing(title, text):
            lines = escape("\n".join(map(printable, text.split("\n"))))
            return f"<details{' open' * block.is_open}>{_tag('summary', title, '')}{_PRE}{lines}</pre></details>"
        case Facts(pairs):
            rows = [_tag("th", name, _CELL + _LEFT + _FAINT) + _tag("td", text, _CELL + _LEFT) for name, text in pairs]
            return _table("", rows)
        case Grid(columns, body):
            label = _CELL + _RIGHT + _UNBROKEN + _FAINT
            is_labelled = any(name for name, _ in body)
            head = "".join(_tag("th", name, label) for name in [*[""] * is_labelled, *columns])
            rows = [
                _tag("th", name, label) * is_labelled + "".join(_tag("td", cell, _CELL + _NUMBER) for cell in cells)
                for name, cells in body
            ]
            return _table(head, rows)
        case Sheet():
            return _sheet(block)


def _sheet(sheet: Sheet) -> str:
    styles = [_CELL + (_RIGHT if name in sheet.numeric else _LEFT) for name in sheet.names]

    def row(cells: Sequence[str], tag: str = "td") -> str:
        return "".join(
            _tag(tag, cell, style + _UNBROKEN * (len(cell) < 50)) for cell, style in zip(cells, styles, strict=True)
        )

    if len(sheet.rows) <= _MOST_ROWS:
        return _table(row(sheet.names, "th"), list(map(row, sheet.rows)))
    note = counted(len(sheet.rows) - 2 * _EDGE_ROWS, "more row")
    between = f'<td colspan="{len(styles)}" style="{_CELL}{_LEFT}{_FAINT}">{note}</td>'
    rows = [*map(row, sheet.rows[:_EDGE_ROWS]), between, *map(row, sheet.rows[-_EDGE_ROWS:])]
    return _table(row(sheet.names, "th"), rows)


def _table(head: str, rows: Sequence[str]) -> str:
    if not rows:
        return ""
    top = f'<thead><tr style="border-bottom:1px solid rgba(128,128,128,0.5)">{head}</tr></thead>' if head else ""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'<table style="border-collapse:collapse;color:inherit;margin:0.3em 0 0.6em">{top}<tbody>{body}</tbody></table>'
    )


def _tag(name: str, text: str, style: str) -> str:
    styled = f' style="{style}"' if style else ""
    return f"<{name}{styled}>{escape(printable(text))}</{name}>"
