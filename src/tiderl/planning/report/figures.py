"""The report's figures: actions and states over time, and the policy as a map."""

import numpy as np
import polars as pl
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tiderl._base import plotting
from tiderl._base.arrays import Array
from tiderl.core.model.model import Model
from tiderl.planning.report.timeline import Panel

_MAX_LEGEND_ENTRIES = 24
_MAX_MAP_CELLS = 4_000_000
_MAX_ANNOTATED_SIDE = 25
_MAX_PANELS = 8


def assign_colors(model: Model, is_used: Array) -> list[str]:
    """A colour for each action: from the palette if they are a few names, and otherwise from a sequential ramp."""
    count = int(is_used.sum())
    palette = list(plotting.COLORS)
    if count > len(palette) or (count > 2 and model.spaces.action_type == "integer"):
        palette = [to_hex(color) for color in colormaps["viridis"](np.linspace(0.95, 0.1, count))]
    return [palette[max(rank, 0)] for rank in is_used.cumsum() - 1]


def draw_actions(model: Model, probabilities: Array, colors: list[str]) -> Figure:
    """Stacked bars of `probabilities[step, action]`."""
    figure, (axes,) = plotting.create_panels(1, 1, 9, 2.6)
    edges = np.arange(len(probabilities) + 1) - 0.5
    tops = probabilities.cumsum(axis=1)
    used = np.flatnonzero(probabilities.max(axis=0) > 1e-4)
    for action in used:
        bottoms = tops[:, action] - probabilities[:, action]
        axes.stairs(tops[:, action], edges, baseline=bottoms, fill=True, color=colors[action], linewidth=0)
    axes.set(xlabel="step", ylabel="probability", xlim=edges[[0, -1]], ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_action_legend(figure, model, used, colors)
    return figure


def draw_panels(panels: list[Panel]) -> Figure:
    panels = panels[:_MAX_PANELS]
    column_count = min(len(panels), 2)
    figure, all_axes = plotting.create_panels(-(-len(panels) // 2), column_count, 9 / column_count, 2.8)
    for axes, panel in zip(all_axes, panels, strict=False):
        for index, curve in enumerate(panel.curves.values()):
            color, dashes = plotting.COLORS[index % len(plotting.COLORS)], plotting.DASHES[index % len(plotting.DASHES)]
            axes.plot(curve, color=color, linestyle=dashes, linewidth=1.5)
        if panel.band is None:
            labels = [plotting.truncate_label(name, 24) for name in panel.curves]
            axes.legend(axes.lines, labels, fontsize="small", framealpha=0.7, edgecolor="none")
            axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
            axes.set_ylim(bottom=0)
        else:
            axes.fill_between(np.arange(panel.band.shape[1]), *panel.band, alpha=0.18, linewidth=0)
        axes.set_title(plotting.truncate_label(panel.title, 50), fontsize="medium", loc="left")
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for axes in all_axes[len(panels) :]:
        axes.remove()
    return figure


def draw_policy_map(
    model: Model, columns: pl.DataFrame, probabilities: Array, is_reached: Array, colors: list[str]
) -> Figure | None:
    """Draw `probabilities[phase, state, action]` over the states' `columns`, if one or two vary and are numeric."""
    columns = columns.with_row_index("\0state").drop_nulls()
    states, *fields = (column for column in columns if column.name == "\0state" or column.n_unique() > 1)
    if not 1 <= len(fields) <= 2 or not all(column.dtype.is_numeric() for column in fields):
        return None
    coordinates = {column.name: column.to_numpy() for column in fields}
    probabilities, is_reached = probabilities[:, states], is_reached[states]
    phase_count = len(probabilities)
    titles = [""]
    if phase_count > 1 and len(fields) == 1:  # The step becomes the horizontal axis.
        steps = np.arange(phase_count).repeat(len(states))
        coordinates = {"step ": steps} | {name: np.tile(values, phase_count) for name, values in coordinates.items()}
        probabilities, is_reached = probabilities.reshape(1, len(steps), -1), np.tile(is_reached, phase_count)
    elif phase_count > 1:
        phases = sorted({0, phase_count // 2, phase_count - 1})
        probabilities, titles = probabilities[phases], [f"step {phase}" for phase in phases]
    if np.prod([float(len(np.unique(values))) for values in coordinates.values()]) > _MAX_MAP_CELLS:
        return None
    height = 1.0 if len(coordinates) == 1 else 5.5 if len(titles) == 1 else 3
    figure, all_axes = plotting.create_panels(1, len(titles), 9 / len(titles), height)
    for axes, title, by_state in zip(all_axes, titles, probabilities, strict=True):
        _draw_grid(axes, model, coordinates, by_state, is_reached, colors)
        axes.set_title(title, fontsize="medium", loc="left")
    _add_action_legend(figure, model, np.unique(probabilities.argmax(axis=2)), colors)
    return figure


def _draw_grid(
    axes: Axes, model: Model, coordinates: dict[str, Array], probabilities: Array, is_reached: Array, colors: list[str]
) -> None:
    """One cell for each state, coloured by its most probable action. The cells are evenly spaced."""
    indices = [np.zeros(len(probabilities), int)] * 2
    axes.set_yticks([])
    tick_count = 12 if len(axes.figure.axes) == 1 else 6
    for dimension, (axis, (name, values)) in enumerate(
        zip((axes.xaxis, axes.yaxis), coordinates.items(), strict=False)
    ):
        distinct, indices[dimension] = np.unique(values, return_inverse=True)
        ticks = np.array(MaxNLocator(tick_count, integer=True).tick_values(0, len(distinct) - 1), int)
        ticks = ticks[(ticks >= 0) & (ticks < len(distinct))]
        axis.set_ticks(ticks, [f"{value:g}" for value in distinct[ticks]])
        axis.set_label_text(name)
    x, y = indices
    actions = probabilities.argmax(axis=1)
    image = np.zeros((y.max() + 1, x.max() + 1, 4))
    image[y, x] = to_rgba_array(colors)[actions]
    image[y, x, 3] = np.where(is_reached, 1, 0.35)
    axes.imshow(image, origin="lower", aspect="auto", interpolation="nearest")
    is_random = probabilities.max(axis=1) < 0.995
    axes.scatter(x[is_random], y[is_random], s=40, color="white", edgecolors="black")
    if max(image.shape[:2]) <= _MAX_ANNOTATED_SIDE and max(map(len, model.actions)) <= 3:
        for cell in np.flatnonzero(~is_random):
            is_dark = is_reached[cell] and image[y[cell], x[cell], :3] @ (0.3, 0.6, 0.1) < 0.5
            color = "white" if is_dark else "black"
            axes.text(x[cell], y[cell], model.actions[actions[cell]], ha="center", va="center", size=8, color=color)


def _add_action_legend(figure: Figure, model: Model, actions: Array, colors: list[str]) -> None:
    shown = actions[np.unique(np.linspace(0, len(actions) - 1, _MAX_LEGEND_ENTRIES).round().astype(int))]
    handles = [Patch(color=colors[action]) for action in shown]
    labels = [plotting.truncate_label(model.actions[action], 24) for action in shown]
    title = ", ".join(model.spaces.action_columns) or "action"
    column_count = -(-len(shown) // 12)
    figure.legend(
        handles, labels, loc="outside right upper", title=title, frameon=False, ncols=column_count, fontsize=8
    )
