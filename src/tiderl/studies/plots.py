"""The report's figures, drawn from stored runs alone."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.cells import cell_len
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from tiderl._base.arrays import Array
from tiderl._base.intervals import compute_mean_and_margin
from tiderl._base.plotting import COLORS, configure_text, create_panels, plot_band, set_log_scale
from tiderl.studies.line_styles import REFERENCE_STYLE, LineStyle
from tiderl.studies.runs import Run
from tiderl.studies.tables import Groups, Pairing, format_heading

_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))  # left, right, up, down
_MAX_FACETS = 16
_LOG_SPAN = 30  # a positive curve that falls by this factor gets a logarithmic axis


def plot_curves(
    groups: Groups, styles: Mapping[str, LineStyle], against: str, metrics: Sequence[str], references: Groups
) -> Figure:
    """A panel for each metric, with a line and a 95% band for each setting, and a level for each reference."""
    figure, axes = create_panels(math.ceil(len(metrics) / 3), min(3, len(metrics)), 4.6 if len(metrics) > 1 else 6.0)
    for panel, metric in zip(axes, metrics, strict=False):
        finite_means = []
        for label, runs in groups.items():
            x, samples = _align_curves(runs, against, metric)
            mean, margin = compute_mean_and_margin(samples)
            plot_band(panel, x, mean, mean - margin, mean + margin, *styles[label], label=label)
            finite_means.append(mean[np.isfinite(mean)])
        for label, runs in references.items():
            if all(run.summary.get(metric) is not None for run in runs):
                level = float(np.mean([run.summary[metric] for run in runs]))
                panel.axhline(
                    level, color=REFERENCE_STYLE.color, linestyle=REFERENCE_STYLE.dash, linewidth=1, label=label
                )
        _select_scale(panel, [body for body in finite_means if len(body)])
        panel.set(xlabel=format_heading(against, groups), ylabel=format_heading(metric, groups))
    for panel in axes[len(metrics) :]:
        panel.set_visible(False)
    _add_legend(figure, axes)
    return figure


def plot_facets(groups: Groups, styles: Mapping[str, LineStyle], facet: str) -> Figure:
    """For curves in long form, a panel for each name in the column `facet`.

    The first column of numbers is drawn as its median and quartiles over seeds, and any others as dotted references.
    """
    against, metric, *references = (name for name in next(iter(groups.values()))[0].curves if name != facet)
    names = list(dict.fromkeys(name for runs in groups.values() for name in runs[0].curves[facet]))[:_MAX_FACETS]
    figure, axes = create_panels(math.ceil(len(names) / 4), min(4, len(names)), 2.7 if len(names) > 1 else 5.0, 2.2)
    for panel, name in zip(axes, names, strict=False):
        for label, runs in groups.items():
            parts = [_select_facet(run, facet, name) for run in runs if name in run.curves[facet]]
            if parts:
                x, samples = _align_curves(parts, against, metric)
                low, median, high = np.percentile(samples, [25, 50, 75], axis=0)
                plot_band(panel, x, median, low, high, *styles[label], label=label)
                for reference in references:
                    level = np.median(_align_curves(parts, against, reference)[1], axis=0)
                    if np.isfinite(level).any():
                        panel.plot(x, level, color="0.2", linestyle=(0, (1, 2)), linewidth=1, label=reference)
        panel.set(xlabel=format_heading(against, groups), ylabel=format_heading(metric, groups))
        panel.ticklabel_format(axis="x", scilimits=(0, 4))
        panel.set_title(_wrap_label(name, 24), fontsize=9)
    for panel in axes[len(names) :]:
        panel.set_visible(False)
    _add_legend(figure, axes)
    return figure


def plot_values(groups: Groups, styles: Mapping[str, LineStyle], paired: Mapping[str, Pairing]) -> Figure:
    """The final value of each setting and, where settings share seeds, its paired difference, with 95% intervals."""
    labels = [_wrap_label(label, 40) for label in groups]
    height = 0.6 + (0.1 + 0.17 * max(label.count("\n") + 1 for label in labels)) * len(labels)
    figure, axes = create_panels(1, 1 + bool(paired), 4.8 if paired else 7.0, height)
    for row, (label, runs) in enumerate(groups.items()):
        _plot_mean(axes[0], row, [run.summary["value"] for run in runs], styles.get(label, REFERENCE_STYLE))
        if label in paired:
            _plot_mean(axes[1], row, paired[label].compute_differences("value"), styles.get(label, REFERENCE_STYLE))
    for panel in axes:
        panel.set_ylim(len(labels) - 0.5, -0.5)
        panel.set_yticks(range(len(labels)), labels if panel is axes[0] else [""] * len(labels))
        panel.locator_params(axis="x", nbins=4)
        panel.xaxis.set_major_formatter("{x:,.8g}")  # with no offset, which would run into the label
    axes[0].set_xlabel(format_heading("value", groups))
    if paired:
        references = {pairing.reference for pairing in paired.values()}
        reference = references.pop() if len(references) == 1 else "the first setting on the same source"
        axes[1].axvline(0, color="0.6", linewidth=1)
        axes[1].set_xlabel(_wrap_label(f"{format_heading('value', groups)} minus that of {reference}, by seed", 40))
    return figure


def plot_grid_policies(layout: Sequence[str], policies: Mapping[str, Array]) -> Figure:
    """Policies `[cell, move]` on their grid. An arrow's length is the move's probability."""
    figure, axes = create_panels(math.ceil(len(policies) / 4), min(4, len(policies)), 2.7, 2.6)
    y, x = np.divmod(np.arange(len(layout) * len(layout[0])), len(layout[0]))
    letters = np.array(list("".join(layout)))
    shade = (letters == "H") * 0.4 + (letters == "F") * 0.15
    for panel in axes:
        panel.set_axis_off()
    for panel, (label, policy) in zip(axes, policies.items(), strict=False):
        edges = np.arange(len(layout[0]) + 1) - 0.5, np.arange(len(layout) + 1) - 0.5
        panel.pcolormesh(*edges, shade.reshape(len(layout), -1), cmap="Greys", vmin=0, vmax=1, edgecolors="0.7")
        for (right, down), lengths in zip(_MOVES, 0.48 * policy.T * (letters != "G"), strict=True):
            panel.quiver(x, y, right * lengths, down * lengths, angles="xy", scale_units="xy", scale=1, color=COLORS[0])
        for cell in np.flatnonzero(letters != "."):
            panel.text(x[cell] - 0.44, y[cell] - 0.44, letters[cell], fontsize=7, va="top")
        panel.set(aspect="equal", ylim=(len(layout) - 0.5, -0.5))
        panel.set_title(_wrap_label(label, 30), fontsize=9)
    return figure


def _align_curves(runs: Sequence[Run], against: str, metric: str) -> tuple[Array, Array]:
    """Return a common horizontal axis and `metric[run, point]`, interpolating curves of different lengths."""
    xs = [np.array(run.curves[against], float) for run in runs]
    ys = [np.array(run.curves[metric], float) for run in runs]
    if len({len(x) for x in xs}) == 1:
        return np.mean(xs, axis=0), np.array(ys)
    common = min(xs, key=lambda x: x[-1])
    return common, np.array([np.interp(common, x, y) for x, y in zip(xs, ys, strict=True)])


def _select_facet(run: Run, facet: str, name: str) -> Run:
    rows = [row for row, own in enumerate(run.curves[facet]) if own == name]
    return Run(run.key, run.seed, curves={key: [curve[row] for row in rows] for key, curve in run.curves.items()})


def _select_scale(panel: Axes, curves: list[Array]) -> None:
    lowest = min((curve.min() for curve in curves), default=0)
    if lowest > 0 and any(curve[0] > _LOG_SPAN * curve[-1] for curve in curves):
        set_log_scale(panel, lowest)


def _plot_mean(panel: Axes, row: int, samples: Sequence[float], style: LineStyle) -> None:
    mean, margin = compute_mean_and_margin(samples)
    panel.errorbar(mean, row, xerr=np.nan_to_num(margin), fmt="o", color=style.color)


def _wrap_label(text: str, width: int) -> str:
    """Wrap `text` at `width` terminal cells."""
    letters = max(1, width * len(text) // max(1, cell_len(text)))
    return textwrap.fill(text, letters, max_lines=4, placeholder=" …")


def _add_legend(figure: Figure, axes: Sequence[Axes]) -> None:
    """Add a legend below the panels, in as many columns as fit, and enlarge the figure by its size."""
    lines: dict[str, Any] = {}
    for panel in axes:
        lines |= {str(line.get_label()): line for line in panel.lines if not str(line.get_label()).startswith("_child")}
    width, height = figure.get_size_inches()
    labels = [_wrap_label(label, 60) for label in lines]
    for columns in range(min(4, len(lines)), 0, -1):
        legend = figure.legend(
            list(lines.values()), labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )
        for text in legend.get_texts():
            configure_text(text)
        _, _, needed, tall = np.divide(legend.get_window_extent().bounds, figure.dpi)
        if needed < width - 0.2 or columns == 1:
            figure.set_size_inches(max(width, needed + 0.2), height + tall - 0.3)
            return
        legend.remove()
