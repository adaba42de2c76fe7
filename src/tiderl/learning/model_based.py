"""Model-based learning: fit a POMDP to the collected episodes, and plan in it."""

from collections.abc import Callable

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.criterion import Criterion
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.distributions import compute_greedy_policy
from tiderl.core.policy.memory import Memory, UnconstrainedEnvironment
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.data.fitting.comparison import compare_with_memoryless
from tiderl.data.fitting.counts import ExpectedCounts
from tiderl.data.fitting.models import build_hidden_model
from tiderl.data.fitting.pessimism import PessimismPenalty
from tiderl.data.fitting.search import ModelSearch
from tiderl.data.fitting.split_merge import MAX_TABLE_SIZE
from tiderl.learning.candidates import CandidatePolicy, restrict_policy
from tiderl.learning.episode_buffer import EpisodeBuffer
from tiderl.learning.task_interface import order_by_agent_state
from tiderl.planning.mdp.q_values import compute_replay_q
from tiderl.planning.point_based.export import to_full_policy
from tiderl.planning.point_based.search import run_search

type Planner = Callable[[Model, float], Policy]  # The number is the fraction of its full effort to spend.

_MAX_PLANNED_HORIZON = 100  # A longer horizon makes the controller large, and changes it little.
_MIN_ACTION_COUNT = 4  # It can be low, because the next round's data correct an overestimated action.


def create_belief_planner(effort: float, seed: int) -> Planner:
    """Return the point-based planner, limited to `effort` seconds of counted work."""
    return lambda model, fraction: to_full_policy(
        run_search(model, fraction * effort, seed).extract_controller().controller
    )


class ModelBasedLearner:
    """Each fit is warm-started from the models of the previous one.

    Attributes:
        model: The POMDP of the latest fit, or None if the observations are treated as states.
    """

    def __init__(
        self, spaces: Spaces, criterion: Criterion, discount: float, planner: Planner, seed: int, workers: int | None
    ) -> None:
        """Plans use a short horizon of `criterion`, and otherwise `discount`, which is below 1."""
        self.model: Model | None = None
        self._spaces = spaces
        self._discount = discount
        horizon = criterion.horizon or np.inf
        has_short_horizon = horizon <= _MAX_PLANNED_HORIZON and criterion.discount**horizon > 0.1
        self._criterion = criterion if has_short_horizon else Criterion(discount)
        self._planner = planner
        self._seed = seed
        self._workers = workers
        self._search: ModelSearch | None = None

    def fit_model(self, buffer: EpisodeBuffer, work: float, max_failures: int) -> None:
        """Update `model`. `work` and `max_failures` limit the model search."""
        counts = self._fit_counts(buffer, work, max_failures)
        self._observation_counts = buffer.counts
        self.model = None
        if counts is not None:
            penalty = PessimismPenalty(_MIN_ACTION_COUNT, 0.0, 1 / (1 - self._discount))
            estimate = build_hidden_model(counts, self._spaces, self._discount, penalty)
            self.model = estimate.model.with_parts(discount=self._criterion.discount, horizon=self._criterion.horizon)
            self._name = (
                "that counts its steps" if counts.is_memoryless else f"with {len(estimate.counts)} hidden states"
            )

    def compute_plan(self, action_mask: Array, effort_fraction: float = 1.0) -> CandidatePolicy:
        """Plan for the latest fit, within `action_mask[observation, action]`."""
        if self.model is not None:
            policy = restrict_policy(self._planner(self.model, effort_fraction), action_mask)
            return CandidatePolicy(f"plan {self._name}", policy)
        q = compute_replay_q(self._observation_counts, action_mask.shape[1], self._discount)
        greedy = compute_greedy_policy(np.where(action_mask, q, -np.inf), action_mask)
        memory = Memory.latest(UnconstrainedEnvironment(self._spaces))
        return CandidatePolicy(
            "plan without memory", TablePolicy(order_by_agent_state(greedy, self._spaces)[None], memory)
        )

    def _fit_counts(self, buffer: EpisodeBuffer, work: float, max_failures: int) -> ExpectedCounts | None:
        """Return None if there are too many observations for hidden states, or if the observations are Markov."""
        folds = buffer.build_folds()
        sequences = folds.sequences
        if len(sequences.coding.action) * (sequences.observation_count + 2) ** 2 > MAX_TABLE_SIZE:
            return None
        if self._search is None:
            self._search = ModelSearch(folds, [True, False], self._seed, self._workers)
        else:
            self._search.set_data(folds)
        self._search.grow_models(work, max_failures)
        counts, likelihoods = compare_with_memoryless(self._search)
        tied_counts = self._search.runs[0].counts
        if tied_counts.is_memoryless and not likelihoods.has_memory:
            if self._criterion.horizon is None:
                return None
            counts = tied_counts
        return self._search.best_run.trainer.run_em_step(counts, np.arange(len(sequences.lengths)))[0]
