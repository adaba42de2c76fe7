"""The color and dash of each setting. A method has the same color in all figures of a study."""

from collections import Counter
from typing import Any, NamedTuple

from tiderl._base.plotting import COLORS, DASHES
from tiderl.studies.study import Cell, Experiment, Study, format_label

_MAX_PLOTTED_SETTINGS = 28
_DASHES = (*DASHES, (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)), (0, (1, 3)))
_METHOD_SETTINGS = ("method", "solver")


class LineStyle(NamedTuple):
    color: str
    dash: Any


REFERENCE_STYLE = LineStyle("0.45", (0, (5, 4)))


def assign_styles(study: Study) -> dict[str, dict[str, LineStyle]]:
    """Map each experiment and plotted setting to a style. The dash distinguishes the settings of one method."""
    parts = {
        part.name: {
            cell.label: _split_label(cell, _get_fixed_arguments(study, part, cell))
            for cell in part.cells[:_MAX_PLOTTED_SETTINGS]
        }
        for part in study.experiments
    }
    figures = [{label: method for label, (method, _) in cells.items()} for cells in parts.values()]
    figures.sort(key=lambda methods: list(methods) == list(methods.values()))  # Named methods get their colors first.
    colors = _assign_colors([list(methods.values()) for methods in figures])
    return {name: _assign_dashes(cells, colors) for name, cells in parts.items()}


def _get_fixed_arguments(study: Study, part: Experiment, cell: Cell) -> dict[str, Any]:
    """Return the setting's arguments, if the experiment has no more settings than there are dashes."""
    return study.settings[cell.key].arguments if len(part.cells) <= len(DASHES) else {}


def _split_label(cell: Cell, fixed: dict[str, Any]) -> tuple[str, str]:
    """Return the setting's method (or else its whole label), and the label of its other varied arguments."""
    for name in _METHOD_SETTINGS:
        if name in cell.varied:
            rest = {other: value for other, value in cell.varied.items() if other != name}
            return str(cell.varied[name]), format_label(rest)
    for name in _METHOD_SETTINGS:
        if name in fixed:
            return str(fixed[name]), cell.label
    return cell.label, ""


def _assign_colors(figures: list[list[str]]) -> dict[str, int]:
    """Color the methods greedily: by least use within the same figures, and then by least use overall."""
    chosen: dict[str, int] = {}
    for methods in figures:
        for method in methods:
            if method not in chosen:
                others = {other for shared in figures if method in shared for other in shared if other in chosen}
                neighbor_counts = Counter(chosen[other] for other in others)
                used = Counter(chosen.values())
                chosen[method] = min((neighbor_counts[color], used[color], color) for color in range(len(COLORS)))[-1]
    return chosen


def _assign_dashes(cells: dict[str, tuple[str, str]], colors: dict[str, int]) -> dict[str, LineStyle]:
    variants = list(dict.fromkeys(rest for _, rest in cells.values()))
    used_styles: set[tuple[int, int]] = set()
    styles = {}
    for label, (method, rest) in cells.items():
        color = colors[method]
        first = variants.index(rest) if len(variants) > 1 else color % len(DASHES)
        order = [(first + step) % len(_DASHES) for step in range(len(_DASHES))]
        dash = next((dash for dash in order if (color, dash) not in used_styles), order[0])
        used_styles.add((color, dash))
        styles[label] = LineStyle(COLORS[color], _DASHES[dash])
    return styles
