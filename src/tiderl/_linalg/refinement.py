"""Optimal values with a bound on their error, by iterative refinement.

A small Bellman residual is not a small error: the error is the residual summed over the expected number of steps.
With the advantages `A[s, a] = r[s, a] + Σ w V(s') − V(s)` of an estimate V, and its greedy policy π, any E with

    E(s) ≥ A[s, a] + Σ w E(s')  for every action a,    and    E(s) ≥ |A[s, π(s)]| + Σ w E(s')  for a = π(s)

proves `V − E ≤ V^π ≤ V* ≤ V + E`. The advantages are computed from differences of values and from
`exits[state, action]`, the probability of not continuing (the discount included), so that their rounding error, which
E covers too, does not grow with the size of the values.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import tiered_kernel
from tiderl._linalg import policy_iteration
from tiderl._linalg.bellman import EPSILON, Mdp

MAX_ROUNDS = 16
_DENSE_STATE_COUNT = 256  # up to this size, LAPACK takes milliseconds and a first run compiles no solver
_LARGE_OUTCOME_COUNT = 100_000  # below this size, three more digits take only milliseconds
_DAMPING = (1e-9, 1e-12, 1e-14)  # by round: the least exit probability of the MDP that is solved for a correction


class CertifiedValues(NamedTuple):
    """Both the optimal value of each state and its value under `actions[state]` are within `values ± errors`."""

    values: Array
    errors: Array
    actions: Array


class SolverSettings(NamedTuple):
    """The relative error to aim for, and whether policies are evaluated by dense LU factorisation."""

    tolerance: float
    is_dense: bool

    @staticmethod
    def from_mdp(mdp: Mdp) -> SolverSettings:
        is_large = len(mdp.target) > _LARGE_OUTCOME_COUNT
        return SolverSettings(2.5e-7 if is_large else 1e-10, not is_large and len(mdp.reward) <= _DENSE_STATE_COUNT)


class _GreedySummary(NamedTuple):
    """For each state: the greedy action, its advantage, its rounding error, and a bound on all advantages."""

    actions: Array
    residuals: Array
    roundings: Array
    upper_residuals: Array


class ValueEstimate:
    """An estimate of the optimal values, stored as the unevaluated sum `values + remainders`, and its advantages.

    It starts at 0. `greedy` is valid from the first `add_correction` on.
    """

    def __init__(self, mdp: Mdp, exits: Array, is_dense: bool) -> None:
        self.mdp = mdp
        self.exits = exits
        self.is_dense = is_dense
        self.min_exit = float(exits.min())
        self.values = np.zeros(len(exits))
        self.greedy = _GreedySummary(np.zeros(len(exits), np.int64), *np.zeros((3, len(exits))))
        self.round_count = 0
        self._remainders = np.empty(0)  # empty while all are 0
        self._advantages = mdp.reward

    def select_greedy(self, table: Array) -> Array:
        """Return `table[state, action]` at the greedy action of each state."""
        return table.ravel()[np.arange(0, table.size, table.shape[1]) + self.greedy.actions]

    def compute_residual(self) -> float:
        """Return the largest Bellman residual that exceeds its own rounding error."""
        residuals = np.abs(self.greedy.residuals)
        return float((residuals * (residuals > self.greedy.roundings)).max())

    def compute_advantages(self, is_rounded_up: bool) -> Array:
        """Return the advantages `[state, action]`, optionally plus their rounding errors, and update `greedy`."""
        advantages = np.empty(self.exits.shape)
        _fill_advantages(self.mdp, self.exits, self.values, self._remainders, is_rounded_up, advantages, self.greedy)
        return advantages

    def add_correction(self, correction: Array) -> None:
        """Add `correction[state]` without rounding error (Knuth's TwoSum), and update the advantages."""
        addend = correction + self._remainders if len(self._remainders) else correction
        total = self.values + addend
        if self._advantages is not self.mdp.reward:
            added = total - self.values
            self._remainders = (self.values - (total - added)) + (addend - added)
        self.values = total
        self._advantages = self.compute_advantages(False)

    def solve_correction(self, precision: float, max_residual: float, gains: Array | float = 0.0) -> Array:
        """Solve the MDP whose rewards are the advantages minus `gains[state]`: its optimum is the estimate's error.

        It is solved to `max_residual`, or to `precision` relative to the mean correction. A slight discount makes the
        value of every policy finite, and the next round removes the bias of that discount.
        """
        damping = _DAMPING[min(self.round_count, len(_DAMPING) - 1)]
        self.round_count += 1
        mdp = self.mdp
        if self._advantages is not mdp.reward:
            # The rounding error at a state with a huge value would swamp the corrections of the others.
            is_noise = np.abs(self.greedy.residuals - gains) <= self.greedy.roundings
            mdp = mdp._replace(reward=self._advantages - np.where(is_noise, self.greedy.residuals, gains)[:, None])
        if self.min_exit < damping:
            mdp = mdp._replace(weight=mdp.weight * (1 - damping))
        if self.is_dense:
            return policy_iteration.solve_dense(mdp)
        correction = np.zeros(len(self.values))
        policy_iteration.solve_sparse(mdp, correction, precision, max_residual)
        return correction


def solve_certified(
    mdp: Mdp,
    exits: Array,
    settings: SolverSettings,
    start: Array | None = None,
    guess: Array | None = None,
    reward_errors: Array | None = None,
) -> CertifiedValues:
    """Solve an MDP in which a policy that never exits has the value −∞. An error is ∞ where no bound was found.

    It aims for `settings.tolerance` relative to each value or, given a distribution `start[state]`, relative to the
    typical value if that is larger. `reward_errors[state, action]` bounds the error of the rewards themselves.
    """
    estimate = ValueEstimate(mdp, exits, settings.is_dense)
    # The residual to aim for, relative to the values. Without a discount it is a guess, which a bound may disprove.
    is_discounted = estimate.min_exit > 0 and start is not None
    precision = settings.tolerance * (estimate.min_exit if is_discounted else 1e-3)
    margin = 1 if is_discounted else 10
    if not is_discounted and not settings.is_dense and mdp.reward.max() < 0:
        estimate.round_count = 1  # costs keep a greedy policy from cycling, so less damping saves a round
    estimate.add_correction(estimate.solve_correction(precision / 2, 0) if guess is None else guess)
    for round_index in range(MAX_ROUNDS + 1):
        scale = _estimate_value_scale(estimate, start)
        residual = estimate.compute_residual()
        if residual <= margin * precision * scale or round_index == MAX_ROUNDS:
            max_errors = settings.tolerance * np.maximum(np.abs(estimate.values), scale)
            if reward_errors is not None:  # no refinement reduces the errors that exits bring in
                is_exit = estimate.select_greedy(exits) > 0
                inherited = estimate.select_greedy(reward_errors)[is_exit] / estimate.select_greedy(exits)[is_exit]
                max_errors += inherited.max(initial=0)
            errors = _bound_errors(estimate, reward_errors, max_errors, precision * scale / 4)
            if (
                (errors <= max_errors).all()
                or round_index == MAX_ROUNDS
                or (residual == 0 and precision < EPSILON**1.5)
            ):
                break
            precision *= 1e-4
        estimate.add_correction(estimate.solve_correction(0, precision * scale / 2))
    return CertifiedValues(estimate.values, errors + EPSILON * np.abs(estimate.values), estimate.greedy.actions)


def estimate_magnitude(numbers: Array) -> float:
    """Return the lowest decile of a sample of the nonzero `|numbers|`: a scale that large penalties do not raise."""
    nonzero = numbers[numbers != 0]
    sample = np.sort(np.abs(nonzero[:: 1 + len(nonzero) // 1000]))
    return float(sample[len(sample) // 10]) if len(sample) else 0.0


def _estimate_value_scale(estimate: ValueEstimate, start: Array | None) -> float:
    """Return the magnitude below which a value needs only absolute accuracy."""
    magnitudes = np.abs(estimate.values)
    reward_scale = estimate_magnitude(estimate.select_greedy(estimate.mdp.reward))
    start_scale = magnitudes.min() if start is None else magnitudes @ start
    return float(min(10 * max(estimate_magnitude(magnitudes), reward_scale), max(start_scale, 1e-12 * reward_scale)))


def _bound_errors(estimate: ValueEstimate, reward_errors: Array | None, max_errors: Array, max_slack: float) -> Array:
    """Find an E of the module's docstring within `max_errors`: a constant, a multiple of |V|, or by solving for it."""
    own_errors = np.abs(estimate.greedy.residuals) + estimate.greedy.roundings
    errors = np.full(len(own_errors), np.inf)
    if reward_errors is None and estimate.min_exit > 0:
        errors[:] = max(own_errors.max(), estimate.greedy.upper_residuals.max()) / estimate.min_exit * (1 + 4 * EPSILON)
        if (errors <= max_errors).all():
            return errors
    step_errors = estimate.compute_advantages(True)
    step_errors[np.arange(len(own_errors)), estimate.greedy.actions] = own_errors
    step_errors += 0 if reward_errors is None else reward_errors
    errors = np.minimum(errors, _bound_proportionally(estimate, step_errors))
    if (errors <= max_errors).all():
        return errors
    # An approximate solution for step_errors + slack satisfies the inequalities if its residual is below the slack.
    slack = np.maximum(own_errors, max(min(own_errors.max(), max_slack), 1e-13 * max_errors.min(), 1e-290))
    bound = ValueEstimate(estimate.mdp._replace(reward=step_errors + slack[:, None]), estimate.exits, estimate.is_dense)
    residual = np.inf
    for round_index in range(MAX_ROUNDS):
        bound.add_correction(bound.solve_correction(0, slack.min() / 2))
        if (bound.greedy.upper_residuals < slack).all():
            errors = np.minimum(errors, bound.values * (1 + 4 * EPSILON))
        previous_residual, residual = residual, bound.compute_residual()
        has_stalled = round_index >= len(_DAMPING) and not residual < previous_residual / 2
        if (errors <= max_errors).all() or residual < slack.min() / 2 or has_stalled:
            break
    return errors


def _bound_proportionally(estimate: ValueEstimate, step_errors: Array) -> Array:
    """Return the least multiple of |V| that is an E, or ∞. One exists where every step has a cost."""
    unrewarded = estimate.mdp._replace(reward=np.zeros(step_errors.shape))
    candidate = ValueEstimate(unrewarded, estimate.exits, estimate.is_dense)
    candidate.values = np.abs(estimate.values)
    decreases = -candidate.compute_advantages(True)  # at most |V(s)| − Σ w |V(s')|
    is_positive = step_errors > 0
    if (decreases[is_positive] > 0).all():
        factor = (step_errors[is_positive] / decreases[is_positive]).max(initial=0) * (1 + 1e-9)
        if (step_errors <= factor * decreases).all():
            return factor * candidate.values
    return np.full(len(step_errors), np.inf)


@tiered_kernel
def _fill_advantages(
    mdp: Mdp,
    exits: Array,
    values: Array,
    remainders: Array,
    is_rounded_up: bool,
    advantages: Array,
    greedy: _GreedySummary,
) -> None:
    """Compute `A[s, a] = r[s, a] − exits[s, a] V(s) + Σ w (V(s') − V(s))`, and bound its rounding error."""
    offsets, target, weight, reward = mdp
    actions, residuals, roundings, upper_residuals = greedy
    state_count, action_count = reward.shape
    has_remainders = len(remainders) > 0
    for state in range(state_count):
        value = values[state]
        remainder = remainders[state] if has_remainders else 0.0
        best = upper = -np.inf
        best_action = 0
        best_rounding = 0.0
        for action in range(action_count):
            row = INDEX(state * action_count + action)
            total = reward[state, action] - exits[state, action] * value
            magnitude = abs(reward[state, action]) + abs(exits[state, action] * value) + abs(remainder)
            for k in range(offsets[row], offsets[row + 1]):
                difference = values[target[k]] - value
                if has_remainders:
                    difference += remainders[target[k]] - remainder
                total += weight[k] * difference
                magnitude += abs(weight[k] * difference)
            rounding = EPSILON * (offsets[row + 1] - offsets[row] + 4) * magnitude if total > -np.inf else 0.0
            advantages[state, action] = total + rounding if is_rounded_up else total
            upper = max(upper, total + rounding)
            best_action = action if total > best else best_action
            best_rounding = rounding if total > best else best_rounding
            best = max(best, total)
        actions[state] = best_action
        residuals[state] = best
        roundings[state] = best_rounding
        upper_residuals[state] = upper
