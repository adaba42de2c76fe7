"""Read the UMB files that Storm and PRISM export, with a goal and a reward structure as the objective."""

from typing import Any

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import InputError, format_names, quote_name, require_choice
from tiderl._base.files import FilePath
from tiderl.core.model import table
from tiderl.core.model.assembly import ObservationSpec
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import LabeledNames, Names, make_numbered_names, parse_names
from tiderl.core.model.validation import require_size
from tiderl.io.models.state_formula import find_satisfying_states
from tiderl.io.models.umb_archive import UmbArchive


def read_umb(
    path: FilePath, discount: float | None, *, goal: str | None = None, reward: str | None = None, costs: bool = False
) -> Model:
    """Read a DTMC, MDP or POMDP. The start is uniform over the initial states.

    Args:
        path: The archive.
        discount: The discount factor; 1 if None.
        goal: A label or a state formula. Entering a goal state ends the episode. Without `reward` that pays 1, so the
            value is PRISM's `P=? [F goal]`.
        reward: The name of a reward structure. With `goal`, the value is PRISM's `R{reward}=? [F goal]`.
        costs: Whether to minimise the value.
    """
    if not isinstance(costs, bool):
        raise InputError(f"costs must be true or false, not {costs!r}. Name the reward structure with reward=.")
    archive = UmbArchive(path)
    system = archive.system
    is_goal = _find_goal_states(archive, goal, reward)
    choice_offsets = archive.get_offsets("state-to-choices.bin", system.state_count, system.choice_count)
    branch_offsets = archive.get_offsets("choice-to-branches.bin", system.choice_count, system.branch_count)
    choice_state = table.compute_row_indices(choice_offsets)
    branch_choice = table.compute_row_indices(branch_offsets)
    branch_state = choice_state[branch_choice]
    actions, choice_action = _assign_actions(archive, choice_state, choice_offsets)
    require_size(system.state_count, len(actions))

    # A goal state loops to itself, so that nothing follows it even if it is a start state.
    target = archive.get_indices("branch-to-target.bin", "<u8", system.branch_count, system.state_count)
    target = np.where(is_goal[branch_state], branch_state, target)
    rewards = is_goal[target].astype(float)
    if reward is not None:
        indices: dict[str, Any] = {"states": branch_state, "choices": branch_choice, "branches": slice(None)}
        parts = archive.get_rewards(archive.list_annotations("rewards")[reward])
        rewards = np.where(is_goal[branch_state], 0.0, sum(part[indices[entity]] for entity, part in parts.items()))

    states = _name_states(archive)
    observed = _read_observations(archive, states)
    assert observed.first is not None
    outcomes = table.from_columns(
        system.state_count * len(actions),
        rows=(choice_state * len(actions) + choice_action)[branch_choice],
        target=target,
        observation=observed.first[target],
        weight=archive.get_array("branch-to-probability.bin", "<f8", system.branch_count),
        reward=rewards,
        ends=is_goal[target],
    )
    is_initial = archive.get_state_mask("state-is-initial.bin")
    if not is_initial.any():
        raise InputError("the model has no initial state.")
    spaces = observed.build_spaces(len(actions) if actions == make_numbered_names(len(actions)) else actions, actions)
    start = is_initial / is_initial.sum()
    model = Model.checked(outcomes, start, 1 if discount is None else discount, states, spaces, observed.first, costs)
    return model.with_parts(must_terminate=goal is not None and reward is not None)


def _find_goal_states(archive: UmbArchive, goal: str | None, reward: str | None) -> Array:
    """Check the objective, and return a mask of the goal states."""
    reward_names = archive.list_annotations("rewards")
    if goal is None and reward is None:
        raise InputError(
            "a UMB file needs an objective: goal=LABEL, reward=NAME or both (--set on the command line). Its labels "
            f"are {format_names(archive.list_annotations('aps')) or 'none'}, and its reward structures "
            f"{format_names(reward_names) or 'none'}."
        )
    if reward is not None:
        require_choice("reward structure", reward, reward_names)
    if goal is None:
        return np.zeros(archive.system.state_count, bool)
    is_goal = find_satisfying_states(archive, str(goal))
    if not is_goal.any():
        raise InputError(f"no state satisfies goal={quote_name(goal)}.")
    return is_goal


def _assign_actions(archive: UmbArchive, choice_state: Array, choice_offsets: Array) -> tuple[Names, Array]:
    """The action names, and the action of each choice. Without labels, a state's choices are numbered from 0."""
    if labeled := archive.get_choice_labels():
        labels, choice_label = labeled
        # Choices of one state may share a label. Each repetition becomes an action of its own, as in "send#2".
        keys = choice_state * len(labels) + choice_label
        order = np.argsort(keys, kind="stable")
        repetition = np.empty_like(keys)
        repetition[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
        distinct, choice_action = np.unique(choice_label * len(keys) + repetition, return_inverse=True)
        if len(distinct) * archive.system.state_count <= limits.PAIRS:
            pairs = (divmod(key, len(keys)) for key in distinct.tolist())
            names = [(labels[label] or "<unlabeled>") + f"#{count + 1}" * (count > 0) for label, count in pairs]
            return parse_names("actions", names), choice_action
    choice_action = np.arange(len(choice_state)) - choice_offsets[choice_state]
    return make_numbered_names(int(choice_action.max(initial=-1)) + 1), choice_action


def _name_states(archive: UmbArchive) -> Names:
    """The states' valuations, with a column for each variable, if they are distinct. Otherwise their indices."""
    if variables := archive.variables:
        template = "{}" if len(variables) == 1 else f"[{', '.join(['{}'] * len(variables))}]"
        names = tuple(map(template.format, *(values.tolist() for values in variables.values())))  # noqa: B912
        if len(set(names)) == len(names):
            return LabeledNames(names, columns=tuple(variables))
    return make_numbered_names(archive.system.state_count)


def _read_observations(archive: UmbArchive, states: Names) -> ObservationSpec:
    count = archive.system.observation_count
    if not count:
        return ObservationSpec.from_states(states)
    names = parse_names("observations", count)
    first = archive.get_indices("observations/states/values.bin", "<u8", len(states), count)
    return ObservationSpec(names, first.astype(INDEX))
