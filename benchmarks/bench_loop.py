"""The speed of `assign`, the lift that rules keep, and 26 weeks through `assign` and `update` alone.

Arguments: any of assign, rules, tabular and features; runs=N; and customers=N.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import timing
from raw_businesses import HELD_OUT, TUNING

import tiderl as td
from tiderl.examples.retention import Retention
from tiderl.examples.subscriptions import Subscriptions

FIRST_SEED = 3000
WEEK_COUNT = 26
WARM_UP_WEEKS = 3
CAPS = {"call": 0.03, "discount": 0.1}
ROLES = {"episode": "customer", "deployment": "week", "terminated": "left"}


def log_weeks(business, count):
    return pl.concat([business.week() for _ in range(count)])


def update_once(business, log, **settings):
    return td.Retrainer(business.discount, **settings).update(log, ROLES | {"features": business.features})


def time_assign():
    business = Retention(10_000, FIRST_SEED)
    log = log_weeks(business, 6)
    customers = Retention(1_000_000, FIRST_SEED).customers
    timing.print_time_header("`assign`, 1 million rows of 15 columns, 5% holdout")
    with tempfile.TemporaryDirectory() as directory:
        customers.write_parquet(Path(directory, "customers.parquet"))
        for name, max_rules, limit in (("12 rules", 12, 3), ("full feature policy", None, 10)):
            policy = update_once(business, log, max_rules=max_rules, forbidden={"call": "age < 30"}).policy
            settings = {"id_column": "customer", "deployment": "W1", "holdout": 0.05}
            timing.print_time(name, timing.time_best(partial(td.assign, policy, customers, **settings)), limit)
            td.save(policy, Path(directory, "policy.json"))
            command = "assign policy.json customers.parquet --id-column customer --deployment W1 --holdout 0.05"
            timing.print_time(
                f"{name}, command", timing.time_command(f"{command} --save rows.parquet", directory), limit
            )


def compare_rules(customer_count):
    timing.print_header("True lift, 9 weeks", "Full policy", "12 rules", "Kept", "Target")
    for name, business_class in (TUNING | HELD_OUT).items():
        if not name.startswith("no effect"):
            business = business_class(customer_count, FIRST_SEED)
            log = log_weeks(business, 9)
            policies = (update_once(business, log, max_rules=max_rules).policy for max_rules in (None, 12))
            full, rules = (business.value(policy) - business.value() for policy in policies)
            kept = rules / full
            timing.print_row(
                name, f"{full:.1f}", f"{rules:.1f}", f"{kept:.0%}", timing.format_target("85%", kept >= 0.85)
            )


class TabularWorld:
    """`Subscriptions`, with the exact expected rewards of any distribution of customers."""

    def __init__(self, customer_count, seed):
        self.business = Subscriptions(customer_count, seed)
        self.discount = self.business.design.discount
        self.columns = {"state": list(self.business.design.columns)}

    def run_week(self, rows):
        return rows.join(self.business.apply_actions(rows), "customer")

    def count_entrants(self, is_first_week):
        business = self.business
        return np.bincount(business._state, is_first_week | (business._age == 0), len(business.segments))

    def advance_distribution(self, counts, policy):
        transitions, rewards = self.business.compute_dynamics()
        flows = counts[:, None] * self.business.tabulate_policy(policy)
        return np.einsum("sa,sat->t", flows, transitions), np.vdot(flows, rewards)


class FeatureWorld:
    """`Retention`, with the expected rewards on its sample of customers."""

    def __init__(self, customer_count, seed):
        self.business = Retention(customer_count, seed)
        self.discount = self.business.discount
        self.columns = {"features": self.business.features}
        self._table, starts, self._rewards, self._transitions = self.business._customer_mdps
        self._start = np.bincount(starts, minlength=len(self._table)).reshape(self._rewards.shape[:2]) / len(starts)
        self._entrant_count = 0

    def run_week(self, rows):
        choices = rows["action"].to_numpy()[:, None] == np.array(self.business.actions)
        outcomes = self.business.week(lambda _: choices.astype(float)).select("customer", "reward", "left")
        self._entrant_count = outcomes["left"].sum()
        return rows.join(outcomes, "customer")

    def count_entrants(self, is_first_week):
        if not is_first_week:
            return self._entrant_count * self._start
        distribution = self._start
        for _ in range(WARM_UP_WEEKS):
            distribution = self.advance_distribution(distribution, None)[0]
            distribution += (1 - distribution.sum()) * self._start
        return len(self.business.customers) * distribution

    def advance_distribution(self, counts, policy):
        flows = counts[..., None] * self.business.compute_probabilities(policy, self._table).reshape(
            self._rewards.shape
        )
        return np.einsum("csa,csat->ct", flows, self._transitions), np.vdot(flows, self._rewards)


def run_loop(world):
    """Return the largest excess over a cap, whether every interval held, and the last update."""
    retrainer = td.Retrainer(world.discount, max_share=CAPS)
    update = retrainer.update(log_weeks(world.business, WARM_UP_WEEKS), ROLES | world.columns)
    treated = control = total_lift = row_count = 0
    max_excess, is_covered = -1, True
    for week in range(WARM_UP_WEEKS + 1, WARM_UP_WEEKS + WEEK_COUNT + 1):
        policy = update.policy
        rows = td.assign(policy, world.business.customers, id_column="customer", deployment=week, holdout=0.05)
        actions = rows.filter(~pl.col("holdout"))["action"]
        max_excess = max(max_excess, *((actions == action).mean() - cap for action, cap in CAPS.items()))
        entrants = world.count_entrants(not row_count)
        treated, treated_reward = world.advance_distribution(treated + entrants, policy)
        control, control_reward = world.advance_distribution(control + entrants, policy.baseline)
        total_lift += treated_reward - control_reward
        row_count += len(rows)
        update = retrainer.update(world.run_week(rows))
        low, high = update.findings.holdout.lift_interval
        is_covered &= low <= total_lift / row_count <= high
    return max_excess, is_covered, update


def run_loops(name, world_class, run_count, customer_count):
    results = [run_loop(world_class(customer_count, FIRST_SEED + run)) for run in range(run_count)]
    excesses, covered, updates = zip(*results, strict=True)
    timing.print_header(
        f"{WEEK_COUNT} weeks, {name}, {customer_count:,} customers, {run_count} runs", "Result", "Target"
    )
    excess = 100 * max(excesses)
    timing.print_row(
        "Largest excess over a cap in any week", f"{excess:.2f} points", timing.format_target("1 point", excess <= 1)
    )
    coverage = np.mean(covered)
    timing.print_row(
        "Runs whose interval held in every week", f"{coverage:.0%}", timing.format_target("90%", coverage >= 0.9)
    )
    contradictions = np.mean([update.findings.holdout.contradicts for update in updates])
    timing.print_row("Runs that end with the promise contradicted", f"{contradictions:.0%}", "")


if __name__ == "__main__":
    options = {name: int(value) for name, _, value in (argument.partition("=") for argument in sys.argv) if value}
    parts = [argument for argument in sys.argv[1:] if "=" not in argument] or ["assign", "rules", "tabular", "features"]
    customer_count = options.get("customers", 20_000)
    if "assign" in parts:
        time_assign()
    if "rules" in parts:
        compare_rules(customer_count)
    if "tabular" in parts:
        run_loops("90 states", TabularWorld, options.get("runs", 20), customer_count)
    if "features" in parts:
        run_loops("14 features", FeatureWorld, options.get("runs", 2), customer_count)
