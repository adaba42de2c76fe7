"""Natural policy gradient (Kakade 2001) on a tabular softmax policy, with Monte Carlo advantages."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.decorators import kernel
from tiderl.simulation.steps import Steps

_LOGIT_RANGE = 7.0  # No logit falls further below the largest, so every action is still sampled.
_ADVANTAGE_PSEUDO_COUNT = 10  # shrinks the advantage of a rarely visited entry towards 0
_BASELINE_PSEUDO_COUNT = 20


class SoftmaxLearner:
    """Logits `[phase, agent_state, action]`, and a value baseline for each cell (phase, agent state).

    The step size is normalised by the standard deviation of the returns. A rarely taken action with a huge penalty
    would dominate that, so its reward is clipped to a level at which it is still never optimal.

    Attributes:
        is_dominated: A mask of the entries whose rewards are clipped.
    """

    def __init__(self, logits: Array, action_mask: Array, discount: float) -> None:
        self.is_dominated = np.zeros(logits.shape, bool)
        self._logits = np.where(action_mask, logits, -np.inf)
        self._discount = discount
        self._baseline = np.zeros(logits[..., 0].size + 1)
        self._return_std = 0.0
        self._max_magnitude = 0.0  # of the rewards that are not clipped
        self._min_reward = np.inf  # likewise

    @property
    def policy(self) -> Array:
        weights = np.exp(self._logits - self._logits.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    def restrict_actions(self, action_mask: Array) -> None:
        self._logits = np.where(action_mask, np.maximum(self._logits, -_LOGIT_RANGE), -np.inf)

    def estimate_returns(self, steps: Steps) -> tuple[Array, Array, float]:
        """Return each entry's visit count and sum of returns, and the mean return of an episode."""
        if steps.reward.min() < self._min_reward:
            steps = steps._replace(reward=self._clip_rewards(steps))
        visits, returns, std, value = _sum_returns(steps, self._baseline, self._logits.shape[-1], self._discount)
        self._return_std = std if self._return_std == 0 else 0.8 * self._return_std + 0.2 * std
        return visits, returns, value

    def update_logits(self, visits: Array, returns: Array, step_size: float) -> None:
        """Add `step_size` times the advantages, in standard deviations of the returns, to the logits."""
        if self._return_std > 0:
            logits = self._logits.reshape(len(self._baseline) - 1, -1)
            _add_advantages(logits, self._baseline, visits, returns, step_size / self._return_std)

    def decay_logits(self, factor: float) -> None:
        """Multiply the logits by `factor`, which is the natural gradient step of an entropy bonus."""
        self._logits *= factor

    def _clip_rewards(self, steps: Steps) -> Array:
        """An entry is dominated if its mean reward is below −2 / (1 − γ) times the magnitude of all better entries."""
        visits = np.bincount(steps.entry, minlength=self._logits.size)
        mean = np.where(visits > 0, np.bincount(steps.entry, steps.reward, len(visits)) / np.maximum(visits, 1), np.nan)
        magnitude = np.zeros(len(visits))
        np.maximum.at(magnitude, steps.entry, np.abs(steps.reward))
        order = np.argsort(-mean)
        running_max = np.maximum.accumulate(np.append(self._max_magnitude, magnitude[order]))
        floors = -2 * running_max / (1 - self._discount)
        cutoff = np.append((mean[order] < floors[:-1]) & (running_max[:-1] > 0), True).argmax()
        self._max_magnitude = running_max[cutoff]
        is_low = np.where(visits > 0, mean < floors[cutoff], self.is_dominated.ravel()).reshape(self._logits.shape)
        self.is_dominated = is_low & (~is_low & (self._logits > -np.inf)).any(axis=-1, keepdims=True)
        is_clipped = self.is_dominated.ravel()[steps.entry]
        self._min_reward = min(self._min_reward, steps.reward[~is_clipped].min(initial=np.inf))
        return np.where(is_clipped, floors[cutoff], steps.reward)


@kernel
def _sum_returns(
    steps: Steps, baseline: Array, action_count: int, discount: float
) -> tuple[Array, Array, float, float]:
    """Compute returns in a backward pass. Episodes restart with probability 1 − γ, so an undiscounted sum is unbiased.

    G = r + γ V(next) + [episode continues] (G' − V(next)) has the same mean for any baseline V, and less variance.
    Returns each entry's visits and sum of G, the root mean square of the noise in G, and the mean G of first steps.
    """
    entry, reward, next_cell, is_last, stride = steps
    visits = np.zeros((len(baseline) - 1) * action_count)
    sums = np.zeros((len(baseline) - 1) * action_count)
    returns = np.empty(len(entry))
    squares = 0.0
    start_sum = 0.0
    episode_count = 0.0
    for i in range(len(entry) - 1, -1, -1):
        next_value = baseline[next_cell[i]]
        next_return = returns[i + stride] if i + stride < len(entry) else next_value
        residual = 0.0 if is_last[i] else next_return - next_value
        step_return = reward[i] + discount * next_value + residual
        returns[i] = step_return
        visits[entry[i]] += 1
        sums[entry[i]] += step_return
        squares += residual * residual + (reward[i] * (1 - discount)) ** 2
        is_first = i < stride or is_last[i - stride]
        start_sum += step_return if is_first else 0.0
        episode_count += is_first
    return visits, sums, np.sqrt(squares / len(entry)), start_sum / episode_count


@kernel
def _add_advantages(logits: Array, baseline: Array, visits: Array, returns: Array, step_size: float) -> None:
    """Update `logits[cell, action]` and `baseline[cell]`. `visits` and `returns` are sums by entry."""
    cell_count, action_count = logits.shape
    for cell in range(cell_count):
        count = 0.0
        total = 0.0
        for entry in range(cell * action_count, (cell + 1) * action_count):
            count += visits[entry]
            total += returns[entry]
        if count > 0:
            max_logit = -np.inf
            for action in range(action_count):
                entry = cell * action_count + action
                advantage = (returns[entry] - visits[entry] * total / count) / (visits[entry] + _ADVANTAGE_PSEUDO_COUNT)
                logits[cell, action] += min(max(step_size * advantage, -1.0), 1.0)
                max_logit = max(max_logit, logits[cell, action])
            for action in range(action_count):
                if logits[cell, action] > -np.inf:
                    logits[cell, action] = max(logits[cell, action] - max_logit, -_LOGIT_RANGE)
            baseline[cell] += (total / count - baseline[cell]) * count / (count + _BASELINE_PSEUDO_COUNT)
