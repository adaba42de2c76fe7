"""The protocols that the retraining loop requires of a schedule and a solver.

Both are frozen values that hold their own settings. The mutable state of a run is in the solver's `Trainer`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.model import Model
from tiderl.core.model.table import OutcomeTable
from tiderl.core.policy.memory import MemoryLike
from tiderl.core.policy.policy import TablePolicy

DEFAULT_EXPLORATION = 0.05  # Without exploration, an action of probability 0 is never sampled again.


@runtime_checkable
class Schedule(Protocol):
    """When to retrain, and how to weight the rounds. It must be stateless, so that a deployment can be undone."""

    def due(self, rounds: int) -> bool:
        """Return whether to retrain after this many `rounds`."""

    def weights(self, rounds: int) -> Sequence[float]:
        """Return the weights of the latest rounds, oldest first, after this many `rounds`.

        Only their ratios matter. Earlier rounds are discarded, so the list may grow by at most one entry per round.
        """


class TrainingData(NamedTuple):
    """The data of one round, or of a weighted sum of rounds."""

    table: OutcomeTable  # Counts, or the probabilities of a known model.
    sample_count: int | None = None  # None for a known model.
    behavior_occupancy: Array | None = None  # `[s, a]`. In a sum of rounds, the elementwise minimum.
    episode_return: float = float("nan")  # The sample mean, as a reward.


class RunConfig(NamedTuple):
    """The settings of a simulated run. A solver raises `InputError` for those that it does not support."""

    model: Model  # Before the first deployment.
    schedule: Schedule
    random: np.random.Generator
    seed: int = 0
    rounds: int = 1
    episodes: int = 0  # Per round.
    samples: int = 0  # Independent samples per round, instead of episodes.
    horizon: int | None = None  # The length at which episodes are truncated, if the user set it.
    exact_behavior: bool = False
    period: int = 1
    memory: MemoryLike = None
    default_regularization: float | None = None  # For a regularised solver whose own setting is None.

    @property
    def is_sampled(self) -> bool:
        """False if the solver receives each round's exact model."""
        return bool(self.episodes or self.samples)

    @property
    def is_memoryless(self) -> bool:
        """Whether the policy depends on the latest observation alone."""
        return self.period == 1 and self.memory in (None, "latest")

    def resolve_exploration(self, exploration: float | None, default: float = DEFAULT_EXPLORATION) -> float:
        """Return the probability of a uniform action: `exploration`, or else `default` if sampled and 0 if not."""
        if exploration is not None:
            return float(exploration)
        return default if self.is_sampled else 0.0


class Trainer(Protocol):
    """A solver's state in one run. The loop decides when to retrain, and sums the rounds by the schedule."""

    policy: TablePolicy  # The next policy to deploy.
    iterate: Array  # The occupancy whose convergence is measured.
    on_policy: bool  # Whether data must be discarded after each policy update.

    def collect_data(self, model: Model, sample_factor: float) -> TrainingData:
        """Run the policy in `model` for one round, with `sample_factor` times the configured number of samples."""

    def update_policy(self, data: TrainingData) -> None:
        """Compute the next policy from `data`."""

    def evaluate_policy(self, model: Model) -> tuple[float, float]:
        """Return the policy's exact value in `model`, as a reward, and its suboptimality."""

    def get_notes(self) -> list[str]:
        """Return the notes to add to the run's result."""


@runtime_checkable
class Solver(Protocol):
    """An algorithm that computes policies from the data of a run."""

    def create_trainer(self, config: RunConfig) -> Trainer:
        """Validate `config`, and return the trainer for a new run."""
