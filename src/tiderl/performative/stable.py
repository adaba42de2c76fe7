"""Find a stable point: an occupancy that is the best response to the limit model of its own policy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base import plotting
from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import ConvergenceError, require_number, unwrap_interrupts
from tiderl._base.layout import format_columns
from tiderl._base.results import Result
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.exact.mdp import compute_policy_occupancy
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.best_response import require_visible
from tiderl.performative.equilibrium.advantages import MAX_ERROR, AdvantageMap
from tiderl.performative.equilibrium.policy_search import find_stable_policy
from tiderl.performative.equilibrium.regularized import FixedPointSearch
from tiderl.performative.regularization import compute_regularization_cost
from tiderl.performative.world import World

_PLOTTED_STATES = 12


@dataclass(frozen=True, eq=False, repr=False)
class StablePoint(Result):
    """A fixed point of retraining.

    Attributes:
        occupancy: `[s, a]`, before exploration is mixed in.
        policy: The deployed policy, with exploration.
        model: The limit model of that policy.
        value: The exact value of that policy in that model.
        residual: With regularization, the distance that one more best response would move the occupancy. Without it,
            the largest advantage of any action in any state, relative to the scale of the rewards.
        iterations: The number of limit models that the search computed.
        regularization: λ, or 0.
    """

    occupancy: Array
    policy: TablePolicy
    model: Model
    value: float
    residual: float
    iterations: int
    regularization: float

    @cached_property
    def suboptimality(self) -> float:
        """What the optimal policy of `model` earns above `occupancy`: the cost of the regularization, if any."""
        return compute_regularization_cost(self.model.mdp, self.model.initial, self.model.discount, self.occupancy)

    def __repr__(self) -> str:
        value_name = "cost" if self.model.costs else "value"
        return f"StablePoint({value_name} {self.value:.6g}, residual {self.residual:.1e}, {self.iterations} iterations)"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"suboptimality": self.suboptimality}

    def summary(self) -> str:
        metrics = format_columns(
            (f"{'cost' if self.model.costs else 'value'} in its own limit model", self.value),
            ("regularization", self.regularization or "none"),
            ("gain from replanning", f"{self.suboptimality:.2g}"),
            ("residual", f"{self.residual:.1e}"),
        )
        return f"{self.policy.text()}\n\n{metrics}"

    def plot(self, axes: Axes | None = None) -> Axes:
        """Plot the occupancy of the most visited states, by action."""
        axes = plotting.get_axes(axes)
        visits = self.occupancy.sum(axis=1)
        states = np.argsort(-visits, kind="stable")[: min(_PLOTTED_STATES, np.count_nonzero(visits > 1e-9))]
        flow = visits[states, None] * self.policy.table[0][states]
        actions = np.argsort(-flow.sum(axis=0), kind="stable")[: np.count_nonzero(flow.any(axis=0))]
        plotted = np.sort(actions[: len(plotting.COLORS)])
        parts = [(self.model.actions[action], flow[:, action]) for action in plotted]
        if len(actions) > len(plotted):
            parts.append(("others", np.delete(flow, plotted, axis=1).sum(axis=1)))
        left = np.zeros(len(states))
        bars = []
        for (_, widths), color in zip(parts, [*plotting.COLORS, "0.7"], strict=False):
            bars.append(axes.barh(range(len(states)), widths, left=left, color=color, edgecolor="white"))
            left = left + widths
        names = [plotting.truncate_label(name, 20) for name, _ in parts]
        axes.legend(bars, names, title="action", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        axes.set_yticks(range(len(states)), [plotting.truncate_label(self.model.states[state], 30) for state in states])
        axes.set(xlabel="discounted visits", ylabel="state", ylim=(len(states) - 0.5, -0.5))
        return plotting.finalize_axes(axes)


@unwrap_interrupts()
def stable_point(
    world: World, regularization: float = 0.0, exploration: float = 0.0, guess: Array | None = None
) -> StablePoint:
    """Find a policy that is optimal in its own limit model (equation 5 of Rank et al., 2024).

    It may be a mixed policy, and it is also found where retraining oscillates.

    Args:
        world: A world whose state is visible.
        regularization: As in `best_response`. The default gives the equilibrium itself, in any unit of reward.
        exploration: The weight of the uniform policy in the deployed one.
        guess: An occupancy to start from. Where a world has several stable points, it decides which one is found.

    Raises:
        ConvergenceError: If no stable point is found. A world whose response is discontinuous may have none.

    Examples:
        >>> from tiderl import Model, World
        >>> lanes = Model.from_arrays([[[1], [1]]], [[0.5, 0.0]], discount=0)
        >>> world = World(lanes, lambda model, policy: model.replace(rewards=[0.5, 0] - policy.probabilities[0]))
        >>> stable_point(world).occupancy.round(6)
        array([[0.75, 0.25]])
        >>> stable_point(world, regularization=1).occupancy.round(6)
        array([[0.625, 0.375]])
    """
    require_visible(world.model, "a stable point")
    require_number("regularization", regularization)
    require_number("exploration", exploration, 0, 1)
    shape = world.model.mdp.reward.shape
    guess = np.zeros(shape) if guess is None else convert_to_floats("guess", guess, shape)
    if not regularization:
        return _find_equilibrium(world, float(exploration), guess)
    search = FixedPointSearch(world, regularization, float(exploration))
    occupancy = search.find_occupancy(guess)
    policy = search.to_policy(occupancy)
    value = evaluate_policy(search.model, policy)
    return StablePoint(occupancy, policy, search.model, value, search.residual, search.iterations, regularization)


def _find_equilibrium(world: World, exploration: float, guess: Array) -> StablePoint:
    advantage_map = AdvantageMap(world, 0.0, exploration)
    table, error = find_stable_policy(advantage_map, guess)
    if error > MAX_ERROR:
        raise ConvergenceError(
            f"no stable point was found: an action still has an advantage of {error * advantage_map.scale:.2g}. "
            "A response that is discontinuous in the policy may have none. Try a regularization above 0."
        )
    residual = max(float(advantage_map.compute_advantages(table).max()), 0.0)
    model = advantage_map.model
    policy = advantage_map.add_exploration(table)
    occupancy = compute_policy_occupancy(model.mdp, table, model.initial)
    return StablePoint(occupancy, policy, model, evaluate_policy(model, policy), residual, advantage_map.calls, 0.0)
