"""What each hyperparameter of `update` is worth: the measure that it serves, with its default and with it changed.

Arguments: names of hyperparameters, to run only those; runs=N. Both runs of a row use the same logs.
"""

import dataclasses
import math
import sys
from functools import cache, partial
from unittest import mock

import bench_cautious as bench
import log_cases
import numpy as np
import offline_cases as cases
import timing

from tiderl.offline import hyperparameters


@cache
def list_random_mdps():
    return [cases.generate_random_mdp(seed) for seed in bench.list_seeds(40)]


def measure_random_mdps(episode_count):
    coverage, _, (scores,) = bench.score_known_problems(list_random_mdps(), episode_count, 200, ())
    name = f"Random MDPs, {episode_count} episodes: mean, worst tenth, covered"
    return name, f"{scores.mean():.3f}, {np.sort(scores)[: len(scores) // 10].mean():.2f}, {coverage:.0%}"


def measure_sepsis(patient_count):
    coverage, _, scores = bench.score_known_problems([cases.load_sepsis()] * 2, patient_count, 500, ())
    return f"ICU-Sepsis, {patient_count:,} patients: mean, covered", f"{scores.mean():.3f}, {coverage:.0%}"


def measure_log_case(name):
    runs = [bench.run_log_case(log_cases.CASES[name], seed) for seed in bench.list_seeds(40)]
    lift, _, deployed, _ = np.mean(runs, axis=0)
    return f"{name}: covered, deploy", f"{lift:.0%}, {deployed:.0%}"


def measure_loops(names, customer_count, week_count=11):
    seed = bench.FIRST_SEED
    runs = np.concatenate(
        [bench.run_weekly_loop(bench.BUSINESSES[name](seed), customer_count, seed, week_count) for name in names]
    )
    lift, coverage, _ = np.nanmean(runs, axis=0)
    title = f"{', '.join(names)}, {customer_count:,} customers: lift, weeks under −1%, covered"
    return title, f"{lift:+.1%}, {np.mean(runs[:, 0] < -0.01):.0%}, {coverage:.0%}"


TEN_EPISODES, HUNDRED_EPISODES = partial(measure_random_mdps, 10), partial(measure_random_mdps, 100)
SMALL_LOOPS = partial(measure_loops, ("kiosks", "leads", "subscriptions"), 300)
LOOPS = partial(measure_loops, ("leads", "fleet", "catalogue", "lending"), 3000)
LONG_LOOPS = partial(measure_loops, ("markdowns", "assorted"), 3000, 26)
LARGE_LOOPS = partial(measure_loops, ("subscriptions", "notifications"), 20_000, 14)
ABLATIONS = [
    ("fold_count", 4, HUNDRED_EPISODES),
    ("max_periods", 1, partial(measure_log_case, "The same in one segment")),
    ("variance_pooling", 0, partial(measure_log_case, "A rare loss")),
    ("min_freedom", math.inf, partial(measure_log_case, "Assigned per customer")),
    ("max_fold_covariance", 0, HUNDRED_EPISODES),
    ("adaptive_correction", 0, LONG_LOOPS),
    ("min_checked_count", 0, partial(measure_sepsis, 1000)),
    ("frontier_threshold", math.inf, partial(measure_log_case, "Leaving the logged states")),
    ("min_effective_rows", math.inf, partial(measure_log_case, "Purchases pulled forward")),
    ("baseline_pooling", 0, SMALL_LOOPS),
    ("restart_count", 0.1, HUNDRED_EPISODES),
    ("coefficient_size", 1e-4, LOOPS),
    ("baseline_trust", 0, TEN_EPISODES),
    ("reward_slope", 0, LOOPS),
    ("outlier_ratio", math.inf, LOOPS),
    ("pessimism", 0, partial(measure_sepsis, 10_000)),
    ("switch_gap", 1e-6, HUNDRED_EPISODES),
    ("tie_gap", 1e-6, HUNDRED_EPISODES),
    ("selection_discount", 0, TEN_EPISODES),
    ("prior_width", 1e3, TEN_EPISODES),
    ("exploration_cost", 0, LOOPS),
    ("spike_size", 1e-3, LARGE_LOOPS),
]

if __name__ == "__main__":
    timing.print_header("Hyperparameter", "Changed to", "Measure", "Default", "Changed")
    defaults = {}
    for name, value, measure in [each for each in ABLATIONS if each[0] in sys.argv] or ABLATIONS:
        if measure.func is measure_sepsis and not cases.SEPSIS_PATH.exists():
            continue
        if measure not in defaults:
            defaults[measure] = measure()
        with mock.patch.object(
            hyperparameters, "DEFAULTS", dataclasses.replace(hyperparameters.DEFAULTS, **{name: value})
        ):
            timing.print_row(f"`{name}`", f"{value:g}", *defaults[measure], measure()[1])
