"""The periodic paper's claims, and its Figure 7. Example 1 is a stand-in, so its numbers are not the paper's."""

from functools import partial

import numpy as np
lazy from matplotlib.figure import Figure

from tiderl import api
from tiderl._base.arrays import Array
from tiderl._base.plotting import COLORS, create_panels
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.studies.papers.claims import Check, CheckOutcome, get_runs
from tiderl.studies.store import Results

_BEHAVIORS = ("mu1", "mu2", "mu3")
_TOLERANCE = 1e-6


def _get_median(results: Results, name: str, field: str = "value", **settings: object) -> float:
    return float(np.median(np.array([run.summary[field] for run in get_runs(results, name, **settings)], float)))


def _get_greedy_values(results: Results, name: str) -> tuple[Array, str]:
    values = np.array([_get_median(results, name, behavior=behavior) for behavior in _BEHAVIORS])
    return values, ", ".join(f"{behavior} {value:.4f}" for behavior, value in zip(_BEHAVIORS, values, strict=True))


def _get_final_median(results: Results, name: str, behavior: str, column: str) -> Array:
    """The median over seeds of each entry, at the last checkpoint."""
    curves = [run.curves for run in get_runs(results, name, behavior=behavior)]
    return np.median([np.array(c[column], float)[np.equal(c["steps"], c["steps"][-1])] for c in curves], axis=0)


def _check_convergence(name: str, results: Results) -> CheckOutcome:
    error = max(
        np.abs(_get_final_median(results, name, b, "q") / _get_final_median(results, name, b, "limit") - 1).max()
        for b in _BEHAVIORS
    )
    return bool(error < 0.01), f"The median's largest error is {error:.2%}. Close means under 1%."


def _check_phases(results: Results) -> CheckOutcome:
    halves = {b: np.array_split(_get_final_median(results, "figure-3", b, "limit"), 2) for b in _BEHAVIORS}
    gaps = {behavior: np.abs(first - second).max() for behavior, (first, second) in halves.items()}
    shown = ", ".join(f"{behavior} {gap:.2g}" for behavior, gap in gaps.items())
    return bool(gaps["mu2"] < _TOLERANCE < min(gaps["mu1"], gaps["mu3"])), f"Largest gap between the phases: {shown}."


def _check_table1(results: Results) -> CheckOutcome:
    values, shown = _get_greedy_values(results, "figure-3")
    best = _get_median(results, "example-1-best", period=2)
    return bool(values[0] > best - _TOLERANCE > values[1:].max()), f"Median values: {shown}. The best is {best:.4f}."


def _check_table2(results: Results) -> CheckOutcome:
    values, shown = _get_greedy_values(results, "figure-5")
    periodic = _get_greedy_values(results, "figure-3")[0]
    best = _get_median(results, "example-1-best", period=1)
    evidence = f"ASQL: {shown}; the best is {best:.4f}. PASQL: {periodic.min():.4f} to {periodic.max():.4f}."
    return bool(periodic.max() > values.max() and periodic[2] < values[1]), evidence


def _check_periods(results: Results) -> CheckOutcome:
    values = [_get_median(results, "example-2", period=period) for period in range(1, 11)]
    proved = sum(_get_median(results, "example-2", "proved_best_in_class", period=period) for period in range(1, 11))
    shown = ", ".join(f"{value:.4f}" for value in values)
    return max(values) > values[0] + _TOLERANCE, f"Periods 1 to 10: {shown}. {proved:.0f} of them are proved best."


def _check_stochastic_gain(results: Results) -> CheckOutcome:
    mixed = _get_median(results, "example-2-stochastic")
    pure = _get_median(results, "example-2", period=1)
    return mixed < 1.01 * pure, f"Stochastic {mixed:.4f}, deterministic {pure:.4f}. Negligible means under 1%."


def _get_best_mixture(results: Results) -> tuple[float, float]:
    run = get_runs(results, "example-3")[0]
    return float(np.array(run.policy["probabilities"]).ravel()[-1]), run.summary["value"]


def _check_example3(results: Results) -> CheckOutcome:
    probability, value = _get_best_mixture(results)
    pure = _get_median(results, "example-3", "deterministic_value")
    return abs(
        probability - 0.39
    ) < 0.01 and value > pure, f"p = {probability:.3f} is worth {value:.4f}, against {pure:.4f}."


def _check_example4(results: Results) -> CheckOutcome:
    values = {n: get_runs(results, "example-4", **{"parameters.n": n})[0].summary["value"] for n in (1, 2, 5, 20, 100)}
    return min(values.values()) > 1 - _TOLERANCE, ", ".join(f"n = {n}: {v:.4g}" for n, v in values.items()) + "."


def _check_windows(results: Results) -> CheckOutcome:
    """Evaluate a window of two that encodes the goal in its actions: always right, or alternately stay and right."""
    model = api.load("example4", n=5)
    memory = Memory.window(model, 2, actions=True)

    def select_action(label: str) -> str:
        if label.endswith("3"):
            return "down" if "stay" in label else "up"
        return "stay" if label == "2" or (label.startswith("stay") and "right" in label) else "right"

    choices = [list(model.actions).index(select_action(label)) for label in memory.labels]
    value = api.evaluate(model, TablePolicy.from_array(model, np.eye(len(model.actions))[choices], memory), horizon=100)
    return (
        value < _TOLERANCE,
        f"At n = 5, a window of 2 that stores the goal in its stay-and-go pattern earns {value:.4g}.",
    )


def plot_figure7(results: Results) -> Figure:
    best = _get_best_mixture(results)
    model = api.load("example3")
    probabilities = np.linspace(0, 1, 101)
    figure, (panel,) = create_panels(1, 1, 5.5)
    panel.plot(
        probabilities,
        [api.evaluate(model, np.array([[[1 - p, p]]])) for p in probabilities],
        color=COLORS[0],
        label="exact",
    )
    panel.plot(*best, "o", color=COLORS[3], label="the planner's policy")
    panel.set(xlabel="probability p of action 1", ylabel="value")
    panel.legend(frameon=False)
    return figure


CHECKS: list[Check] = [
    ("Figure 3 (stand-in): PASQL ends close to Theorem 1's limit.", partial(_check_convergence, "figure-3")),
    ("Figure 5 (stand-in): so does ASQL.", partial(_check_convergence, "figure-5")),
    ("Figure 3 (stand-in): only a periodic behaviour gives a periodic limit.", _check_phases),
    ("Table 1 (stand-in): mu1 leads to the best policy of period 2, and mu2 and mu3 do not.", _check_table1),
    ("Table 2 (stand-in): PASQL's best beats ASQL's, but a bad behaviour does worse than ASQL.", _check_table2),
    ("Example 2: periodic policies beat stationary ones.", _check_periods),
    ("Example 2: a stochastic stationary policy gains next to nothing.", _check_stochastic_gain),
    ("Example 3: the best policy is stochastic, with p near 0.39.", _check_example3),
    ("Example 4: one policy of period 3 earns +1 for any corridor.", _check_example4),
    ("Example 4: a window of at most 2n observations and actions earns 0.", _check_windows),
]
