"""Sample whole episodes of any policy in NumPy, advancing all episodes together."""

from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl._base.progress import Progress, ignore_progress
from tiderl._jit.random_streams import build_alias_tables, create_stream, sample_rows
from tiderl.core.model.criterion import Criterion
from tiderl.core.model.model import Model
from tiderl.core.model.validation import describe_row
from tiderl.core.policy.policy import Policy

NO_OBSERVATION = -1  # Before the first action, in a model without an initial observation.
EFFECTIVE_HORIZONS = 10  # An episode is truncated when 0.005% of the discounted weight remains.
_MAX_UNDISCOUNTED_STEPS = 100_000  # At discount 1, a longer episode counts as nonterminating.


class Trajectories(NamedTuple):
    """Columns with an entry for each step, in any order. Observations, actions and states are indices."""

    episode: Array
    step: Array
    observation: Array
    action: Array
    reward: Array  # To be maximised, also in a model of costs.
    next_observation: Array
    terminated: Array
    truncated: Array
    state: Array | None = None

    def compute_returns(self, discount: float) -> Array:
        """The discounted return of each episode."""
        weights = discount ** np.arange(int(self.step.max()) + 1)
        return np.bincount(self.episode, self.reward * weights[self.step])


def get_max_steps(criterion: Criterion) -> int:
    """Return the length at which episodes are truncated."""
    return (
        _MAX_UNDISCOUNTED_STEPS
        if criterion.is_undiscounted_total
        else criterion.compute_episode_length(EFFECTIVE_HORIZONS)
    )


def create_nontermination_error() -> InputError:
    return InputError("at discount 1 an episode of this policy does not end. Give a horizon, or a discount below 1.")


def run_episodes(
    model: Model, policy: Policy, episodes: int, random: np.random.Generator, progress: Progress = ignore_progress
) -> Trajectories:
    """Sample episodes of `policy`, whose labels must be in the model's order."""
    outcomes = model.table
    steps = get_max_steps(model.criterion)
    if not outcomes.ends.any():
        _require_step_limit(model, episodes * steps)
    progress(0)
    slots = build_alias_tables(outcomes.offsets, outcomes.weight)
    stream = create_stream(random)
    allowed = model.allowed.ravel()
    episode = np.arange(episodes, dtype=np.int32)
    state = random.choice(len(model.states), episodes, p=model.initial)
    first = model.first_observation
    observation = np.full(episodes, NO_OBSERVATION) if first is None else first[state].astype(np.int64)
    agent_state = policy.begin(np.maximum(observation, 0))
    levels = []
    step_count = 0
    for step in range(steps):
        for lost in np.flatnonzero(policy.is_lost(agent_state))[:1]:
            name = quote_name(model.observations[observation[lost]])
            raise InputError(f"the policy does not fit the model: it excludes the observation {name}.")
        action, agent_state = policy.decide(agent_state, random)
        rows = state * len(model.actions) + action
        for row in rows[~allowed[rows]][:1]:
            raise InputError(
                f"the policy takes {describe_row(row, model.states, model.actions)}, where it is not allowed."
            )
        outcome = sample_rows(outcomes.offsets, slots, rows, stream)
        levels.append((episode, observation.astype(np.int32), outcome))
        step_count += len(episode)
        _require_step_limit(model, step_count)
        continuing = np.flatnonzero(~outcomes.ends[outcome])
        if not len(continuing) or step == steps - 1:
            break
        episode = episode[continuing]
        state = outcomes.target[outcome[continuing]].astype(np.int64)
        observation = outcomes.observation[outcome[continuing]].astype(np.int64)
        agent_state = policy.advance(agent_state[continuing], action[continuing], observation)
        progress(max(step / steps, 1 - len(episode) / episodes))
    if len(continuing) and model.criterion.is_undiscounted_total:
        raise create_nontermination_error()
    return _build_trajectories(model, levels, steps)


def _require_step_limit(model: Model, steps: int) -> None:
    if steps > limits.ENTRIES and model.criterion.is_undiscounted_total:
        raise create_nontermination_error()
    limits.require_within("or more steps", steps, limits.ENTRIES, "Use fewer episodes, or give a horizon.")


def _build_trajectories(model: Model, levels: list[tuple[Array, Array, Array]], steps: int) -> Trajectories:
    """Flatten `levels`, which hold the episode indices, observations and outcomes of each time step."""
    outcomes = model.table
    episode, observation, outcome = map(np.concatenate, zip(*levels, strict=True))
    step = np.repeat(np.arange(len(levels), dtype=np.int32), [len(level[0]) for level in levels])
    state, action = np.divmod(outcomes.rows.astype(np.int32)[outcome], len(model.actions))
    ended = outcomes.ends[outcome]
    return Trajectories(
        episode=episode,
        step=step,
        observation=observation,
        action=action,
        reward=outcomes.reward[outcome],
        next_observation=outcomes.observation[outcome],
        terminated=ended,
        truncated=(step == steps - 1) & ~ended,
        state=state,
    )
