"""Shared plotting functions. Lines differ in dash as well as color, and users' text is drawn literally."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

lazy from matplotlib import font_manager, pyplot, rc_context
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.backends.backend_agg import FigureCanvasAgg
lazy from matplotlib.figure import Figure
lazy from matplotlib.layout_engine import ConstrainedLayoutEngine
lazy from matplotlib.text import Text
lazy from matplotlib.ticker import LogFormatter, ScalarFormatter
lazy from rich.cells import cell_len

from tiderl._base.errors import require_choice
from tiderl._base.files import FilePath, prefix_errors, write_atomically

COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#000000")  # Okabe–Ito palette
DASHES = ("-", "--", "-.", ":")
_PLACEHOLDERS = ("Last Resort", "LastResort", ".LastResort")  # Fonts with a box for every character.


def get_axes(axes: Axes | None) -> Axes:
    """Return `axes`, or the axes of a new pyplot figure if it is None."""
    if axes is not None:
        return axes
    _, axes = pyplot.subplots(figsize=(6, 4), layout="constrained")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def create_panels(rows: int, columns: int, width: float = 4.6, height: float = 3.3) -> tuple[Figure, list[Axes]]:
    """Create a figure without pyplot state, and return it with its axes in row-major order."""
    # The padding also covers the slightly other widths of text in a PDF, which reuses the layout of a PNG.
    figure = Figure(figsize=(width * columns, height * rows + 0.5), layout=ConstrainedLayoutEngine(w_pad=0.1))
    FigureCanvasAgg(figure)
    axes = list(figure.subplots(rows, columns, squeeze=False).ravel())
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_band(
    axes: Axes, x: Any, middle: Any, low: Any, high: Any, color: str = COLORS[0], dash: Any = "-", label: str = ""
) -> None:
    """Plot the line `middle` in a shaded band from `low` to `high`."""
    axes.plot(x, middle, color=color, linestyle=dash, linewidth=1.2, label=label)
    axes.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)


def set_log_scale(axes: Axes, lowest: float) -> None:
    """Make the vertical axis logarithmic, starting at half of `lowest`."""
    axes.set_yscale("log")
    axes.set_ylim(bottom=lowest / 2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def plot_intervals(axes: Axes, rows: Mapping[str, tuple[float, tuple[float, float]]]) -> None:
    """Plot one row for each name: a point at its estimate and a line over its interval."""
    for row, (estimate, interval) in enumerate(rows.values()):
        axes.plot(interval, (row, row), color=COLORS[0])
        axes.plot(estimate, row, "o", color=COLORS[0])
    axes.set_yticks(range(len(rows)), [truncate_label(name, 40) for name in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)


def truncate_label(name: str, width: int) -> str:
    """Shorten `name` to `width` terminal cells by removing its middle, since names mostly differ at their ends.

    >>> truncate_label("a rather long name 12", 12)
    'a rath…me 12'
    """
    characters = width * len(name) // max(cell_len(name), 1)
    return name if len(name) <= characters else f"{name[: characters // 2]}…{name[len(name) - (characters - 1) // 2 :]}"


def finalize_axes(axes: Axes) -> Axes:
    """Apply `configure_text` to all labels. Each result's `plot` ends with this."""
    for text in _iterate_texts(axes):
        configure_text(text)
    return axes


def configure_text(text: Text) -> None:
    """Disable math parsing for `text`, and add installed fonts that cover its characters."""
    text.set_parse_math(False)
    characters = {character for character in text.get_text() if not character.isascii()}
    extra = sorted({_find_font(character) for character in characters} - {"", *text.get_fontfamily()})
    if extra:
        text.set_fontfamily([*text.get_fontfamily(), *extra])


def save_figure(figure: Figure, path: FilePath) -> None:
    """Write a figure atomically as .png, .pdf or .svg."""
    suffix = Path(path).suffix.lower()
    with prefix_errors(path):
        require_choice("figure format", suffix, (".png", ".pdf", ".svg"))
    with write_atomically(path) as temporary:
        render_figure(figure, temporary, suffix[1:])


def render_figure(figure: Figure, target: Any, file_format: str) -> None:
    """Draw a figure into a file or a buffer."""
    for text in _iterate_texts(figure):
        configure_text(text)
    with rc_context({"pdf.fonttype": 42}):  # Journals refuse Type 3 fonts.
        figure.savefig(target, format=file_format, dpi=110)


def _iterate_texts(artist: Any) -> Iterator[Text]:
    """Yield all texts except numeric tick labels, which Matplotlib may format as math."""
    if isinstance(artist, Text):
        yield artist
    elif isinstance(artist, Axis):
        yield artist.label
        if not isinstance(artist.get_major_formatter(), LogFormatter | ScalarFormatter):
            yield from artist.get_majorticklabels()
    else:
        for child in artist.get_children():
            yield from _iterate_texts(child)


@functools.cache
def _find_font(character: str) -> str:
    """Return the family of an installed font that has `character`, or "" if the default font or no font has it."""
    return next((family for family, path in _list_fonts().items() if ord(character) in _get_code_points(path)), "")


@functools.cache
def _list_fonts() -> Mapping[str, str]:
    """Map each family to a font file: the default font first, under "", and then the sans-serif ones."""
    upright = [
        font for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight in (400, "normal")
    ]
    upright.sort(key=lambda font: ("Sans" not in font.name, "Mono" in font.name, font.name))
    others = {font.name: font.fname for font in upright if not font.name.startswith(_PLACEHOLDERS)}
    return {"": font_manager.findfont(font_manager.FontProperties()), **others}


@functools.lru_cache(maxsize=32)
def _get_code_points(path: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(path).get_charmap())
    except OSError, RuntimeError:  # Matplotlib's font cache can list a deleted font.
        return frozenset()
