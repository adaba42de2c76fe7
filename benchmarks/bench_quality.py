"""How good retraining is: its distance from the stable point, and its value beside the strongest simple rivals.

Name the tables to print: distances, rivals or regularization. `quick` takes fewer seeds.
Margins are those of 95% intervals.
"""

import sys

import numpy as np
from random_worlds import build_random_world
from timing import print_header, print_row

import tiderl as td
from tiderl._base.intervals import compute_mean_and_margin
from tiderl.performative import regularization

QUICK = "quick" in sys.argv


def format_estimate(values):
    return "{:.4g} ± {:.2g}".format(*compute_mean_and_margin(values))


def print_distances():
    print_header("Distance to the stable point", "Pooled", "MDRR")
    for name, parameters in [("grid", {}), ("grid", {"rate": 0.15}), ("routing", {}), ("pricing", {})]:
        worlds = [td.load_world(name, seed, **parameters) for seed in range(2 if QUICK else 20)]
        cells = []
        for method in ("pooled", "mdrr"):
            runs = [
                td.retrain(world, method, rounds=1000, regularization=0.1, seed=seed)
                for seed, world in enumerate(worlds)
            ]
            cells.append(format_estimate([run.distance_to_stable for run in runs]))
        print_row(f"`{name}`" + "".join(f", {key} {value}" for key, value in parameters.items()), *cells)


def print_baselines():
    """Every value is in the policy's own limit model. The one plan is made for the uniform policy's."""
    print_header("World", "Best constant action", "Planned once", "Retraining", "Optimum")
    for name, period in [
        ("antibiotics", 1),
        ("pricing", 1),
        ("grid", 1),
        ("grid8", 1),
        ("routing", 1),
        ("audience", 1),
        ("audience", 2),
    ]:
        world = td.load_world(name)
        best = td.optimum(world, period=period)
        constant = max(
            (value for key, value in best.rivals.items() if key.startswith("always")), key=world.model.signed
        )
        once = world.performative_value(td.plan(world.limit_model("uniform"), period, effort=0.1).policy)
        runs = [td.retrain(world, period=period, seed=seed).limit_value for seed in range(2 if QUICK else 5)]
        label = f"`{name}`" + (f", period {period}" if name == "audience" else "")
        print_row(label, f"{constant:.4g}", f"{once:.4g}", format_estimate(runs), f"{best.value:.4g}")


def print_regularization():
    """Vary the constant behind the default regularization. Too small a one leaves the last policy oscillating."""
    print_header("Penalty ratio", "Gain from replanning: median", "Largest")
    worlds = [td.load_world(name) for name in ("antibiotics", "pricing", "grid", "routing")]
    worlds += [build_random_world(kind, 100) for kind in ("crowding", "threshold", "occupancy", "states")]
    for ratio in (0.01, 0.03, 0.1, 0.3, 1):
        regularization._PENALTY_RATIO = ratio
        gains = []
        for world in worlds:
            policy = td.retrain(world, find_stable=False).policy
            model = world.limit_model(policy)
            best = td.best_response(model, 0).value
            gains.append((best - td.evaluate(model, policy)) / (best - td.evaluate(model, "uniform")))
        print_row(str(ratio), f"{np.median(gains):.1%}", f"{max(gains):.1%}")


TABLES = {"distances": print_distances, "rivals": print_baselines, "regularization": print_regularization}
for name in [word for word in sys.argv[1:] if word != "quick"] or TABLES:
    TABLES[name]()
