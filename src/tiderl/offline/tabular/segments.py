"""The evidence state by state: where the policy changes most, and where the best action is still uncertain."""

from typing import Any

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.random_streams import create_generator
from tiderl.core.model.spaces import Spaces
from tiderl.offline.estimates import ScalarEstimate
from tiderl.offline.presentation.findings import SegmentChange
from tiderl.offline.tabular.learner import TabularLearner
from tiderl.offline.tabular.shrinkage import estimate_noise

_MIN_CHANGE = 0.005  # of a state's probabilities
_MAX_LISTED_CHANGES = 100
_DRAW_COUNT = 24
_SETTLED_PROBABILITY = 0.05  # that another action beats the best one
_MAX_DATA_FACTOR = 1e4


def summarize_segments(learner: TabularLearner, policy: Array, spaces: Spaces) -> dict[str, Any]:
    """Return the fields of `Findings` that describe single states. Their intervals are posterior ones."""
    occupancy = learner.baseline_values.state_occupancy
    traffic = occupancy / occupancy.sum()
    visits = learner.empirical.visits
    change = policy - learner.baseline
    moved = change.clip(0).sum(axis=1)
    changed = np.argsort(-(traffic + 1e-9) * moved, kind="stable")
    changed = changed[moved[changed] >= _MIN_CHANGE]
    values = learner.fit.model.compute_values(policy)
    noise = estimate_noise(visits, learner.empirical.compute_target_moments(values), learner.settings)[0]
    variances = noise / np.maximum(visits, 1)

    states = changed[:_MAX_LISTED_CHANGES]
    actions = np.stack([change[states].argmin(axis=1), change[states].argmax(axis=1)], axis=1)
    changes = [
        SegmentChange(
            state=spaces.observations[state],
            traffic=float(traffic[state]),
            less=spaces.actions[less],
            more=spaces.actions[more],
            before=float(learner.baseline[state, more]),
            after=float(policy[state, more]),
            gain=gain.mean,
            gain_interval=gain.interval,
            steps=(round(visits[state, less]), round(visits[state, more])),
        )
        for state, (less, more), gain in zip(
            states, actions, _estimate_gains(learner, policy, variances, states, actions), strict=True
        )
    ]
    is_unsettled, data_factor = _find_unsettled_states(learner, variances, traffic)
    return {
        "columns": ", ".join(spaces.columns) or "segment",
        "moved": float(traffic @ moved),
        "changed_segments": len(changed),
        "changes": changes,
        "unsettled_segments": int(is_unsettled.sum()),
        "unsettled_traffic": float(traffic[is_unsettled].sum()),
        "data_factor": data_factor,
        "varied": bool((np.count_nonzero(visits, axis=1) > 1).any()),
    }


def _estimate_gains(
    learner: TabularLearner, policy: Array, variances: Array, states: Array, actions: Array
) -> list[ScalarEstimate]:
    """Q(s, more) − Q(s, less) for `actions[i] = (less, more)`. The error of V(s') is simulated."""
    posterior = learner.fit.posterior
    pairs = (states[:, None], actions)
    chain, _ = learner.fit.model.build_chain(policy)
    shocks = np.sqrt((policy**2 * variances).sum(axis=1)) * create_generator(0).normal(size=(_DRAW_COUNT, len(policy)))
    draws = [np.diff(learner.empirical.compute_next_values(chain.solve_values(shock))[pairs]) for shock in shocks]
    own_variances = np.maximum(posterior.std**2, posterior.own_weight * variances)[pairs].sum(axis=1)
    errors = np.sqrt(own_variances + np.square(draws).mean(axis=0)[:, 0])
    return list(map(ScalarEstimate, np.diff(posterior.mean[pairs])[:, 0].tolist(), errors.tolist(), strict=True))


def _find_unsettled_states(learner: TabularLearner, variances: Array, traffic: Array) -> tuple[Array, float | None]:
    """Where the best action is uncertain, and the multiple of the data that would settle half of that traffic."""
    posterior = learner.fit.posterior
    rivals = learner.rival_probabilities
    is_unsettled = ((rivals > _SETTLED_PROBABILITY).sum(axis=1) > 1) & learner.empirical.visits.any(axis=1)
    is_unsettled &= posterior.std.max(axis=1) > 1e-8 * np.abs(posterior.mean).max()  # or the actions are exactly tied
    if not is_unsettled.any():
        return is_unsettled, None
    best_two = np.argsort(-rivals, axis=1)[:, :2]
    means, stds, variances = (
        np.take_along_axis(table, best_two, axis=1)[is_unsettled]
        for table in (posterior.mean, posterior.std, variances)
    )
    squared_gaps = np.diff(means)[:, 0] ** 2 + (stds**2).sum(axis=1)
    factors = np.maximum(1.645**2 * variances.sum(axis=1) / squared_gaps, 1.5)
    factor = float(np.quantile(factors, 0.5, weights=traffic[is_unsettled] + 1e-12, method="inverted_cdf"))
    return is_unsettled, factor if factor < _MAX_DATA_FACTOR else None
