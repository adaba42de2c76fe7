"""Write Cassandra's format, in the subset that SARSOP and pomdp-solve interpret identically."""

from collections.abc import Iterator

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Names, Spaces
from tiderl.io.models.cassandra_comment import format_comment, make_valid_names
from tiderl.io.models.equivalents import group_by_transition, make_expressible


def format_cassandra(model: Model, as_mdp: bool) -> tuple[str, list[str]]:
    """The text of a `.pomdp` or `.mdp` file, and a warning for each part that other tools will not see."""
    if as_mdp and not model.fully_observed:
        raise InputError("this model hides its state, which an .mdp file cannot say. Save it as .pomdp.")
    written = make_expressible(model)
    names = {"states": make_valid_names(written.states), "actions": make_valid_names(written.actions)}
    if not as_mdp:
        names["observations"] = make_valid_names(written.observations)
    # Costs become negative rewards, since SARSOP reads "values: cost" and then maximises all the same.
    lines = [f"discount: {_format_decimal(model.discount)}", "values: reward"]
    lines += [f"{kind}: {len(members) if members[0] == '0' else ' '.join(members)}" for kind, members in names.items()]
    start = _format_start(written.initial, names["states"], as_mdp)
    body = "\n".join([*lines, *start, *_format_entries(written, names), ""])
    is_start_lost = not start and len(written.states) > 1
    warnings = list(_list_warnings(model, as_mdp, is_start_lost))
    text = "".join(f"# {warning}\n" for warning in warnings) + body
    if written is model and not (warnings or is_start_lost) and _is_lossless(model, names):
        return text, warnings
    return f"{text}\n{format_comment(model, body, is_start_lost, with_outcomes=written is not model)}", warnings


def _format_start(initial: Array, states: Names, as_mdp: bool) -> list[str]:
    """An MDP can only name one state. One state needs no start, and "start: 1.0" could be taken for an index."""
    if len(states) == 1 or (as_mdp and np.count_nonzero(initial) > 1):
        return []
    if as_mdp:
        return [f"start: {states[initial.argmax()]}"]
    return [f"start: {' '.join(map(_format_decimal, np.minimum(initial, 1).tolist()))}"]


def _list_warnings(model: Model, as_mdp: bool, is_start_lost: bool) -> Iterator[str]:
    if model.costs:
        yield "The costs are written as negative rewards, so other tools report minus the cost."
    if model.horizon is not None:
        yield f"Other tools will miss the horizon of {model.horizon:,} steps, which this format cannot hold."
    if is_start_lost and (np.ptp(model.initial) > 0 or model.table.ends.any()):
        yield "Other tools will miss the start's probabilities, since an .mdp file can only name one start state."
    first = model.first_observation
    if not as_mdp and first is not None and len(np.unique(first[model.initial > 0])) > 1:
        remedy = " An .mdp file keeps it." if model.fully_observed else ""
        yield f"Other tools will miss what is seen before the first action, so their values may be lower.{remedy}"
    if not model.allowed.all():
        yield "Other tools will miss that some actions are unavailable: each acts as its state's first available one."


def _is_lossless(model: Model, names: dict[str, Names]) -> bool:
    """Whether the entries alone give this model back, with its names."""
    spaces = Spaces(
        actions=names["actions"],
        observations=names.get("observations", names["states"]),
        observes_first="observations" not in names,
        action_type="integer" if names["actions"][0] == "0" else "name",
    )
    return model.states == names["states"] and model.spaces == spaces and not (model.estimated or model.must_terminate)


def _format_decimal(value: float) -> str:
    return np.format_float_positional(value, trim="0") if "e" in (text := repr(value)) else text


def _format_entries(model: Model, names: dict[str, Names]) -> Iterator[str]:
    outcomes = model.table
    rows = outcomes.rows
    action_count = len(model.actions)
    groups = group_by_transition(model)
    states = np.array(names["states"], object)
    fields = [
        np.array(names["actions"], object)[rows % action_count],
        states[rows // action_count],
        states[outcomes.target],
    ]
    # Rounding can give a probability slightly above 1, which other parsers reject.
    yield from _format_lines("T", fields, np.minimum(groups.weight, 1)[groups.group], groups.first)
    if "observations" in names:
        fields.append(np.array(names["observations"], object)[outcomes.observation])
        reached, examples = np.unique(groups.arrival, return_index=True)
        emitting = np.flatnonzero(np.isin(groups.group, examples))
        yield from _format_lines("O", [fields[0], *fields[2:]], np.minimum(groups.emission, 1), emitting)
        for arrival in np.setdiff1d(np.arange(len(states) * action_count), reached).tolist():
            state, action = divmod(arrival, action_count)  # It is unreachable, but its row must sum to 1.
            yield f"O: {names['actions'][action]} : {states[state]} : {names['observations'][0]} 1.0"
    row_starts = outcomes.offsets[:-1]
    first_reward = outcomes.reward[row_starts]
    yield from _format_lines(
        "R", fields[:2], outcomes.reward, row_starts[first_reward != 0], " : *" * (len(fields) - 2)
    )
    yield from _format_lines("R", fields, outcomes.reward, np.flatnonzero(outcomes.reward != first_reward[rows]))


def _format_lines(key: str, fields: list[Array], values: Array, selected: Array, suffix: str = "") -> list[str]:
    """An empty line, and an entry for each selected outcome."""
    parts = zip(*(field[selected] for field in fields), values[selected].tolist(), strict=True)
    return ["", *(f"{key}: {' : '.join(part[:-1])}{suffix} {_format_decimal(part[-1])}" for part in parts)]
