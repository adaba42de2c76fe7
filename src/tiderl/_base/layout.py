"""Format tables as aligned text for a terminal, and as HTML for a notebook."""

import html
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar

lazy from rich.cells import cell_len

_tables: ContextVar[dict[str, str]] = ContextVar(
    "tables"
)  # During `render_html`: each table's HTML, keyed by its text.
_NO_MATH = "tex2jax_ignore mathjax_ignore"  # Otherwise a notebook typesets text between dollar signs.
_LEFT = 'style="text-align: left"'


def format_columns(*rows: Sequence[object], has_header: bool | None = None, indent: str = "  ") -> str:
    """Align `rows`, omitting those that contain None. By default a table of three or more columns has a header.

    >>> print(format_columns(("value", 1 / 3), ("bound", None), ("steps", 12), indent=""))
    value   0.333333
    steps   12
    """
    cells = [[_format_cell(cell) for cell in row] for row in rows if None not in row]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = ("   ".join(map(_pad_text, row, widths, strict=True)).rstrip() for row in cells)
    text = "\n".join(indent + line for line in lines)
    if text and (tables := _tables.get(None)) is not None:
        tables[text] = _render_table(cells, len(widths) > 2 if has_header is None else has_header)
    return text


def render_html(format_text: Callable[[], str]) -> str:
    """Convert the result of `format_text()` to HTML, in which the output of `format_columns` is a table.

    >>> print(render_html(lambda: "a < b\\n" + format_columns(("value", 1))))  # doctest: +ELLIPSIS
    <div ...><p ...>a &lt; b</p><table ...><tbody><tr><td ...>value</td><td ...>1</td></tr></tbody></table></div>
    """
    tables: dict[str, str] = {}
    token = _tables.set(tables)
    try:
        text = format_text()
    finally:
        _tables.reset(token)
    breaks = [f"^{re.escape(table)}$" for table in sorted(tables, key=len, reverse=True)]
    parts = re.split(f"({'|'.join([*breaks, '^$'])})", text, flags=re.MULTILINE)
    blocks = (tables.get(part) or _render_paragraph(part.strip("\n")) for part in parts if part.strip())
    return f'<div class="{_NO_MATH}">{"".join(blocks)}</div>'


def _format_cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _pad_text(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def _render_paragraph(text: str) -> str:
    return f'<p style="white-space: pre-wrap">{html.escape(text)}</p>'


def _render_table(cells: list[list[str]], has_header: bool) -> str:
    head = f"<thead>{_render_row(cells[0], 'th')}</thead>" if has_header else ""
    body = "".join(_render_row(row, "td") for row in cells[has_header:])
    return f'<table style="margin: 0 0 1em">{head}<tbody>{body}</tbody></table>'


def _render_row(cells: list[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag} {_LEFT}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
