"""The value of a learnt policy: exact where that is affordable, and otherwise simulated."""

from typing import NamedTuple

import numpy as np

from tiderl._base.intervals import MeanEstimate
from tiderl._jit.random_streams import create_generator
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.policy import Policy
from tiderl.periodic.upper_bound import compute_quick_bound
from tiderl.simulation.steps import Environment
lazy from tiderl.simulation.trajectories import get_max_steps, run_episodes

_MAX_EXACT_CHAIN_SIZE = 2e7  # transitions, which take some seconds to evaluate at discount 0.95
_MAX_EPISODES = 2000
_MAX_SIMULATED_STEPS = 4_000_000


class ValueReport(NamedTuple):
    """A policy's value, in the subject's own sign.

    Attributes:
        value: Exact, simulated or estimated.
        interval: The 95% confidence interval of a simulated value.
        upper_bound: On a model, a bound on the value of every policy.
        costs: Whether the values are costs.
        estimated: Whether the value comes from a log, or from a model that was fitted to one.
    """

    value: float
    interval: tuple[float, float] | None = None
    upper_bound: float | None = None
    costs: bool = False
    estimated: bool = False

    @staticmethod
    def from_policy(subject: Model | Environment, policy: Policy, seed: int, bound: float | None = None) -> ValueReport:
        """On a model, `bound` defaults to the fast informed bound."""
        random = create_generator(seed, 2)
        if not isinstance(subject, Model):
            mean, low, high = subject.estimate_value(policy, random)
            return ValueReport(mean, (low, high))
        bound = compute_quick_bound(subject) if bound is None else bound
        # The iterations of a Krylov solver grow with the square root of the effective horizon.
        slowdown = max(0.05 / (1 - subject.discount), 1) ** 0.5 if subject.criterion.is_infinite_discounted else 1
        if slowdown * estimate_chain_size(subject, policy) <= _MAX_EXACT_CHAIN_SIZE:
            return ValueReport(evaluate_policy(subject, policy), None, bound, subject.costs, subject.estimated)
        mean, low, high = _simulate_value(subject, policy, random)
        return ValueReport(mean, (low, high), bound, subject.costs, subject.estimated)

    @property
    def _noun(self) -> str:
        return "cost" if self.costs else "value"

    def format_brief(self) -> str:
        text = f"{self._noun} {self.value:.6g}"
        if self.interval is not None:
            text += f" (simulated: {self.interval[0]:.4g} to {self.interval[1]:.4g})"
        return text if self.upper_bound is None else f"{text}, bound {self.upper_bound:.6g}"

    def format_sentence(self) -> str:
        text = f"The {'estimated' if self.estimated else 'exact'} {self._noun} is {self.value:.6g}."
        if self.interval is not None:
            low, high = self.interval
            text = f"The simulated {self._noun} is {self.value:.6g}, with a 95% interval from {low:.6g} to {high:.6g}."
        if self.upper_bound is None:
            return text
        direction = "below" if self.costs else "above"
        gap = abs(self.upper_bound - self.value)
        return f"{text} No policy of any kind gets {direction} {self.upper_bound:.6g}, {gap:.3g} away."


def estimate_chain_size(model: Model, policy: Policy) -> float:
    """Return the approximate number of transitions in a graph policy's chain on (node, state), and 0 for a table."""
    node_count = policy.nodes if isinstance(policy, GraphPolicy) else 0
    return node_count * len(model.table.target) / len(model.actions)


def _simulate_value(model: Model, policy: Policy, random: np.random.Generator) -> MeanEstimate:
    criterion = model.criterion
    episodes = _MAX_EPISODES
    if not criterion.is_undiscounted_total:
        episodes = int(np.clip(_MAX_SIMULATED_STEPS // get_max_steps(criterion), 2, _MAX_EPISODES))
    steps = run_episodes(model, policy.fitted(model), episodes, random)
    return MeanEstimate.from_samples(model.signed(steps.compute_returns(model.discount)))
