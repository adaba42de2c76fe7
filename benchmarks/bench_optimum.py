"""The performative optimum, from a known world and from deployments alone.

Name the tables to print: known, outside and large are timed; deployments, logs and businesses take minutes, and
are not. `quick` shortens them. The seeds are from 100 on, and the methods were tuned on lower ones.
"""

import sys
from functools import partial

import numpy as np
from businesses import build_assorted, build_catalogue, build_lending, build_well_run
from random_worlds import KINDS, RESPONSIVE, build_random_world, maximize_with_scipy
from timing import format_ratio, format_seconds, format_target, print_header, print_row, time_once
from weekly_worlds import amplify_response, run_in_business, run_in_world

import tiderl as td

QUICK = "quick" in sys.argv
RATES = (0.5, 0.2, 1.0, 0.3)


def time_call(job):
    results = []
    seconds = time_once(lambda: results.append(job()))
    return results[0], seconds


def build_test_world(kind, number):
    return build_random_world(kind, 100 + number, states=4 + number % 3, rate=RATES[number % len(RATES)])


def print_built_in():
    print_header("World", "Stable point", "Optimum", "Target", "Gain left", "Time", "Target")
    for name, target, digits in [("pricing", 2.8, 2), ("grid", 0.028, 3), ("grid8", -0.267, 3)][: 2 if QUICK else 3]:
        best, seconds = time_call(partial(td.optimum, name))
        values = (
            f"{best.stable_value:.4f}",
            f"{best.value:.4f}",
            format_target(f"{target}", round(best.value, digits) >= target),
        )
        print_row(
            f"`{name}`", *values, f"{best.gain_left:.1g}", format_seconds(seconds), format_target("10 s", seconds <= 10)
        )


def print_scipy_comparison():
    print_header("Random world", "Ours", "L-BFGS, 20 starts", "Target", "Our time", "Its time", "Ratio", "Target")
    for number, kind in enumerate(RESPONSIVE[: 1 if QUICK else None]):
        world = build_test_world(kind, number)
        best, ours = time_call(partial(td.optimum, world))
        value, theirs = time_call(partial(maximize_with_scipy, world))
        close = format_target("within 0.1%", best.value >= value - 1e-3 * abs(value))
        times = (
            format_seconds(ours),
            format_seconds(theirs),
            format_ratio(theirs / ours),
            format_target("10×", theirs >= 10 * ours),
        )
        print_row(kind, f"{best.value:.5f}", f"{value:.5f}", close, *times)


def print_large_world():
    print_header("World", "Stable point", "Optimum", "Gain left", "Unexplained", "Calls", "Time", "Target")
    side = 20 if QUICK else 100
    best, seconds = time_call(partial(td.optimum, td.load_world("routing", side=side)))
    checks = f"{best.gain_left:.1g}", f"{best.unexplained:.1%}", f"{best.calls:,}"
    target = format_target("no lower, in 120 s", best.value >= best.stable_value and seconds <= 120)
    print_row(
        f"`routing`, {side**2:,} states",
        f"{best.stable_value:.6f}",
        f"{best.value:.6f}",
        *checks,
        format_seconds(seconds),
        target,
    )


def compute_limit_values(world, seed):
    """The limit values of pooled and of anticipating retraining."""
    runs = [td.retrain(world, solver=name, rounds=200, seed=seed, find_stable=False) for name in (None, "anticipating")]
    return [world.performative_value(run.policy) for run in runs]


def print_deployments():
    print_header("200 rounds of 1,000 episodes", "Share of the way: mean", "Least", "Runs at 80% or more", "Target")
    count = 1 if QUICK else 5
    cases = {
        f"`{name}`": [td.load_world(name)] * min(count, 3)
        for name in ("pricing", "grid", "grid8", "routing", "audience")
    }
    cases |= {f"random, {kind}": [build_test_world(kind, number) for number in range(count)] for kind in RESPONSIVE}
    for label, worlds in cases.items():
        optima = [td.optimum(world).value for world in (worlds[:1] if worlds[0] is worlds[-1] else worlds)]
        pooled, ours = np.array([compute_limit_values(world, 100 + seed) for seed, world in enumerate(worlds)]).T
        fraction = (ours - pooled) / (optima - pooled)
        met = format_target("80%", fraction.mean() >= 0.8)
        print_row(
            label,
            f"{fraction.mean():.0%}",
            f"{fraction.min():.0%}",
            f"{(fraction >= 0.8).sum()} of {len(fraction)}",
            met,
        )
    pooled, ours = np.array(
        [compute_limit_values(build_test_world("none", number), number) for number in range(count)]
    ).T
    ahead = ours / pooled - 1
    print_row(
        "no response, against pooled",
        f"{ahead.mean():+.1%}",
        f"{ahead.min():+.1%}",
        "",
        format_target("−1%", ahead.min() >= -0.01),
    )


LIVE = ("Cautious", "Anticipating", "Worst week of each", "Found", "Lift held, width")


def print_weekly_row(label, loops, *more):
    """`loops` take the solver. Lifts are of weeks 16 to 30, and the rest of all weeks but the first.

    Ours may fall short of the cautious lift by 2% of that, and by 0.5% of the baseline's value. Returns which held.
    """
    cautious, ours = (np.array([list(loop(name)) for loop in loops]) for name in ("cautious", "anticipating"))
    cautious_lift, lift = (runs[:, 15:, 0].mean() for runs in (cautious, ours))
    covered = ours[:, 1:, 1].mean()
    print_row(
        label,
        f"{cautious_lift:+.1%}",
        format_target(f"{lift:+.1%}", lift >= cautious_lift - 0.005 - 0.02 * abs(cautious_lift)),
        f"{cautious[:, 1:, 0].min():+.1%}, {ours[:, 1:, 0].min():+.1%}",
        f"{ours[:, -1, 3].sum():.0f} of {len(ours)}",
        f"{format_target(f'{covered:.0%}', covered >= 0.9)}, {np.median(ours[:, 15:, 2]):.1%}",
        *more,
    )
    return list(ours[:, 1:, 1].ravel())


def print_coverage(covered):
    """A run's weeks share their errors, so a row of two runs says little of coverage."""
    print(f"\n{format_target(f'{np.mean(covered):.0%}', np.mean(covered) >= 0.9)} of {len(covered):,} intervals held.")


def print_logs():
    print_header("True long-run lift, 2,000 episodes a week", *LIVE, "Optimum")
    covered = []
    for first, kind in enumerate(KINDS[: 1 if QUICK else None]):
        worlds = {number: build_test_world(kind, number) for number in (first + 20, first + 30)}
        best = np.mean([td.optimum(each).value / each.performative_value("uniform") - 1 for each in worlds.values()])
        loops = [partial(run_in_world, world, seed=seed) for seed, world in worlds.items()]
        covered += print_weekly_row(kind, loops, f"{best:+.1%}")
    loops = [partial(run_in_world, build_test_world("none", seed), seed=seed, season=0.05) for seed in (20, 21)]
    print_coverage(covered + print_weekly_row("none, with a season", loops, ""))


def print_businesses():
    print_header("True long-run lift, customers", *LIVE)
    cases = [
        ("lending, 5 times as responsive", lambda seed: amplify_response(build_lending(seed), 5), 50_000, 2),
        ("catalogue, 5 times", lambda seed: amplify_response(build_catalogue(seed), 5), 50_000, 2),
        ("well run, 5 times", lambda seed: amplify_response(build_well_run(seed), 5), 50_000, 2),
        ("assorted, crowded", lambda seed: build_assorted(seed, (0.3, 1.5)), 20_000, 6),
        ("assorted, crowded", lambda seed: build_assorted(seed + 10, (0.3, 1.5)), 3000, 4),
        ("assorted, no response", lambda seed: amplify_response(build_assorted(seed + 20), 0), 3000, 4),
    ]
    covered = []
    for label, design, customers, count in cases[: 1 if QUICK else None]:
        loops = [
            partial(run_in_business, design(seed), seed=seed, customers=customers) for seed in range(200, 200 + count)
        ]
        covered += print_weekly_row(f"{label}, {customers:,}", loops)
    print_coverage(covered)


TABLES = {
    "known": print_built_in,
    "outside": print_scipy_comparison,
    "large": print_large_world,
    "deployments": print_deployments,
    "logs": print_logs,
    "businesses": print_businesses,
}
td.optimum("grid", effort=0.05)  # compiles
td.optimum("pricing", effort=0.05)
for name in [word for word in sys.argv[1:] if word != "quick"] or TABLES:
    TABLES[name]()
