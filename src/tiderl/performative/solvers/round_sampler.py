"""Sample a round's data for a solver that observes the state, and compute the exact metrics that the run reports."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg import direct
from tiderl.core.exact import mdp
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.learner import RunConfig, TrainingData
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.planning.mdp.discounted import solve_discounted
from tiderl.planning.mdp.optimum import compute_fully_observed_value
from tiderl.simulation.episodes import EpisodeSampler, resolve_episode_length


class RoundSampler:
    """Collects independent samples, episodes or the exact model, according to `config`."""

    def __init__(self, config: RunConfig, assumes_no_termination: bool = False) -> None:
        model = config.model
        self.config = config
        self.assumes_no_termination = assumes_no_termination
        self.horizon = resolve_episode_length(model, config.horizon)
        self.memory = Memory.latest(model)
        self.allowed = model.allowed[None]
        self.sampler = EpisodeSampler(config.random)
        self.values = np.zeros(len(model.states))
        self.optimal_values = np.zeros(len(model.states))

    def collect_data(self, model: Model, policy: TablePolicy, sample_factor: float) -> TrainingData:
        probabilities = policy.table[0]
        if self.config.samples:
            return self._sample_independently(model, probabilities, max(1, round(sample_factor * self.config.samples)))
        if not self.config.episodes:
            return TrainingData(model.table)
        counts, visits, steps, mean_return = self.sampler.sample_counts(
            model, probabilities, self.config.episodes, self.horizon
        )
        return TrainingData(
            model.table.with_weight(counts),
            steps,
            self._get_behavior_occupancy(model, probabilities, visits),
            mean_return,
        )

    def get_start_distribution(self, model: Model) -> Array:
        return model.initial

    def evaluate_policy(self, model: Model, policy: TablePolicy) -> tuple[float, float]:
        """Return the exact value of `policy` in `model`, as a reward, and its suboptimality."""
        if model.horizon is not None:
            value = model.signed(evaluate_policy(model, policy))
            return value, max(model.signed(compute_fully_observed_value(model)) - value, 0.0)
        mdp_view = model.mdp
        if len(self.values) <= direct.DIRECT_SIZE:
            direct.solve_small_mdp(mdp_view, policy.table[0], self.values, self.optimal_values)
        else:
            mdp.compute_policy_value(mdp_view, policy.table[0], model.initial, self.values)
            solve_discounted(mdp_view, self.optimal_values)
        value = model.initial.dot(self.values)
        return value, max(model.initial.dot(self.optimal_values) - value, 0.0)

    def _get_behavior_occupancy(self, model: Model, probabilities: Array, estimated_occupancy: Array) -> Array:
        if self.config.exact_behavior:
            return mdp.compute_policy_occupancy(model.mdp, probabilities, model.initial)
        return (
            estimated_occupancy * (1 / (1 - model.discount) / estimated_occupancy.sum())
            if self.assumes_no_termination
            else estimated_occupancy
        )

    def _sample_independently(self, model: Model, probabilities: Array, sample_count: int) -> TrainingData:
        outcomes = model.table
        occupancy = mdp.compute_policy_occupancy(model.mdp, probabilities, model.initial)
        distribution = table.scale_rows(outcomes.offsets, outcomes.weight, occupancy.ravel())
        counts = self.config.random.multinomial(sample_count, distribution / distribution.sum()).astype(float)
        visits = table.sum_rows(outcomes.offsets, counts).reshape(occupancy.shape)
        # A non-terminal sample has a successor with probability γ, which determines the total occupancy.
        mass = 1 / (1 - model.discount * (1 - counts @ outcomes.ends / sample_count))
        behavior = self._get_behavior_occupancy(model, probabilities, visits * (mass / sample_count))
        return TrainingData(
            outcomes.with_weight(counts), sample_count, behavior, float(counts @ outcomes.reward * mass / sample_count)
        )
