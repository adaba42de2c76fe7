"""The cautious solver: improve on a baseline as far as the data support, and no further."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_number
from tiderl.core.exact import mdp
from tiderl.core.exact.rules import to_table_policy
from tiderl.core.learner import RunConfig, Schedule, TrainingData
from tiderl.core.model.model import Model
from tiderl.core.model.table import OutcomeTable
from tiderl.core.policy.policy import TablePolicy
from tiderl.data.logged.assembly import assemble_rows
from tiderl.data.logged.labels import LogSchema
from tiderl.data.sufficient_statistics import (
    FOLD_COUNT,
    OutcomeCells,
    SufficientStatistics,
    compute_time_buckets,
    merge_cells,
    sum_statistics,
)
from tiderl.offline.diagnostics import describe_response
from tiderl.offline.fitting import fit_tabular
from tiderl.offline.formatting import format_estimate
from tiderl.offline.improvement import improve_policy
from tiderl.offline.limits import LIMIT_SETTINGS, ActionLimits
from tiderl.offline.problem import OfflineProblem
from tiderl.offline.tabular.baseline import estimate_baseline
from tiderl.performative.round_buffer import get_schedule_weights
from tiderl.performative.schedules import Pooled
from tiderl.performative.solvers.occupancy_solver import require_plain_mdp
from tiderl.performative.solvers.round_sampler import RoundSampler


@dataclass(frozen=True, kw_only=True)
class Cautious:
    """Propose a policy, evaluate it on held-out episodes, and move towards it as far as the risk allows.

    Attributes:
        risk: The loss that is tolerated, as a share of the baseline's value. The change is scaled down until its
            expected loss, with gains counted as 0, is a quarter of that.
        exploration: The most traffic that may try actions which might still be best: 0.1, but none on a first log
            unless `allowed` is given.
        baseline: The policy that was in place. By default the log's own, and in a simulation the uniform one.
        allowed: The actions that may be taken although no log has shown them in that state.
        max_share: For each capped action, its largest share of the decisions.
        forbidden: For each forbidden action, True or the SQL condition on a row under which it is forbidden.
        max_rules: If set, the policy is a list of at most this many rules.
    """

    risk: float = 0.01
    exploration: float | None = None
    baseline: Any = None
    allowed: Any = None
    max_share: Mapping[Any, float] | None = None
    forbidden: Mapping[Any, str | bool] | None = None
    max_rules: int | None = None

    default_exploration: ClassVar[float] = 0.1
    probes_response: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_number("risk", self.risk, 0, 1)
        if self.exploration is not None:
            require_number("exploration", self.exploration, 0, 1)

    @property
    def limits(self) -> ActionLimits:
        return ActionLimits.from_settings(self.max_share, self.forbidden, self.max_rules)

    def resolve_exploration(self, deployment_count: int) -> float:
        """Return the limit on exploration.

        It pays only if more data will come, and one log alone gives no sign of that.
        """
        if self.exploration is not None:
            return self.exploration
        return self.default_exploration if self.allowed is not None or deployment_count > 1 else 0.0

    def create_trainer(self, config: RunConfig) -> CautiousTrainer:
        require_plain_mdp(config)
        if not config.is_sampled:
            raise InputError('solver "cautious" needs episodes or samples. With a known model, use solver "newton".')
        if self.allowed is not None:
            raise InputError("allowed applies only to logs. In a simulation, the model says what is available.")
        for name in LIMIT_SETTINGS:
            if getattr(self, name) is not None:
                raise InputError(f"{name} applies only to logs.")
        return CautiousTrainer(self, config)


def compute_deployment_weights(schedule: Schedule, count: int) -> Array:
    """Return the schedule's weight for each of `count` deployments, at most 1.

    Pooling leaves recency to the estimator.
    """
    if type(schedule) is Pooled or not count:
        return np.ones(count)
    newest = np.array(get_schedule_weights(schedule, count))[-count:]
    return np.pad(newest / newest.max(), (count - len(newest), 0))


class CautiousTrainer:
    """Samples as the other solvers do, and keeps each round's counts by fold."""

    on_policy = False

    def __init__(self, solver: Cautious, config: RunConfig) -> None:
        model = config.model
        given = to_table_policy(model, "uniform" if solver.baseline is None else solver.baseline, "the baseline")
        if not given.memoryless:
            raise InputError("the baseline must be a policy without a memory or a period.")
        self._risk = solver.risk
        self._exploration = config.resolve_exploration(solver.exploration, solver.default_exploration)
        self._config = config
        self._sampler = RoundSampler(config)
        self._model = model
        self._baseline = given.table[0]
        self._round_count = 0
        self._buckets: dict[range, SufficientStatistics] = {}  # by their rounds
        self._notes: list[str] = []
        self._deploy_policy(self._baseline)

    def collect_data(self, model: Model, share: float) -> TrainingData:
        self._model = model
        data = self._sampler.collect_data(model, self.policy, share)
        start_counts = model.initial * (self._config.episodes or self._config.samples)
        self._round_count += 1
        count = self._round_count
        parts = self._buckets | {range(count - 1, count): self._split_into_folds(data.table, start_counts)}
        if type(self._config.schedule) is Pooled:
            self._buckets = {
                bucket: parts.get(bucket) or sum_statistics([parts[span] for span in parts if span.start in bucket])
                for bucket in compute_time_buckets(count)
            }
        else:
            self._buckets = dict(list(parts.items())[-len(get_schedule_weights(self._config.schedule, count)) :])
        return data

    def update_policy(self, data: TrainingData) -> None:
        rows = assemble_rows(dict(enumerate(self._buckets.values())), self._baseline.shape, LogSchema(), 1.0)
        weights = compute_deployment_weights(self._config.schedule, self._round_count)[-len(self._buckets) :]
        problem = OfflineProblem.from_rows(rows, self._model.discount, row_weights=weights[rows.deployment])
        column_codes = np.zeros((len(self._baseline), 0), int)
        baseline = estimate_baseline(problem, self._baseline, column_codes)
        learner, evaluator = fit_tabular(problem, baseline, column_codes, opened=self._model.allowed)
        improvement = improve_policy(learner, evaluator, self._risk, self._exploration)
        lift = improvement.forecast.lift
        self._notes = [
            f"The last lift over the baseline was put at {format_estimate(lift.mean, lift.interval, '+')}.",
            describe_response(improvement.forecaster, learner.old_data_weight),
        ]
        self._deploy_policy(learner.build_policy(improvement.mixture))

    def evaluate_policy(self, model: Model) -> tuple[float, float]:
        return self._sampler.evaluate_policy(model, self.policy)

    def get_notes(self) -> list[str]:
        return self._notes

    def _deploy_policy(self, probabilities: Array) -> None:
        self.policy = TablePolicy(probabilities[None], self._sampler.memory)
        self.iterate = mdp.compute_policy_occupancy(self._model.mdp, probabilities, self._model.initial)

    def _split_into_folds(self, counts: OutcomeTable, start_counts: Array) -> SufficientStatistics:
        """Given its state and action, a simulated step is independent of the others, so any split will do."""
        shape = self._baseline.shape
        sampled = np.flatnonzero(counts.weight)
        fold_shares = np.full(FOLD_COUNT, 1 / FOLD_COUNT)
        weights = self._config.random.multinomial(counts.weight[sampled].astype(np.int64), fold_shares).ravel()
        outcomes = np.repeat(sampled, FOLD_COUNT)
        states, actions = np.divmod(counts.rows[outcomes], shape[1])
        folds = np.tile(np.arange(FOLD_COUNT), len(sampled))
        keys = (states, actions, counts.target[outcomes], counts.ends[outcomes], folds)
        cells = OutcomeCells(*keys, weights.astype(float), counts.reward[outcomes], np.zeros(len(weights)))
        return SufficientStatistics(shape, merge_cells(cells, shape), np.outer(fold_shares, start_counts))
