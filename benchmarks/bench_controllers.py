"""Small controllers on public model files, which are expected beside the checkout.

Arguments: `quick` (a tenth of each time limit), and any parts of the models' names.
"""

import sys

import numpy as np
from timing import (
    SHARED_MODELS,
    Measurement,
    format_seconds,
    format_target,
    print_header,
    print_row,
    print_time,
    print_time_header,
    time_best,
    time_once,
)

import tiderl as td

LEARNING = [  # file, period, target
    ("solve_cheese.95.POMDP", 2, 2.7),
    ("solve_4x3.95.POMDP", 4, 1.0),
    ("solve_shuttle.95.POMDP", 1, 18.9),
    ("lamb_tmaze5.POMDP", 2, 1.8),
]
PLANNING = [  # file, nodes, time limit, target
    ("solve_tiger.95.POMDP", 4, 10, 19.37),
    ("solve_4x3.95.POMDP", 3, 10, 1.749),
    ("solve_cheese.95.POMDP", 3, 10, 3.486),
    ("solve_shuttle.95.POMDP", 1, 10, 18.9),
    ("lamb_heavenhell.POMDP", 3, 10, 0.90),
    ("gympomdps_heavenhell_4.pomdp", 3, 10, 4.80),
    ("sarsop_Hallway.pomdp", 2, 10, 0.74),
    ("sarsop_Hallway.pomdp", 8, 10, 0.9),
    ("sarsop_Hallway.pomdp", 20, 10, 0.97),
    ("sarsop_TagAvoid.pomdp", 8, 10, -8),
]
PROOFS = [("solve_tiger.95.POMDP", 0.25), ("solve_cheese.95.POMDP", 0.3), ("solve_4x3.95.POMDP", 1.05)]
QUICK = "quick" in sys.argv[1:]
NAMES = [word for word in sys.argv[1:] if word != "quick"]


def select_cases(cases):
    return [case for case in cases if not NAMES or any(name in case[0] for name in NAMES)]


def benchmark_learning(name, period, min_value):
    model = td.load(SHARED_MODELS / name)
    value = np.median([td.learn(model, period, seed=seed).value for seed in range(1 if QUICK else 5)])
    seconds = time_once(lambda: td.learn(model, period))
    job = f"`learn` {name.rpartition('.')[0]}, period {period}"
    print_row(job, format_seconds(seconds), f"{value:.4g}", format_target(f"{min_value}", value >= min_value), "")


def benchmark_planning(name, nodes, time_limit, min_value):
    model = td.load(SHARED_MODELS / name)
    plans = []
    seconds = time_once(
        lambda: plans.append(td.plan(model, nodes=nodes, time_limit=time_limit / 10 if QUICK else time_limit))
    )
    plan = plans[0]
    job = f"`plan` {name.rpartition('.')[0]}, nodes {nodes}"
    optimum = f"{plan.best_known:.5g} to {plan.upper_bound:.5g}"
    print_row(
        job,
        format_seconds(seconds),
        f"{plan.value:.5g}",
        format_target(f"{min_value}", plan.value >= min_value),
        optimum,
    )


def benchmark_proof(name, max_seconds):
    plans = []
    total = time_best(lambda: plans.append(td.plan(SHARED_MODELS / name, nodes=2, deterministic=True)), 0)
    job = f"Proof for {name.rpartition('.')[0]}, 2 nodes: {plans[-1].value:.6f}"
    print_time(job, Measurement(plans[-1].proved_after, total.peak), max_seconds)


if not SHARED_MODELS.is_dir():
    print(f"Skipped: there is no directory {SHARED_MODELS}.")
    sys.exit()
td.plan(SHARED_MODELS / "sarsop_Hallway.pomdp", nodes=2, effort=0.3)  # so that no row counts compilation
print_header("Controller", "Time", "Value", "Target", "Optimum")
for case in select_cases(LEARNING):
    benchmark_learning(*case)
for case in select_cases(PLANNING):
    benchmark_planning(*case)

print_time_header("Exact answer")
for case in select_cases(PROOFS):
    benchmark_proof(*case)
if select_cases([("sarsop_TagAvoid",)]):
    tag = td.load(SHARED_MODELS / "sarsop_TagAvoid.pomdp")
    behavior = td.pasql_limit(tag, 4).behavior
    print_time("Value, TagAvoid at period 4", time_best(lambda: td.evaluate(tag, behavior)), 1)
    print_time("PASQL's limit, TagAvoid at period 4", time_best(lambda: td.pasql_limit(tag, 4)), 1)
