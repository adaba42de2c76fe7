"""Enumerate the states that a step function can reach, breadth first, into columns of outcomes."""

import contextlib
import struct
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, describe_failure, require_count
from tiderl._base.progress import Progress
from tiderl.core.model.validation import ROUNDING_TOLERANCE, require_size

StepFunction = Callable[[Any, Any], Iterable[tuple[Any, ...]]]
ActionSource = int | Iterable[Hashable] | Callable[[Any], Iterable[Hashable]]

_BATCH_OUTCOMES = 2**13  # Between two checks of the limits, and two progress reports.
_UNSET: Any = object()


class Outcome(NamedTuple):
    """One result of a step function. A plain tuple of the first three, four or five fields does as well.

    Attributes:
        probability: Its probability, given the state and the action.
        next_state: Any hashable value.
        reward: The reward, or the cost.
        terminated: Whether the episode ends here.
        observation: What the agent sees in place of the next state, if the state is hidden.
    """

    probability: float
    next_state: Hashable
    reward: float
    terminated: bool = False
    observation: Hashable = None


class StateExplorer:
    """Calls `list_outcomes` once on each reachable state and action. Labels are numbered in order of discovery."""

    def __init__(self, list_outcomes: StepFunction, start: Any, actions: ActionSource, max_states: int) -> None:
        require_count("max_states", max_states, 1, limits.STATES)
        if not callable(list_outcomes):
            raise InputError(f"list_outcomes must be a function of (state, action), not {list_outcomes!r}.")
        self._list_outcomes = list_outcomes
        self._max_states = max_states
        self._start = _parse_start(start)
        self._queue = list(self._start)
        self._states = {state: index for index, state in enumerate(self._queue)}
        self._final_states: dict[Hashable, int] = {}  # Entered at an episode's end. Their target is ~index.
        fixed_actions = {} if callable(actions) else _parse_actions(actions)
        self._list_actions = actions if callable(actions) else lambda _: fixed_actions
        self._actions = fixed_actions.copy()
        self._has_fixed_actions = not callable(actions)
        self._observations: dict[Hashable, int] = {None: 0}
        self._observed: list[int] = []  # Flat pairs (outcome, observation).
        self._state_offsets = [0]  # Into the (state, action) pairs.
        self._pair_offsets = [0]  # Into the outcomes.
        self._pair_actions: list[int] = []
        self._zero_pairs: set[int] = set()  # Those with an outcome of probability 0, which is not stored.
        self._batch: tuple[list[Any], ...] = ([], [], [])  # Probabilities, targets and rewards.
        self._columns = (bytearray(), bytearray(), bytearray())  # The same, of the earlier batches.
        self._outcome_count = 0

    def explore_states(self, progress: Progress) -> dict[str, Any]:
        """Expand every reachable state, and return the arguments of `Model.from_outcomes`."""
        queue = iter(self._queue)
        while (expanded_count := len(self._state_offsets) - 1) < len(self._queue):
            if hasattr(progress, "set_description"):
                progress.set_description(f"Exploring: {len(self._queue):,} states so far")
            progress(expanded_count / len(self._queue))
            self._expand_batch(queue)
            self._store_batch()
        return self._build_arguments()

    def _expand_batch(self, queue: Iterable[Hashable]) -> None:
        """Expand states until the batch is full. The common kind of outcome is handled inline, for speed."""
        states, actions, list_outcomes = self._states, self._actions, self._list_outcomes
        pair_actions, pair_offsets, offset = self._pair_actions, self._pair_offsets, self._outcome_count
        probabilities, targets, rewards = self._batch
        try:
            for state in queue:
                action = outcome = _UNSET
                state_actions = self._list_actions(state)
                if isinstance(state_actions, str):
                    raise InputError(f"actions(state) must return a list, not the string {state_actions!r}.")
                for action in state_actions:
                    for outcome in list_outcomes(state, action):
                        if len(outcome) == 3:
                            probability, next_state, reward = outcome
                            if probability > 0.0:
                                target = states.get(next_state)
                                targets.append(self._add_state(next_state) if target is None else target)
                                probabilities.append(probability)
                                rewards.append(reward)
                                continue
                        self._add_outcome(*outcome)
                    pair_actions.append(actions.setdefault(action, len(actions)))
                    pair_offsets.append(offset + len(targets))
                self._state_offsets.append(len(pair_actions))
                if len(targets) >= _BATCH_OUTCOMES:
                    break
        except Exception as error:
            raise InputError(f"{_describe_call(state, action)}: {_describe_cause(error, outcome)}") from error

    def _add_state(self, state: Hashable) -> int:
        index = self._states[state] = len(self._queue)
        if index >= self._max_states:
            raise InputError(
                f"more than max_states={self._max_states:,} states are reachable. Bound the state in list_outcomes."
            )
        self._queue.append(state)
        return index

    def _add_outcome(
        self, probability: float, next_state: Hashable, reward: float, terminated: Any = False, observation: Any = None
    ) -> None:
        if not probability > 0:  # Its next state is not explored, since it may be invalid, such as a queue of −1.
            if not probability >= -ROUNDING_TOLERANCE:
                raise InputError(f"{probability} is not a probability.")
            self._zero_pairs.add(len(self._pair_actions))
            return
        if terminated is not False and not isinstance(terminated, bool | np.bool):
            raise InputError(f"terminated must be True or False, not {terminated!r}. An observation comes after it.")
        probabilities, targets, rewards = self._batch
        if observation is not None:
            index = self._observations.setdefault(observation, len(self._observations))
            self._observed += self._outcome_count + len(targets), index
        if terminated:
            targets.append(~self._final_states.setdefault(next_state, len(self._final_states)))
        else:
            target = self._states.get(next_state)
            targets.append(self._add_state(next_state) if target is None else target)
        probabilities.append(probability)
        rewards.append(reward)

    def _store_batch(self) -> None:
        count = len(self._batch[0])
        limits.require_within("or more outcomes", self._outcome_count + count, limits.OUTCOMES)
        require_size(len(self._queue), max(len(self._actions), 1))
        for column, values, code in zip(self._columns, self._batch, "dqd", strict=True):
            try:
                column += struct.Struct(f"{count}{code}").pack(*values)  # Twice as fast as np.array(values).
            except struct.error:
                index = next((k for k, value in enumerate(values) if not isinstance(value, Real)), 0)
                pair = np.searchsorted(self._pair_offsets, self._outcome_count + index, side="right") - 1
                raise InputError(f"{self._describe_pair(pair)}: expected a number, not {values[index]!r}.") from None
            values.clear()
        self._outcome_count += count

    def _describe_pair(self, pair: Any) -> str:
        state = self._queue[np.searchsorted(self._state_offsets, pair, side="right") - 1]
        return _describe_call(state, list(self._actions)[self._pair_actions[pair]])

    def _build_arguments(self) -> dict[str, Any]:
        outcome_counts = np.diff(self._pair_offsets)
        for pair in sorted(self._zero_pairs):
            if not outcome_counts[pair]:
                raise InputError(f"{self._describe_pair(pair)}: the probabilities sum to 0, not 1.")
        action_counts = np.diff(self._state_offsets)
        final_indices = [self._states.setdefault(state, len(self._states)) for state in self._final_states]
        states, state_rank = _sort_labels(list(self._states))
        actions, action_rank = _sort_labels(list(self._actions), keep_order=self._has_fixed_actions)
        # A negative target indexes these two arrays from the end, where the final states are.
        target = np.frombuffer(self._columns[1], np.int64)
        target_rank = np.concatenate([state_rank, state_rank[final_indices[::-1]]])
        is_final = np.pad(action_counts == 0, (0, len(target_rank) - len(action_counts)), constant_values=True)
        start = np.zeros(len(states))
        start[state_rank[: len(self._start)]] = convert_to_floats("start", list(self._start.values()))
        arguments = {
            "state": state_rank[: len(action_counts)].repeat(action_counts).repeat(outcome_counts),
            "action": action_rank[self._pair_actions].repeat(outcome_counts),
            "next_state": target_rank[target],
            "probability": np.frombuffer(self._columns[0]),
            "reward": np.frombuffer(self._columns[2]),
            "ends": is_final[target],
            "states": states,
            "actions": actions,
            "start": start,
        }
        if self._observed:
            observed = np.zeros(len(target), np.int64)
            observed[self._observed[::2]] = self._observed[1::2]
            is_complete = bool(observed.all())  # Otherwise None is an observation too.
            observations, rank = _sort_labels(list(self._observations)[is_complete:])
            arguments |= {"observation": rank[observed - is_complete], "observations": observations}
        return arguments


def _parse_start(start: Any) -> dict[Hashable, Any]:
    try:
        weights = start if isinstance(start, Mapping) else {start: 1}
    except TypeError:
        raise InputError(f"start must be a hashable state or a dict {{state: probability}}, not {start!r}.") from None
    possible = {state: weight for state, weight in weights.items() if weight != 0}
    if not possible:
        raise InputError("start must give some state a positive probability.")
    return possible


def _parse_actions(actions: Any) -> dict[Hashable, int]:
    if isinstance(actions, int | np.integer):
        require_count("actions", actions, 1, limits.STATES)
        actions = range(actions)
    try:
        if isinstance(actions, str):
            raise TypeError
        labels = sorted(actions, key=str) if isinstance(actions, set | frozenset) else actions
        return {action: index for index, action in enumerate(dict.fromkeys(labels))}
    except TypeError:
        raise InputError(
            f"actions must be a list of hashable values, or a function of the state, not {actions!r}."
        ) from None


def _sort_labels(labels: list[Any], keep_order: bool = False) -> tuple[list[Any], Array]:
    """The labels in sorted order, unless they are text or cannot be compared, and the new index of each."""
    order = list(range(len(labels)))
    if not keep_order and not all(isinstance(label, str) for label in labels):
        with contextlib.suppress(TypeError):
            order = sorted(order, key=labels.__getitem__)
    rank = np.empty(len(labels), np.int64)
    rank[order] = np.arange(len(labels))
    return [labels[index] for index in order], rank


def _describe_call(state: Any, action: Any) -> str:
    return f"the actions of state {state!r}" if action is _UNSET else f"state {state!r}, action {action!r}"


def _describe_cause(error: Exception, outcome: Any) -> str:
    """An error that did not pass through the user's code comes from what that code returned."""
    frames = traceback.walk_tb(error.__traceback__)
    if isinstance(error, InputError) or any(frame.f_code.co_filename != __file__ for frame, _ in frames):
        return describe_failure(error)
    if outcome is _UNSET:
        return f"{error}. list_outcomes(state, action) must yield outcomes, and actions(state) return a list."
    return f"an outcome must be (probability, hashable next_state, reward), but got {outcome!r} ({error})."
