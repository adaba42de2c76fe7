"""`update` on raw, wide tables: `python benchmarks/bench_features.py [SECTION ...] [--logs N]`.

Set ECONML_PYTHON to a Python with EconML to include its policy forest. Set OMP_NUM_THREADS=1 to time one core.
"""

import argparse
import dataclasses
import os
import subprocess
import tempfile
import time
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import timing
from raw_businesses import HELD_OUT, TUNING
from raw_peers import fit_t_learner, run_fitted_q_iteration

import tiderl as td
from tiderl.offline.features import settings

BUSINESSES = TUNING | HELD_OUT
WITH_EFFECT = [name for name in BUSINESSES if not name.startswith("no effect")]
FIRST_SEED = 100  # lower seeds were used for tuning
COLUMNS = {"deployment": "week", "terminated": "left"}
HILLSTROM = Path(__file__).parents[2] / "shared" / "data" / "hillstrom" / "hillstrom.csv.gz"
ABLATIONS = {
    "defaults": {},
    "no interactions": {"max_order": 1},
    "no screening of pairs": {"pair_count": 0},
    "no model averaging": {"sample_count": 1},
    "no extra penalties": {"term_penalty": 0.0, "interaction_penalty": 0.0},
    "one policy iteration": {"policy_iteration_count": 1},
    "two rounds": {"round_count": 2},
}


def simulate_log(name, customer_count, seed):
    business = BUSINESSES[name](customer_count, FIRST_SEED + seed)
    return business, pl.concat([business.week() for _ in range(9)])


def run_update(business, log):
    return td.Retrainer(business.discount).update(log, {"features": business.features, **COLUMNS})


def run_peer(business, log):
    return run_fitted_q_iteration(log, business.features, business.actions, business.discount)


def measure_call(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def report_regret(log_count, customer_counts=(3000, 20_000), names=WITH_EFFECT):
    timing.print_header(
        "Business", "Customers", "Baseline", "Best lift", "Lift", "FQI's lift", "Regret ratio", "CPU", "FQI's"
    )
    for customer_count in customer_counts:
        for name in names:
            results = []
            for seed in range(log_count):
                business, log = simulate_log(name, customer_count, seed)
                update, seconds = measure_call(run_update, business, log)
                peer, peer_seconds = measure_call(run_peer, business, log)
                results.append((business.value(update.policy), business.value(peer), seconds, peer_seconds))
            value, peer_value, *times = np.mean(results, axis=0)
            baseline, best = business.value(), business.compute_optimal_value()
            values = (
                f"{number:.1f}" for number in (baseline, best - baseline, value - baseline, peer_value - baseline)
            )
            ratio = f"{(best - value) / (best - peer_value):.2f}"
            timing.print_row(name, f"{customer_count:,}", *values, ratio, *map(timing.format_seconds, times))


def report_coverage(log_count, customer_count=3000):
    timing.print_header("Business", "Logs", "Lift covered", "Value covered", "Deploy", "Mean lift", "Worst lift")
    for name in BUSINESSES:
        results, oracle = [], BUSINESSES[name](1)
        baseline = oracle.value()
        for seed in range(log_count):
            update = run_update(*simulate_log(name, customer_count, seed))
            value, findings = oracle.value(update.policy), update.findings
            (lift_low, lift_high), (value_low, value_high) = findings.lift_interval, findings.value_interval
            covered = lift_low - 1e-9 <= value - baseline <= lift_high + 1e-9, value_low <= value <= value_high
            results.append((*covered, update.decision == "deploy", value / baseline - 1))
        *counts, lifts = np.transpose(results)
        cells = (f"{count.sum():.0f}" for count in counts)
        timing.print_row(name, str(log_count), *cells, f"{lifts.mean():+.1%}", f"{lifts.min():+.1%}")


def run_econml(train, test, features, actions, rewards):
    matrix = pl.concat([train, test]).select(features).to_dummies(pl.selectors.string()).to_numpy()
    with tempfile.TemporaryDirectory() as directory:
        inputs, outputs = Path(directory, "inputs.npz"), Path(directory, "outputs.npy")
        np.savez(inputs, train=matrix[: len(train)], test=matrix[len(train) :], actions=actions, rewards=rewards)
        script = Path(__file__).with_name("econml_forest.py")
        subprocess.run([os.environ["ECONML_PYTHON"], script, inputs, outputs], check=True)
        return np.load(outputs)


def report_hillstrom(log_count, reward_names=("visit", "spend")):
    """Fit on a random half and score on the other by inverse propensity weighting, then swap the halves."""
    data = pl.read_csv(HILLSTROM, infer_schema_length=None)
    names = data["segment"].unique().sort().to_list()
    timing.print_header("Reward", "Noise columns", "Method", "Held-out mean", "Minus tiderl's, ± 1.96 SE")
    for reward, noise_count in product(reward_names, (0, 50)):
        random = np.random.default_rng(0)
        noise = {f"noise_{index}": random.normal(size=len(data)) for index in range(noise_count)}
        table, features = data.with_columns(**noise), [*data.columns[:8], *noise]
        actions, rewards = table["segment"].cast(pl.Enum(names)).to_physical().to_numpy(), table[reward].to_numpy()
        matches = {}
        for _ in range(log_count):
            halves = random.random(len(table)) < 0.5
            for is_train in (halves, ~halves):
                train, test, logged = table.filter(is_train), table.filter(~is_train), actions[~is_train]
                arrays = actions[is_train], rewards[is_train]
                policy = (
                    td.Retrainer(0).update(train, {"features": features, "action": "segment", "reward": reward}).policy
                )
                probabilities = {
                    "tiderl": policy.predict_probabilities(test).select(names).to_numpy()[np.arange(len(test)), logged],
                    "best constant action": logged == np.argmax(np.bincount(*arrays) / np.bincount(arrays[0])),
                    "T-learner": logged == fit_t_learner(train.select(features), *arrays)(test),
                }
                if "ECONML_PYTHON" in os.environ:
                    probabilities["EconML"] = logged == run_econml(train, test, features, *arrays)
                for method, values in probabilities.items():
                    matches.setdefault(method, np.zeros(len(table)))[~is_train] += values / log_count
        for method, values in matches.items():
            differences = 3 * (values - matches["tiderl"]) * (rewards - rewards.mean())
            mean = rewards.mean() + np.mean(3 * values * (rewards - rewards.mean()))
            contrast = f"{differences.mean():+.4f} ± {1.96 * differences.std() / len(table) ** 0.5:.4f}"
            timing.print_row(reward, str(noise_count), method, f"{mean:.4f}", contrast)


def report_ablation(log_count):
    names = [name for name in TUNING if name != "no effect"]
    logs = [[simulate_log(name, 3000, seed) for seed in range(log_count)] for name in names]
    oracles = [TUNING[name](1) for name in names]
    timing.print_header("Lift at 3,000 customers", *names)
    for label, changes in ABLATIONS.items():
        with patch.object(settings, "DEFAULTS", dataclasses.replace(settings.DEFAULTS, **changes)):
            lifts = [
                np.mean([oracle.value(run_update(*log).policy) for log in group]) - oracle.value()
                for oracle, group in zip(oracles, logs, strict=True)
            ]
        timing.print_row(label, *(f"{lift:.1f}" for lift in lifts))


def write_wide_log(path, customer_count):
    """Write ten weeks with 30 feature columns."""
    business, random = BUSINESSES["thresholds"](customer_count), np.random.default_rng(0)
    for week in range(10):
        noise = {f"noise_{index}": random.random(customer_count, np.float32) for index in range(12)}
        business.week().with_columns(**noise).write_parquet(path / f"week{week}.parquet")


def report_speed(_):
    timing.print_time_header("Job")
    business, log = simulate_log("retention", 20_000, 0)
    policy = run_update(business, log).policy
    table = BUSINESSES["retention"](1_000_000).customers
    timing.print_time(
        "`predict_probabilities`, a million rows", timing.time_once(lambda: policy.predict_probabilities(table)), 10
    )
    for customer_count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as directory:
            write_wide_log(Path(directory), customer_count)
            command = "update week*.parquet --discount 0.95 --column features=*"
            command += "".join(f" --column {role}={heading}" for role, heading in COLUMNS.items())
            timing.print_time(
                f"`update`, {10 * customer_count:,} rows × 30 columns", timing.time_command(command, directory), 300
            )


SECTIONS = {
    "regret": (report_regret, 1),
    "coverage": (report_coverage, 12),
    "hillstrom": (report_hillstrom, 1),
    "ablation": (report_ablation, 3),
    "speed": (report_speed, 1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    parser.add_argument("--logs", type=int, help="logs for each row")
    arguments = parser.parse_args()
    run_update(*simulate_log("retention", 300, 0))  # compiles the kernels
    for section in arguments.sections or SECTIONS:
        report_section, default_count = SECTIONS[section]
        if section != "hillstrom" or HILLSTROM.exists():
            report_section(arguments.logs or default_count)
