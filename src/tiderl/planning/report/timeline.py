"""The exact distribution of actions, states and observations at each time step under a policy."""

from typing import NamedTuple

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl.core.chains import to_scipy
from tiderl.core.exact.evaluation import build_induced_chain
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import Policy

_DEFAULT_STEPS = 50
_MAX_STEPS = 400
_MAX_ENTRIES = 3e7  # Steps times outcomes, which bounds the time and the memory.
_MAX_LINES = 7  # In one panel; the size of the palette.


class Timeline(NamedTuple):
    """Undiscounted probabilities by time step. An episode that has ended stays in its last state.

    Attributes:
        actions: `[step, action]`.
        observations: `[step, observation]`, of what is seen after the step's action.
        states: `[step + 1, state]`.
        ended: `[step + 1]`, the probability that the episode has ended.
    """

    actions: Array
    observations: Array
    states: Array
    ended: Array


class Panel(NamedTuple):
    """Curves over time: probabilities by name or, if `band` holds the 10% and 90% quantiles, one mean."""

    title: str
    curves: dict[str, Array]
    band: Array | None = None


def compute_timeline(model: Model, policy: Policy) -> Timeline:
    """Propagate the start distribution through the Markov chain that `policy` induces."""
    outcomes = model.table
    step_count = min(model.horizon or _DEFAULT_STEPS, _MAX_STEPS, max(10, int(_MAX_ENTRIES / len(outcomes.target))))
    chain = build_induced_chain(model.with_parts(discount=1.0, horizon=step_count), policy)
    transposed = to_scipy(chain.matrix).T
    state_count, action_count = len(model.states), len(model.actions)
    rows = outcomes.rows
    current = chain.start if chain.vertices_per_step == 1 else transposed @ chain.start
    absorbed = np.zeros(state_count)
    actions, observations, states, ended = [], [], [model.initial], [0.0]
    for _ in range(step_count):
        row_mass = np.bincount(chain.rows + 1, current, state_count * action_count + 1)[1:]
        mass = outcomes.weight * row_mass[rows]
        actions.append(row_mass.reshape(state_count, action_count).sum(axis=0))
        observations.append(np.bincount(outcomes.observation, mass * ~outcomes.ends, len(model.observations)))
        states.append(absorbed + np.bincount(outcomes.target, mass, state_count))
        absorbed += np.bincount(outcomes.target, mass * outcomes.ends, state_count)
        ended.append(absorbed.sum())
        if ended[-1] > 1 - 1e-9:
            break
        for _ in range(chain.vertices_per_step):
            current = transposed @ current
    return Timeline(np.array(actions), np.array(observations), np.array(states), np.array(ended))


def list_panels(model: Model, timeline: Timeline, columns: pl.DataFrame) -> list[Panel]:
    """The panels for the states' `columns`, for the states that are not records, and for the events."""
    is_record = columns.select(pl.any_horizontal(pl.all().is_not_null())).to_series().to_numpy()
    panels = []
    if len(model.states) <= _MAX_LINES:
        is_record = np.zeros_like(is_record)
    if is_record.any():
        panels += [_summarize_column(column.filter(is_record), timeline.states[:, is_record]) for column in columns]
    named = np.flatnonzero(~is_record)
    events = _select_curves([model.states[state] for state in named], timeline.states[:, named])
    panels.insert(0, Panel("probability of each state", events))
    is_shown = len(events) == 1 and np.allclose(timeline.ended, next(iter(events.values())), atol=0)
    if timeline.ended[-1] > 0 and not is_shown:
        panels.insert(0, Panel("probability that the episode has ended", {"ended": timeline.ended}))
    if not model.fully_observed:  # The commonest observation is the complement of the others.
        shown = np.delete(np.arange(len(model.observations)), timeline.observations.sum(axis=0).argmax())
        curves = _select_curves([model.observations[index] for index in shown], timeline.observations[:, shown])
        panels.append(Panel("probability of observing", curves))
    return [panel for panel in panels if panel.curves]


def _summarize_column(column: pl.Series, states: Array) -> Panel:
    values, codes = np.unique(column.to_numpy() if column.dtype.is_numeric() else column.to_list(), return_inverse=True)
    distribution = np.array([np.bincount(codes, probabilities, len(values)) for probabilities in states])
    if len(values) == 1:
        return Panel(column.name, {})
    if not column.dtype.is_numeric() or len(values) <= 3:
        return Panel(f"probability of each {column.name}", _select_curves(list(map(str, values)), distribution))
    with np.errstate(invalid="ignore"):  # NaN where no episode is in a state that has this column.
        distribution /= distribution.sum(axis=1, keepdims=True)
    band = values[[(distribution.cumsum(axis=1) >= level).argmax(axis=1) for level in (0.1, 0.9)]]
    return Panel(f"{column.name}: mean and middle 80%", {f"mean {column.name}": distribution @ values}, band)


def _select_curves(names: list[str], probabilities: Array) -> dict[str, Array]:
    """The columns of `probabilities[step, name]` that peak highest, in their original order."""
    peaks = probabilities.max(axis=0)
    selected = np.sort(np.argsort(-peaks, kind="stable")[:_MAX_LINES])
    return {names[index]: probabilities[:, index] for index in selected if peaks[index] > 0}
