"""The update by an `OccupancySolver`: the schedule and the solver step of the simulated loop, applied to logs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.recency import compute_recency_weight
from tiderl._jit.random_streams import create_generator
from tiderl._linalg import bellman
from tiderl.core.exact import mdp
from tiderl.core.learner import Schedule, TrainingData
from tiderl.core.model.table import OutcomeTable, convert_to_mdp
from tiderl.core.policy.distributions import compute_greedy_policy, normalize_weights
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.sufficient_statistics import SufficientStatistics
from tiderl.performative.round_buffer import combine_rounds, get_schedule_weights
from tiderl.performative.schedules import Pooled, Published
from tiderl.performative.solvers.occupancy_solver import OccupancySolver, SolverIterate
from tiderl.performative.solvers.regularized import measure_regularization
from tiderl.performative.weekly.state import PolicyRelease, RetrainerState


class UpdaterOutput(NamedTuple):
    release: PolicyRelease
    is_covered: Array  # [state, action]: whether the pair has data
    is_reached: Array  # [state]


@dataclass(frozen=True)
class StepUpdater:
    """Releases the tables `policy`, `occupancy` and `preference`, which is the policy before exploration."""

    schedule: Schedule
    solver: OccupancySolver
    discount: float
    exploration: float
    seed: int

    def compute_release(self, state: RetrainerState, due: list[int]) -> UpdaterOutput:
        """Retrain on the first n entries of the state's history, for each n in `due`."""
        history = state.history
        iterate = SolverIterate(np.zeros(history.shape), np.zeros(history.shape))
        metrics = {"transitions": 0, "shortfall": 0.0}
        if (last := state.latest_release) is not None:
            occupancy, preference = (last.get_table(name, history.labels) for name in ("occupancy", "preference"))
            iterate = SolverIterate(occupancy, preference)
            metrics = {name: last.metrics.get(name, default) for name, default in metrics.items()}
            metrics |= {name: value for name, value in last.metrics.items() if name.startswith("regularization")}
        data = None
        # Only the last retraining matters, unless each starts from the one before.
        for entry_count in due if self.solver.is_incremental else due[-1:]:
            data, start = self._build_training_data(state, entry_count)
            iterate = self.solver.compute_iterate(data, start, self.discount, iterate)
            metrics = {"transitions": data.sample_count or 0, "shortfall": iterate.shortfall}
            if entry_count == due[-1]:
                model = convert_to_mdp(data.table, history.shape[1], self.discount)
                metrics |= measure_regularization(model, start, self.discount, iterate)
            iterate = SolverIterate(iterate.occupancy, self._compute_preference(iterate, data.table))
        preferred = normalize_weights(iterate.preference, np.ones(history.shape, bool))
        policy = (1 - self.exploration) * preferred + self.exploration / history.shape[1]
        metrics["estimated_value"] = np.nan
        is_covered = np.zeros(history.shape, bool)
        is_reached = np.ones(history.shape[0], bool)
        if history.usable_entry_count:
            if data is None or due[-1] != history.usable_entry_count:
                data, start = self._build_training_data(state, history.usable_entry_count)
            model = convert_to_mdp(data.table, history.shape[1], self.discount)
            is_covered = model.reward > -np.inf
            is_reached = start > 0
            is_reached[data.table.target[~data.table.ends]] = True
            covered_policy = np.where(is_covered, policy + 1e-12, 0)
            covered_policy /= np.maximum(covered_policy.sum(axis=1, keepdims=True), 1e-300)
            value = mdp.compute_policy_value(model, covered_policy, start, np.zeros(len(start)))
            metrics["estimated_value"] = -value if history.schema.costs else value
        tables = {"policy": policy, "occupancy": iterate.occupancy, "preference": iterate.preference}
        return UpdaterOutput(PolicyRelease.from_history(history, metrics, **tables), is_covered, is_reached)

    def _compute_preference(self, iterate: SolverIterate, counts: OutcomeTable) -> Array:
        """A real system also reaches states of zero occupancy, so those get their greedy action."""
        if iterate.solution is None:
            return iterate.preference
        model = convert_to_mdp(counts, iterate.occupancy.shape[1], self.discount)
        action_values = bellman.compute_action_values(model, iterate.solution.point.values)
        greedy = compute_greedy_policy(action_values, np.ones(model.reward.shape, bool))
        return np.where(iterate.occupancy.sum(axis=1, keepdims=True) > 1e-12, iterate.occupancy, greedy)

    def _build_training_data(self, state: RetrainerState, entry_count: int) -> tuple[TrainingData, Array]:
        """Combine the first `entry_count` entries by the schedule. Also return the start distribution."""
        history = state.history
        pooled = history.compute_pooled_statistics(entry_count)
        starts = pooled.starts.sum(axis=0)
        start = starts / starts.sum()
        if type(self.schedule) is Pooled:
            sample_count = sum(entry.transition_count for entry in history.entries[:entry_count])
            return TrainingData(pooled.to_table(), sample_count), start
        round_count = history.count_deployments_through(entry_count - 1)
        window = len(get_schedule_weights(self.schedule, round_count))
        rounds: list[TrainingData] = []  # newest first
        for index in reversed(range(entry_count)):
            if len(rounds) >= window:
                break
            if history.entries[index].deployment.is_version_1 and state.version_1 and state.version_1.rounds:
                rounds += [_convert_version_1_round(one.arrays, history) for one in reversed(state.version_1.rounds)]
                break
            statistics = history.compute_statistics(index)
            if history.entries[index].transition_count:
                rounds.append(self._convert_round(statistics, starts / starts.sum() if starts.any() else start))
            weight = compute_recency_weight(float(history.count_deployments_through(index)), round_count)
            starts = np.maximum(starts - weight * statistics.starts.sum(axis=0), 0)
        generator = create_generator(self.seed, round_count)
        return combine_rounds(self.schedule, rounds[:window][::-1], round_count, generator), start

    def _convert_round(self, statistics: SufficientStatistics, start: Array) -> TrainingData:
        counts = statistics.to_table()
        if not isinstance(self.schedule, Published):
            return TrainingData(counts, statistics.transition_count)
        # Algorithm 3 draws whole samples. Rounding the cumulative weights preserves the fraction of terminations.
        counts = counts.with_weight(np.diff(np.round(np.cumsum(counts.weight)), prepend=0))
        # The behavior policy's occupancy in the empirical model. Discounted counts would ignore an episode's late rows.
        visits = np.bincount(counts.rows, counts.weight, np.prod(statistics.shape)).reshape(statistics.shape)
        model = convert_to_mdp(counts, statistics.shape[1], self.discount)
        behavior = visits / np.maximum(visits.sum(axis=1, keepdims=True), 1)
        return TrainingData(counts, round(visits.sum()), mdp.compute_policy_occupancy(model, behavior, start))


def _convert_version_1_round(arrays: dict[str, Array], history: DeploymentHistory) -> TrainingData:
    statistics = SufficientStatistics.from_arrays(arrays)
    padding = [(0, size - old_size) for size, old_size in zip(history.shape, statistics.shape, strict=True)]
    table = statistics.relabel_indices(history.shape).to_table()
    return TrainingData(table, statistics.transition_count, np.pad(arrays["behavior"], padding))
