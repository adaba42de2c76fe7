"""The performative paper's claims. It argues from plots, so each check states the number that stands for one."""

from functools import partial

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.intervals import compute_mean_and_margin
from tiderl.studies.papers.claims import Check, CheckOutcome, get_runs
from tiderl.studies.store import Results

_METHODS = ("rr", "drr", "mdrr")
_MAX_SIMILAR_RATIO = 1.25
_MAX_DISTANCE = 0.15  # a tenth of the norm of the grid's stable point


def _get_curves(results: Results, name: str, metric: str, **settings: object) -> Array:
    return np.array([run.curves[metric] for run in get_runs(results, name, **settings)], float)


def _format_means(numbers: dict[str, Array]) -> str:
    return ", ".join("{} {:.3g} ± {:.2g}".format(name, *compute_mean_and_margin(v)) for name, v in numbers.items())


def _check_fastest(name: str, results: Results) -> CheckOutcome:
    areas = {m.upper(): _get_curves(results, name, "distance_to_final", method=m).mean(axis=1) for m in _METHODS}
    leads = {other: areas[other] - areas["MDRR"] for other in ("RR", "DRR")}  # Paired by seed.
    lead, margin = compute_mean_and_margin(np.transpose(list(leads.values())))
    held = True if (lead > margin).all() else False if (lead < -margin).any() else None
    evidence = f"The paper's distance, averaged over the run: {_format_means(areas)}."
    return held, f"{evidence} MDRR's lead, by seed: {_format_means(leads)}."


def _check_narrowest(name: str, results: Results) -> CheckOutcome:
    widths = [
        compute_mean_and_margin(_get_curves(results, name, "distance_to_final", method=m))[1].mean() for m in _METHODS
    ]
    shown = ", ".join(f"{method.upper()} {width:.3g}" for method, width in zip(_METHODS, widths, strict=True))
    return None if np.isnan(widths).any() else bool(widths[2] < min(widths[:2])), f"Mean half-width: {shown}."


def _check_similar(name: str, setting: str, values: tuple[float, ...], results: Results) -> CheckOutcome:
    areas = {f"{setting} {v}:": _get_curves(results, name, "distance_to_final", **{setting: v}).mean(1) for v in values}
    means = [area.mean() for area in areas.values()]
    evidence = f"The paper's distance, averaged over the run: {_format_means(areas)}. Similar means within 25%."
    return bool(max(means) <= _MAX_SIMILAR_RATIO * min(means)), evidence


def _check_close_values(name: str, results: Results) -> CheckOutcome:
    curves = {m.upper(): _get_curves(results, name, "sampled_return", method=m) for m in _METHODS}
    late = {method: curve[:, -max(1, curve.shape[1] // 4) :].mean(axis=1) for method, curve in curves.items()}
    table = np.array(list(late.values()))
    spread = table.std(axis=1).mean()
    evidence = (
        f"Last quarter: {_format_means(late)}. Close means within one standard deviation over seeds, {spread:.2g}."
    )
    return bool(np.ptp(table.mean(axis=1)) <= spread), evidence


def _check_distance(solver: str, methods: tuple[str, ...], results: Results) -> CheckOutcome:
    last = {
        m.upper(): _get_curves(results, "true-distance", "distance_to_stable", solver=solver, method=m)[:, -1]
        for m in methods
    }
    means = np.array([distances.mean() for distances in last.values()])
    return None if np.isnan(means).any() else bool(means.max() < _MAX_DISTANCE), f"Last round: {_format_means(last)}."


_RATES = {"figure-1a": "w = 0.5", "figure-1b": "w = 0.15"}
CHECKS: list[Check] = [
    *((f"MDRR converges fastest at {w}.", partial(_check_fastest, name)) for name, w in _RATES.items()),
    *(
        (f"MDRR has the narrowest confidence band at {w}.", partial(_check_narrowest, name))
        for name, w in _RATES.items()
    ),
    ("MDRR converges similarly for k = 3, 5 and 10.", partial(_check_similar, "figure-1c", "delay", (3, 5, 10))),
    (
        "MDRR converges similarly for v from 1.1 to 1.8.",
        partial(_check_similar, "figure-1d", "growth", (1.1, 1.5, 1.8)),
    ),
    *(
        (f"The three methods reach close values at {w}.", partial(_check_close_values, name))
        for name, w in _RATES.items()
    ),
    (
        f"Not measured in the paper: its recipe ends within {_MAX_DISTANCE} of the stable point.",
        partial(_check_distance, "ftrl", _METHODS),
    ),
    (
        f"Ours: the default solver ends within {_MAX_DISTANCE} of it with all three methods.",
        partial(_check_distance, "newton", _METHODS),
    ),
    (f"Ours: pooled retraining ends within {_MAX_DISTANCE} of it.", partial(_check_distance, "newton", ("pooled",))),
]
