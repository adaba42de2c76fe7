"""The figure of `Plan.plot`: both bounds against the work, or the value against the controller's size."""

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from tiderl._base import plotting
from tiderl.planning.summary import PlanLike, get_value_noun


def plot_plan(plan: PlanLike, axes: Axes | None) -> Axes:
    axes = plotting.get_axes(axes)
    if "work" in plan.curves:
        _plot_bounds(plan, axes)
        axes.legend(frameon=False)
    else:
        _plot_sizes(plan, axes)
        axes.legend(frameon=False, fontsize="small", ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderpad=0)
    axes.set_ylabel(get_value_noun(plan))
    return plotting.finalize_axes(axes)


def _plot_bounds(plan: PlanLike, axes: Axes) -> None:
    curves = plan.curves
    for index, (name, label) in enumerate((("upper_bound", "bound on all policies"), ("value", "best policy"))):
        style = {"color": plotting.COLORS[1 - index], "linestyle": plotting.DASHES[1 - index]}
        axes.step(curves["work"], curves[name], where="post", label=label, **style)  # type: ignore[arg-type]
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", labelbottom=False)  # On a short search these would overlap.
    axes.set_xlabel("effort (about seconds)")


def _plot_sizes(plan: PlanLike, axes: Axes) -> None:
    plans = plan.compared or (plan,)
    x_name, group_name = ("nodes", "period") if next(iter(plan.curves), "nodes") == "nodes" else ("period", "nodes")
    groups = sorted({getattr(each.policy, group_name, 1) for each in plans})
    for index, group in enumerate(groups):
        points = sorted(
            (getattr(p.policy, x_name, 1), p.value) for p in plans if getattr(p.policy, group_name, 1) == group
        )
        axes.plot(
            *zip(*points, strict=True),
            marker="o",
            markersize=4,
            color=plotting.COLORS[index % len(plotting.COLORS)],
            linestyle=plotting.DASHES[index % len(plotting.DASHES)],
            label=f"{group_name} {group}" if len(groups) > 1 else "best controller",
        )
    axes.axhspan(plan.best_known, plan.upper_bound, color="0.5", alpha=0.15, linewidth=0)
    axes.axhline(plan.best_known, color="0.3", linewidth=1, label="best policy of any kind")
    axes.axhline(plan.upper_bound, color="0.3", linewidth=1, linestyle=":", label="bound on all policies")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if max(each.gap for each in plans) < 1e-3 * abs(plan.value):  # The axis would show only rounding.
        axes.set_ylim(plan.value - 0.1 * abs(plan.value), plan.value + 0.1 * abs(plan.value))
    axes.set_xlabel(x_name)
