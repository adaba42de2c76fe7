"""Natural policy gradient from several initialisations, with successive halving (Jamieson and Talwalkar 2016)."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.progress import Progress
from tiderl.core.policy.distributions import compute_greedy_policy, normalize_weights
from tiderl.learning.action_masks import ActionMaskTracker
from tiderl.learning.softmax import SoftmaxLearner
from tiderl.simulation.steps import StepSampler

_MAX_BATCH_SIZE = 2**19
_STEP_SIZE = 1.5  # in standard deviations of the returns
_UPDATES_PER_STAGE = 50  # of each run
_ANNEALING_UPDATES = 120
_ANNEALING_STEP_SIZE = 8.0
_INITIAL_ENTROPY_DECAY = 0.12  # of the logits, per update


class StepCounter:
    """Counts the steps of all learners that share a budget."""

    def __init__(self, budget: int, progress: Progress) -> None:
        self.budget = budget
        self.used = 0
        self._progress = progress

    @property
    def remaining(self) -> int:
        return self.budget - self.used

    def add_steps(self, step_count: int) -> None:
        self.used += step_count
        self._progress(self.used / self.budget)


class SampledGradientRun:
    """One run from one initialisation.

    Attributes:
        curve: After each update and after rounding, the counter's steps and the mean return of an episode.
        recent_return: The mean over the last third of the latest stage.
    """

    def __init__(
        self, sampler: StepSampler, counter: StepCounter, logits: Array, action_mask: Array, discount: float
    ) -> None:
        self.curve: list[tuple[int, float]] = []
        self.recent_return = -np.inf
        self._learner = SoftmaxLearner(logits, action_mask, discount)
        self._action_mask = np.broadcast_to(action_mask, logits.shape)
        self._sampler = sampler
        self._counter = counter
        self._mask_tracker = ActionMaskTracker(logits[..., 0].size, logits.shape[-1])

    def run_updates(self, step_count: int, update_count: int, decay: bool) -> None:
        """Divide `step_count` steps among the updates. With `decay`, the step size falls linearly to 0."""
        for update in range(update_count):
            visits, returns, value = self._sample_returns(self._learner.policy, step_count // update_count)
            self._learner.update_logits(visits, returns, _STEP_SIZE * (1 - update / update_count if decay else 1))
            self.curve.append((self._counter.used, value))
        self.recent_return = float(np.mean([value for _, value in self.curve[-max(1, update_count // 3) :]]))

    def anneal_entropy(self, step_count: int) -> None:
        """Take large steps with an entropy bonus that falls to 0. This avoids more local optima than `run_updates`."""
        for remaining in np.linspace(1, 0, _ANNEALING_UPDATES, endpoint=False):
            visits, returns, value = self._sample_returns(self._learner.policy, step_count // _ANNEALING_UPDATES)
            self._learner.decay_logits(1 - _INITIAL_ENTROPY_DECAY * max(0, (remaining - 0.15) / 0.85))
            self._learner.update_logits(visits, returns, _ANNEALING_STEP_SIZE * min(1, 4 * remaining))
            self.curve.append((self._counter.used, value))
        self.recent_return = float(np.mean([value for _, value in self.curve[-_ANNEALING_UPDATES // 6 :]]))

    def select_rounding(self, step_count: int) -> Array:
        """Return the best by sampled return of the greedy policy, the policy without rare actions, and the policy."""
        policy = self._learner.policy
        if self._learner.is_dominated.any():
            policy = normalize_weights(policy * ~self._learner.is_dominated, self._action_mask)
        pruned = normalize_weights(policy * (policy > 0.05 * policy.max(axis=-1, keepdims=True)), self._action_mask)
        candidates = [compute_greedy_policy(policy, self._action_mask), pruned, policy]
        steps_each = step_count // len(candidates)
        batch_count = max(steps_each // _MAX_BATCH_SIZE + 1, min(10, steps_each // 1000), 2)
        batch_size = steps_each // batch_count
        values = np.array([[self._sample_returns(c, batch_size)[2] for _ in range(batch_count)] for c in candidates])
        # A more stochastic candidate must win by a standard error.
        standard_error = np.sqrt(values.var(axis=1, ddof=1).mean() / batch_count)
        index = int(np.argmax(values.mean(axis=1) - standard_error * np.arange(len(candidates))))
        self.curve.append((self._counter.used, float(values[index].mean())))
        best = candidates[index]
        return best if self._sampler.masks is None else normalize_weights(best, self._action_mask)

    def _sample_returns(self, policy: Array, step_count: int) -> tuple[Array, Array, float]:
        self._sampler.set_policy(policy)
        self._counter.add_steps(step_count)
        steps = self._sampler.sample_steps(step_count)
        if (masks := self._sampler.masks) is not None:
            node_count = policy.shape[-1] // masks.allowed.shape[1]
            self._mask_tracker.record_masks(masks.cell, np.tile(masks.allowed, node_count))
            self._action_mask = self._mask_tracker.always_allowed.reshape(policy.shape)
            self._learner.restrict_actions(self._action_mask)
        return self._learner.estimate_returns(steps)


def run_annealed_restarts(runs: list[SampledGradientRun], step_count: float) -> SampledGradientRun:
    """Train every run to the end, because an early return under an entropy bonus predicts the final one poorly."""
    for run in runs:
        run.anneal_entropy(int(step_count / len(runs)))
    return max(runs, key=lambda run: run.recent_return)


def run_successive_halving(runs: list[SampledGradientRun], step_count: float) -> SampledGradientRun:
    """Train in stages with equal numbers of steps, and keep the better half of the runs after each."""
    stage_count = (len(runs) - 1).bit_length() + 1
    max_updates = _UPDATES_PER_STAGE * (3 if stage_count == 1 else 1)
    for stage in range(stage_count):
        steps_each = int(step_count / stage_count / len(runs))
        update_count = max(min(max_updates, steps_each // 100), steps_each // _MAX_BATCH_SIZE + 1)
        for run in runs:
            run.run_updates(steps_each, update_count, decay=stage == stage_count - 1)
        runs = sorted(runs, key=lambda run: -run.recent_return)[: (len(runs) + 1) // 2]
    return runs[0]
