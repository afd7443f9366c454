"""Render blocks as HTML for a notebook. It has no scripts or style sheets, and inherits the theme's colours."""

from collections.abc import Iterable, Sequence
from html import escape

from tensord._display.blocks import Block, Grid, Heading, KeyValues, Listing, TextTable, printable
from tensord.spec.errors import format_count

_EDGE_ROWS, _MAX_ROWS = 50, 200
_CELL = "padding:0.15em 0.6em;vertical-align:top;"
_LEFT, _RIGHT = "text-align:left;", "text-align:right;"
_NO_WRAP = "white-space:nowrap;"
_NUMBER = "text-align:right;white-space:pre;font-family:monospace;"
_PRE = '<pre style="white-space:pre-wrap">'
_FAINT = "font-weight:normal;opacity:0.7;"


def to_html(blocks: Iterable[Block]) -> str:
    # Without these classes, Jupyter would typeset text between two dollar signs as maths.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{"".join(map(_block, blocks))}</div>'


def _block(block: Block) -> str:
    match block:
        case Heading(title, remark):
            return f'<div style="margin:0.3em 0">{_tag("strong", title, "")} {_tag("span", remark, _FAINT)}</div>'
        case Listing(title, text):
            lines = escape("\n".join(map(printable, text.split("\n"))))
            return f"<details{' open' * block.is_open}>{_tag('summary', title, '')}{_PRE}{lines}</pre></details>"
        case KeyValues(pairs):
            rows = [_tag("th", name, _CELL + _LEFT + _FAINT) + _tag("td", text, _CELL + _LEFT) for name, text in pairs]
            return _table("", rows)
        case Grid(columns, body):
            label = _CELL + _RIGHT + _NO_WRAP + _FAINT
            is_labelled = any(name for name, _ in body)
            head = "".join(_tag("th", name, label) for name in [*[""] * is_labelled, *columns])
            rows = [
                _tag("th", name, label) * is_labelled + "".join(_tag("td", cell, _CELL + _NUMBER) for cell in cells)
                for name, cells in body
            ]
            return _table(head, rows)
        case TextTable():
            return _text_table(block)


def _text_table(table: TextTable) -> str:
    """Render a table. A long one shows only its first and last rows."""
    styles = [_CELL + (_RIGHT if name in table.numeric else _LEFT) for name in table.names]

    def row(cells: Sequence[str], tag: str = "td") -> str:
        return "".join(
            _tag(tag, cell, style + _NO_WRAP * (len(cell) < 50)) for cell, style in zip(cells, styles, strict=True)
        )

    if len(table.rows) <= _MAX_ROWS:
        return _table(row(table.names, "th"), list(map(row, table.rows)))
    note = format_count(len(table.rows) - 2 * _EDGE_ROWS, "more row")
    between = f'<td colspan="{len(styles)}" style="{_CELL}{_LEFT}{_FAINT}">{note}</td>'
    rows = [*map(row, table.rows[:_EDGE_ROWS]), between, *map(row, table.rows[-_EDGE_ROWS:])]
    return _table(row(table.names, "th"), rows)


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
