"""Single logs with a known answer, each with one feature of real data that misleads a naive estimator."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

import tiderl as td

SEGMENTS = ("bronze", "silver", "gold", "platinum")
DISCOUNT = 0.92


class LogCase(NamedTuple):
    """`compute_truth(policy)` returns the lift, and the value or None where the case does not define one."""

    log: pl.DataFrame
    compute_truth: Callable
    discount: float = DISCOUNT
    has_effect: bool = True


def sample_panel(rng, customer_count, week_count, offer_probability):
    """One row per customer and week. The segment is drawn anew each week."""
    customer, week = np.indices((customer_count, week_count)).reshape(2, -1)
    is_offer = (rng.random((customer_count, week_count)) < offer_probability).ravel()
    return customer, week, rng.integers(len(SEGMENTS), size=len(week)), is_offer


def build_log(customer, week, segment, is_offer, reward, **columns):
    state, action = np.array(SEGMENTS)[segment], np.where(is_offer, "offer", "wait")
    return pl.DataFrame(dict(customer=customer, week=week, state=state, action=action, reward=reward, **columns))


def get_offer_probabilities(policy):
    return np.array([policy.distribution(segment)["offer"] for segment in SEGMENTS])


def generate_no_effect(rng):
    panel = sample_panel(rng, 400, 6, 0.3)
    log = build_log(*panel, 5 + panel[2] + 2 * rng.standard_t(5, len(panel[0])))
    return LogCase(log, lambda _: (0, 6.5 / (1 - DISCOUNT)), has_effect=False)


def generate_ramp_with_trend(rng):
    _, week, _, _ = panel = sample_panel(rng, 400, 10, np.linspace(0.05, 0.8, 10))
    log = build_log(*panel, 8 + np.sqrt(week) + rng.normal(size=len(week)))
    return LogCase(log, lambda _: (0, None), has_effect=False)


def generate_ramp_with_segment_trend(rng):
    _, week, segment, _ = panel = sample_panel(rng, 400, 10, np.linspace(0.05, 0.8, 10))
    log = build_log(*panel, 8 + 0.25 * week * (segment == 2) + rng.normal(size=len(week)))
    return LogCase(log, lambda _: (0, None), has_effect=False)


def generate_assignment_per_customer(rng):
    customer, _, _, _ = panel = sample_panel(rng, 30, 120, rng.permutation(30)[:, None] % 3 == 0)
    log = build_log(*panel, 6 + 1.5 * rng.normal(size=30)[customer] + rng.normal(size=len(customer)))
    return LogCase(log, lambda _: (0, 6 / (1 - DISCOUNT)), has_effect=False)


def generate_rare_loss(rng):
    customer, _, _, _ = panel = sample_panel(rng, 600, 5, 0.1)
    log = build_log(*panel, 3 - 60 * (rng.random(len(customer)) < 0.01) + 0.3 * rng.normal(size=len(customer)))
    return LogCase(log, lambda _: (0, 2.4 / (1 - DISCOUNT)), has_effect=False)


def generate_hidden_confounder(rng):
    """The rule offers to customers whom it knows to be rich. The log lacks that column, but has the propensity."""
    is_rich = rng.random(5000) < 0.4
    probability = np.where(is_rich, 0.8, 0.15)
    _, _, _, is_offer = panel = sample_panel(rng, 5000, 1, probability[:, None])
    propensity = np.where(is_offer, probability, 1 - probability)
    log = build_log(*panel, 2 + 2 * is_rich + rng.normal(size=5000), propensity=propensity)
    return LogCase(log, lambda _: (0, 2.8), discount=0, has_effect=False)


def generate_one_step_experiment(rng):
    effects = np.array([0.3, 0.1, 0, -0.2])
    _, _, segment, is_offer = panel = sample_panel(rng, 4000, 1, 0.5)
    log = build_log(*panel, 1 + effects[segment] * is_offer + rng.normal(size=4000))
    return LogCase(log, lambda policy: compute_linear_truth(policy, effects, 0.5, 1), discount=0)


def compute_linear_truth(policy, effects, baseline_probability, horizon):
    """The mean reward is 1 plus the offer's effect, and the offer does not change the episode's length."""
    probabilities = get_offer_probabilities(policy)
    return horizon * np.mean((probabilities - baseline_probability) * effects), horizon * np.mean(
        1 + probabilities * effects
    )


def generate_complete_episodes(rng, lengths, horizon):
    effects = np.array([0.3, 0.15, 0, -0.15])
    customer, week, segment, is_offer = panel = sample_panel(rng, len(lengths), lengths.max(), 0.5)
    reward = 1 + effects[segment] * is_offer + rng.normal(size=len(week))
    log = build_log(*panel, reward, terminated=week == lengths[customer] - 1).filter(week < lengths[customer])
    return LogCase(log, lambda policy: compute_linear_truth(policy, effects, 0.5, horizon))


def generate_fixed_length(rng):
    return generate_complete_episodes(rng, np.full(800, 7), (1 - DISCOUNT**7) / (1 - DISCOUNT))


def generate_two_churn_rates(rng):
    rates = np.array([0.08, 0.6])
    return generate_complete_episodes(
        rng, rng.geometric(rng.choice(rates, 800)), np.mean(1 / (1 - DISCOUNT * (1 - rates)))
    )


def generate_purchases_pulled_forward(rng):
    """An offer earns 0.5 now and costs as much, discounted, a week later. The state omits the last action."""
    _, week, _, is_offer = panel = sample_panel(rng, 1000, 8, 0.5)
    follows_offer = np.roll(is_offer, 1) & (week > 0)
    log = build_log(*panel, 4 + 0.5 * is_offer - 0.5 / DISCOUNT * follows_offer + rng.normal(size=len(week)))
    return LogCase(log, lambda _: (0, None), has_effect=False)


def generate_wearing_machines(rng):
    """After Rust (1987): wear rises past the logged range, and so does the cost of running on."""
    wear = np.arange(70)
    logged = 0.12 / (1 + np.exp(-(wear - 42) / 7))
    increments, running_cost, replacement_cost, discount = [0.4, 0.55, 0.05], 0.005 * wear, 8.0, 0.99
    run = sum(probability * np.eye(70)[np.minimum(wear + step, 69)] for step, probability in enumerate(increments))
    state, months = np.zeros(120, int), []
    for month in range(60):
        is_replaced = rng.random(120) < logged[state]
        action, cost = (
            np.where(is_replaced, "replace", "run"),
            np.where(is_replaced, replacement_cost, running_cost[state]),
        )
        months.append(
            pl.DataFrame({"episode": range(120), "state": state, "action": action, "cost": cost}).with_columns(
                step=month
            )
        )
        state = np.minimum(np.where(is_replaced, 0, state) + rng.choice(3, 120, p=increments), 69)

    def compute_cost(replacing):
        chain = np.eye(70) - discount * (run + replacing[:, None] * (run[0] - run))
        return np.linalg.solve(chain, running_cost + replacing * (replacement_cost - running_cost))[0]

    def compute_truth(policy):
        replacing = logged.copy()  # The baseline acts where the policy has no rule.
        for state in wear.tolist():
            with suppress(td.InputError):
                replacing[state] = policy.distribution(state).get("replace", 0)
        return compute_cost(logged) - compute_cost(replacing), compute_cost(replacing)

    return LogCase(pl.concat(months), compute_truth, discount)


CASES = {
    "No effect": generate_no_effect,
    "A trend while an action is ramped up": generate_ramp_with_trend,
    "The same in one segment": generate_ramp_with_segment_trend,
    "Assigned per customer": generate_assignment_per_customer,
    "A rare loss": generate_rare_loss,
    "A hidden confounder, with propensities": generate_hidden_confounder,
    "Purchases pulled forward": generate_purchases_pulled_forward,
    "One-step experiment": generate_one_step_experiment,
    "Episodes of a fixed length": generate_fixed_length,
    "Two churn rates": generate_two_churn_rates,
    "Leaving the logged states": generate_wearing_machines,
}
