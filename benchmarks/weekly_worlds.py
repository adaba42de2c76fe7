"""Weekly updates in worlds whose long-run truth is known: the random worlds, and businesses that respond strongly."""

from typing import NamedTuple

import numpy as np
from offline_cases import DenseMdp

import tiderl as td
from tiderl.examples.subscriptions import Business

WEEKLY = {"episode": "customer", "deployment": "week", "terminated": "left"}


class WeeklyResult(NamedTuple):
    """Lifts are shares of the baseline's value, once the world has got used to each policy."""

    lift: float
    is_covered: bool  # whether the lift's interval holds it
    width: float
    found: bool  # whether a response was reported


def check_update(update, value, baseline):
    low, high = update.lift_interval
    found = (update.to_dict()["anticipated"] or {}).get("found", False)
    return WeeklyResult(
        (value - baseline) / abs(baseline),
        low - 1e-9 <= value - baseline <= high + 1e-9,
        (high - low) / abs(baseline),
        found,
    )


def run_in_world(world, solver, seed, weeks=30, episodes=2000, season=0.0):
    """From the uniform policy. `season` is the size of a wave in all rewards, which is no response."""
    retrainer = td.Retrainer(world.model.discount, solver=solver)
    policy = "uniform"
    model = world.limit_model(policy)
    baseline = td.evaluate(model, policy)
    for week in range(weeks):
        log = td.rollout(model, policy, episodes=episodes, seed=1000 * seed + week, horizon=40).log
        wave = season * np.sin(week / 4 + seed)
        update = retrainer.update(
            log.with_columns(episode=log["episode"] + episodes * week, reward=log["reward"] + wave)
        )
        policy = update.policy.fitted(model)
        model = world.step(model, policy)
        yield check_update(update, world.performative_value(policy), baseline)


def compute_equilibrium_shares(design, policy):
    """The shares of the actions, once both the customers and their habits have settled."""
    adapted_shares = design.initial_distribution @ policy
    for _ in range(100):
        staying = np.einsum("sa,sat->st", policy, design.compute_dynamics(adapted_shares)[0])
        customers = np.linalg.solve(np.eye(len(staying)) - 0.9999 * staying.T, design.initial_distribution)
        move = customers @ policy / customers.sum() - adapted_shares
        adapted_shares = adapted_shares + 0.8 * move
        if np.abs(move).max() < 1e-5:
            break
    return adapted_shares


def amplify_response(design, strength):
    """The same business under its rule, whose response to any other policy is so many times as strong."""
    baseline = compute_equilibrium_shares(design, design.baseline)
    return design._replace(
        compute_dynamics=lambda adapted_shares: design.compute_dynamics(
            baseline + strength * (adapted_shares - baseline)
        )
    )


def run_in_business(design, solver, seed, weeks=30, customers=50_000):
    business = Business(design, customers, seed)
    retrainer = td.Retrainer(design.discount, solver=solver)
    columns = {"state": list(design.columns), **WEEKLY}
    retrainer.update(business.week(), columns)  # completes no transition yet
    for _ in range(weeks):
        update = retrainer.update(business.week(retrainer.policy), columns)
        start = business.start_counts / business.start_counts.sum()
        values = [
            DenseMdp(
                *design.compute_dynamics(compute_equilibrium_shares(design, policy)), start, design.discount
            ).compute_value(policy)
            for policy in (business.tabulate_policy(update.policy), design.baseline)
        ]
        yield check_update(update, *values)
