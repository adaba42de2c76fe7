"""The Matplotlib figure of an update and of an assessment."""

from collections.abc import Mapping

lazy from matplotlib.axes import Axes

from tiderl._base import plotting
from tiderl.offline.formatting import Interval


def plot_gains(axes: Axes | None, gains: Mapping[str, tuple[float, Interval]], costs: bool, unit: str) -> Axes:
    """Plot each gain with its confidence interval. `unit` ends the label of the horizontal axis."""
    axes = plotting.get_axes(axes)
    plotting.plot_intervals(axes, gains)
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_xlabel(f"{'saving' if costs else 'gain'} {unit}")
    return plotting.finalize_axes(axes)
