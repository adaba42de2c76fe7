"""The optimal long-run average reward, or gain, of a multichain MDP. A Markov chain is the case of one action.

For any relative values h, the optimal gain of an end component lies between the least and the greatest of
`max_a (r + P h − h)` over its states, and the greedy policy attains the least (Odoni, 1969; Puterman, 1994, 8.5.5).
"""

from functools import cached_property
from typing import Any

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg.bellman import Mdp, compute_action_values, select_states
from tiderl._linalg.components import find_active_states, find_components, find_end_components, restrict_actions
from tiderl._linalg.policy_iteration import iterate_relative_values
from tiderl._linalg.refinement import (
    MAX_ROUNDS,
    CertifiedValues,
    SolverSettings,
    ValueEstimate,
    estimate_magnitude,
)
from tiderl._linalg.topological import solve_topologically
from tiderl.core.exact.end_components import QuotientMdp


class AverageRewardSolver:
    """Solves one MDP for any rewards, and analyses its graph only once.

    `mdp` is undiscounted, and `exits[state, action]` is the probability that the episode ends. From then on the
    reward is 0.
    """

    def __init__(self, mdp: Mdp, exits: Array) -> None:
        self._mdp = mdp
        self._exits = exits

    @cached_property
    def end_components(self) -> tuple[Array, Array]:
        """The mask `[state, action]` of the actions that stay in an end component, and the labels `[state]`."""
        is_continuing = (self._mdp.reward > -np.inf) & (self._exits == 0)
        return find_end_components(self._mdp, is_continuing, find_components(self._mdp))

    def solve_gains(self, reward: Array, guess: Array | None = None) -> tuple[CertifiedValues, Array]:
        """Return the optimal gains for `reward[state, action]`, and relative values `[state]`, like `guess`."""
        mdp = self._mdp._replace(reward=reward)
        settings = SolverSettings.from_mdp(mdp)
        guess = np.zeros(len(reward)) if guess is None else guess.copy()
        # The bounds hold for any model without exits, so one that mixes quickly needs no graph analysis.
        if not self._exits.any() and (
            (not settings.is_dense and iterate_relative_values(mdp, guess, settings.tolerance))
            or np.ptp(self.end_components[1][find_active_states(self.end_components[0])]) == 0
        ):
            solution, guess = _solve_communicating(mdp, np.zeros(len(reward), np.int64), guess)
            if solution.errors[0] <= settings.tolerance * abs(solution.values[0]):
                return solution, guess  # otherwise the rounding errors of transient states may be the cause
        is_internal, labels = self.end_components
        own, relative_values = solve_end_components(mdp, is_internal, labels, guess)
        # The gain is the total reward of the problem in which only staying in an end component pays, and pays its gain.
        unrewarded = mdp._replace(reward=np.where(reward > -np.inf, 0.0, -np.inf))
        quotient = QuotientMdp(unrewarded, self._exits, is_internal, labels, own.values)
        stay_errors = np.where(quotient.is_stay, own.errors[:, None], 0.0)
        gains, errors, actions = solve_topologically(
            quotient.mdp, quotient.exits, find_components(quotient.mdp), stay_errors
        )
        actions, is_staying = quotient.expand_actions(actions, own.actions)
        optimum = CertifiedValues(gains[quotient.heads], errors[quotient.heads], actions)
        # Within an end component whose own gain is as good, tied actions could form a cycle that loses nothing.
        is_fixed = is_staying | (
            find_active_states(is_internal) & (own.values + own.errors >= optimum.values - optimum.errors)
        )
        return self._improve_transient(mdp, optimum, is_staying, is_fixed, relative_values)

    def _improve_transient(
        self, mdp: Mdp, optimum: CertifiedValues, is_staying: Array, is_fixed: Array, relative_values: Array
    ) -> tuple[CertifiedValues, Array]:
        """Except at `is_fixed[state]`, take the gain-optimal action that earns the most before the long run begins.

        This solves the second optimality equation, `g + h = max (r + P h)` over the actions with `P g = g`.
        """
        gains, errors, actions = optimum
        if is_staying.all():
            return optimum, relative_values
        is_chosen = np.arange(mdp.reward.shape[1]) == actions[:, None]
        unrewarded = mdp._replace(reward=np.where(mdp.reward > -np.inf, 0.0, -np.inf))
        is_tied = compute_action_values(unrewarded, gains) >= (gains - 2 * errors - 1e-14 * np.abs(gains))[:, None]
        mask = is_chosen | (is_tied & ~is_fixed[:, None])
        bias = self._solve_until_staying(mdp, mask, mdp.reward - gains[:, None], is_staying, relative_values)
        actions = np.where(is_staying, actions, bias.actions)
        if not np.array_equal(actions, optimum.actions):
            # Losses within the tolerance of a tie could add up, so the new policy's gain gets its own bound.
            is_chosen = np.arange(mdp.reward.shape[1]) == actions[:, None]
            check = self._solve_until_staying(mdp, is_chosen, unrewarded.reward, is_staying, gains, errors)
            errors = np.maximum(errors, np.abs(check.values - gains) + check.errors)
        return CertifiedValues(gains, errors, actions), bias.values

    def _solve_until_staying(
        self, mdp: Mdp, mask: Array, reward: Array, is_staying: Array, final_values: Array, final_errors: Any = 0.0
    ) -> CertifiedValues:
        """Maximise the total `reward` within `mask`, where a state of `is_staying` exits with its final value."""
        is_final = mask & is_staying[:, None]
        transient = restrict_actions(mdp._replace(reward=reward), mask & ~is_final)
        transient.reward[is_final] = final_values[is_staying]
        reward_errors = np.where(is_final, np.reshape(final_errors, (-1, 1)), 0.0)
        return solve_topologically(transient, self._exits + is_final, find_components(transient), reward_errors)


def solve_end_components(
    mdp: Mdp, is_internal: Array, labels: Array, guess: Array | None = None
) -> tuple[CertifiedValues, Array]:
    """Return the best gain of staying in each end component, and relative values. Both are 0 at other states."""
    states = np.flatnonzero(find_active_states(is_internal))
    gains = CertifiedValues(np.zeros(len(labels)), np.zeros(len(labels)), np.zeros(len(labels), np.int64))
    relative_values = np.zeros(len(labels))
    if len(states):
        inner = select_states(restrict_actions(mdp, is_internal), states)
        groups = np.unique(labels[states], return_inverse=True)[1]
        solution, relative_values[states] = _solve_communicating(
            inner, groups, None if guess is None else guess[states]
        )
        for whole, part in zip(gains, solution, strict=True):
            whole[states] = part
    return gains, relative_values


def _solve_communicating(mdp: Mdp, groups: Array, guess: Array | None) -> tuple[CertifiedValues, Array]:
    """Solve `g + h = max_a (r + P h)` where the gain g is constant within each of the closed `groups[state]`.

    Each round corrects h by a problem with a discount near 1, which has a solution for periodic and multichain policies
    too. The relative values h have mean 0 in each group.
    """
    settings = SolverSettings.from_mdp(mdp)
    estimate = ValueEstimate(mdp, np.zeros(mdp.reward.shape), settings.is_dense)
    estimate.add_correction(np.zeros(len(groups)) if guess is None else guess)
    sizes = np.bincount(groups)
    for round_index in range(MAX_ROUNDS + 1):
        actions, residuals, roundings, upper_residuals = estimate.greedy
        lower = np.full(len(sizes), np.inf)
        upper = np.full(len(sizes), -np.inf)
        np.minimum.at(lower, groups, residuals - roundings)
        np.maximum.at(upper, groups, upper_residuals)
        gains = (np.bincount(groups, residuals) / sizes).clip(lower, upper)
        errors = np.maximum(upper - gains, gains - lower)
        reward_scale = estimate_magnitude(estimate.select_greedy(mdp.reward))
        max_errors = settings.tolerance * np.maximum(np.abs(gains), 1e-3 * reward_scale)
        if (errors <= np.maximum(max_errors, 4 * roundings.max())).all() or round_index == MAX_ROUNDS:
            break
        correction = estimate.solve_correction(0, max_errors.min() / 2, gains[groups])
        estimate.add_correction(correction - (np.bincount(groups, correction) / sizes)[groups])
    return CertifiedValues(gains[groups], errors[groups], actions), estimate.values
