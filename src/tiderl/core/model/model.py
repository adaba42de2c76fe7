"""A model: one sparse table of outcomes, with names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import EllipsisType
from typing import Any

import numpy as np
import numpy.typing as npt
lazy from scipy.sparse import csr_array

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array, convert_to_floats, make_read_only, normalize_distributions
from tiderl._base.errors import InputError, require_discounted, require_number
from tiderl._base.progress import Progress, show_progress
from tiderl._linalg.bellman import Mdp
from tiderl.core.model import assembly, shapes, table
from tiderl.core.model.assembly import ObservationSpec
from tiderl.core.model.criterion import Criterion, Horizon, parse_horizon
from tiderl.core.model.exploration import ActionSource, StateExplorer, StepFunction
from tiderl.core.model.spaces import NameIndex, Names, Spaces, find_permutation, get_columns, parse_names
from tiderl.core.model.table import OutcomeTable, convert_to_mdp
from tiderl.core.model.validation import NameList, describe_row, require_size, resolve_names, validate_outcomes


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A finite MDP or POMDP. It is immutable: `replace` and `mix` return new models.

    Each state and action has a list of outcomes: (next state, observation, reward, probability, ends). An action with
    no outcomes is unavailable in that state. Build one with `from_function`, `from_arrays`, `from_outcomes` or
    `tiderl.load`. States, actions and observations may be labelled by any hashable values.

    Attributes:
        states: The names of the states.
        discount: The discount factor, from 0 to 1.
        horizon: The number of steps after which nothing counts, or None.
        costs: Whether the numbers are costs to minimise. All values are reported in the model's own sign.
        fully_observed: Whether the agent sees the state from the first step on.
        estimated: Whether it was fitted to data, so that values in it are estimates.
        must_terminate: Whether an episode that never ends has the undiscounted value +∞, even if all its rewards
            are 0. This is PRISM's definition of the reward until a goal.
    """

    table: OutcomeTable  # Its rewards are always maximised: costs are negated.
    initial: Array
    discount: float
    states: Names
    spaces: Spaces
    first_observation: Array | None
    fully_observed: bool
    costs: bool
    horizon: int | None = None
    estimated: bool = False
    # The terminal states' rewards, in the model's own sign. The table includes them times the discount.
    final_rewards: Array | None = field(default=None, kw_only=True)
    must_terminate: bool = field(default=False, kw_only=True)

    @staticmethod
    def from_function(
        list_outcomes: StepFunction,
        start: Any,
        actions: ActionSource,
        discount: float = 1,
        *,
        costs: bool = False,
        horizon: int | None = None,
        max_states: int = limits.STATES,
        progress: Progress | None = None,
    ) -> Model:
        """Build a model from a step function, over the states that are reachable from the start.

        Numbers and tuples are put in sorted order, and other states in order of discovery: see `state_labels`. The
        fields of a named tuple or a dataclass become the columns of an exported policy.

        Args:
            list_outcomes: `list_outcomes(state, action)` yields `(probability, next_state, reward)`, optionally
                followed by `terminated` and `observation`; see `Outcome`. If any outcome has an observation, the state
                is hidden. An action that yields nothing is unavailable.
            start: The first state, or a dict from states to their probabilities.
            actions: A list, or a function from a state to its actions. A state with no actions is terminal.
            discount: The discount factor.
            costs: Whether the rewards are costs to minimise.
            horizon: Count only this many steps.
            max_states: Raise an `InputError` as soon as more states than this are found.
            progress: Called with the fraction of the known states that are expanded. By default a bar on a terminal.

        Examples:
            >>> def list_outcomes(length, admit):
            ...     yield 0.4, min(length + admit, 5), 3 * admit - length
            ...     yield 0.6, max(length - 1, 0), -length
            >>> Model.from_function(list_outcomes, start=0, actions=[0, 1], discount=0.9)
            Model(6 states, 2 actions, fully observed, discount 0.9)
        """
        require_number("discount", discount, 0, 1)
        horizon = parse_horizon(horizon)
        explorer = StateExplorer(list_outcomes, start, actions, max_states)
        with show_progress("Exploring") as bar:
            arguments = explorer.explore_states(progress or bar)
        return Model.from_outcomes(**arguments, discount=discount, costs=costs, horizon=horizon)

    @staticmethod
    def from_arrays(
        transitions: Any,
        rewards: Any,
        start: npt.ArrayLike | None = None,
        discount: float = 0.9,
        *,
        emissions: npt.ArrayLike | None = None,
        terminal: npt.ArrayLike | None = None,
        allowed: npt.ArrayLike | None = None,
        states: NameList | None = None,
        actions: NameList | None = None,
        observations: NameList | None = None,
        costs: bool = False,
        horizon: int | None = None,
    ) -> Model:
        """Build a model from arrays.

        Args:
            transitions: `P[s, a, s']`, a SciPy sparse matrix with row `s * actions + a`, or a list of one sparse
                matrix for each action. Sparse ones are never made dense. `P[a, s, s']` is read too, unless there are
                as many actions as states: then pass `P.transpose(1, 0, 2)`.
            rewards: `R[s]`, `R[s, a]` or `R[s, a, s']`, dense or sparse. −∞ marks an unavailable action. With `R[s]`,
                entering a terminal state T adds `discount × R[T]`.
            start: The distribution of the first state. Uniform by default.
            discount: The discount factor.
            emissions: What the agent observes, if not the state. Either one observation index for each state, which
                is also seen before the first action, or probabilities `O[s', y]` or `O[a, s', y]`, which are not.
            terminal: A mask of the states that end the episode when entered. Their rows may be empty.
            allowed: A mask `[s, a]` of the available actions. The rows of the others are ignored.
            states: A label for each state. Numbers by default.
            actions: A label for each action.
            observations: A label for each observation.
            costs: Whether `rewards` holds costs to minimise.
            horizon: Count only this many steps.

        Examples:
            >>> Model.from_arrays([[[0, 1]], [[0, 1]]], [-1, 10], start=[1, 0], terminal=[False, True]).rewards[0]
            array([8.])
        """
        require_number("discount", discount, 0, 1)
        matrix = shapes.parse_transitions(transitions)
        reward_array = shapes.parse_rewards(rewards, matrix.state_count, matrix.action_count, matrix.action_first)
        state_names = resolve_names("states", states, matrix.state_count)
        ends = assembly.parse_mask("terminal", terminal, (matrix.state_count,), False)
        available = assembly.parse_mask("allowed", allowed, (matrix.state_count, matrix.action_count), True)
        outcomes = assembly.drop_unavailable_actions(
            assembly.build_from_matrices(matrix, reward_array, ends, available), costs
        )
        final = None
        if ends.any() and reward_array.by_state:
            final = np.where(ends, reward_array.values, 0.0)
            outcomes = assembly.add_terminal_rewards(outcomes, discount * final)
        elif ends.any():
            shapes.check_terminal_rewards(reward_array, ends, outcomes, state_names)
        observed = ObservationSpec.from_states(state_names)
        if emissions is not None:
            outcomes, observed = assembly.apply_emissions(outcomes, emissions, observations, matrix.state_count)
        elif observations is not None:
            raise InputError("observations names what `emissions` gives, so it cannot apply without them.")
        spaces = observed.build_spaces(actions, resolve_names("actions", actions, matrix.action_count))
        model = Model.checked(outcomes, start, discount, state_names, spaces, observed.first, costs, horizon)
        return model if final is None else model.with_parts(final_rewards=final)

    @staticmethod
    def from_outcomes(
        *,
        state: npt.ArrayLike,
        action: npt.ArrayLike,
        next_state: npt.ArrayLike,
        probability: npt.ArrayLike,
        reward: npt.ArrayLike,
        states: NameList,
        actions: NameList,
        discount: float,
        start: npt.ArrayLike | None = None,
        ends: npt.ArrayLike = False,
        observation: npt.ArrayLike | None = None,
        observations: NameList | None = None,
        first_observation: npt.ArrayLike | None = None,
        costs: bool = False,
        horizon: int | None = None,
    ) -> Model:
        """Build a model from columns with one entry for each outcome. The columns broadcast against each other.

        States, actions and observations are indices into `states`, `actions` and `observations`, each of which is a
        count or a list of labels. Without `observation` the agent sees the state. `first_observation[s]`, if given,
        is seen before the first action.

        Examples:
            >>> Model.from_outcomes(
            ...     state=[0, 1], action=0, next_state=[1, 0], probability=1, reward=1,
            ...     states=2, actions=1, discount=0.5,
            ... )
            Model(2 states, 1 actions, fully observed, discount 0.5)
        """
        require_size(*(count if isinstance(count, int | np.integer) else 1 for count in (states, actions)))
        state_names = parse_names("states", states)
        action_names = parse_names("actions", actions)
        state_count = len(state_names)
        action_count = len(action_names)
        require_size(state_count, action_count)
        observed = _parse_observations(state_names, observation is not None, observations, first_observation)
        columns = [
            assembly.parse_indices("state", state, state_count),
            assembly.parse_indices("action", action, action_count),
            assembly.parse_indices("next_state", next_state, state_count),
            assembly.parse_indices(
                "observation", next_state if observation is None else observation, len(observed.names)
            ),
            convert_to_floats("probability", probability),
            convert_to_floats("reward", reward),
            convert_to_floats("ends", ends) != 0,
        ]
        outcomes = assembly.drop_unavailable_actions(
            assembly.build_from_columns(state_count * action_count, action_count, columns), costs
        )
        spaces = observed.build_spaces(actions, action_names)
        return Model.checked(outcomes, start, discount, state_names, spaces, observed.first, costs, horizon)

    @staticmethod
    def checked(
        outcomes: OutcomeTable,
        start: Any,
        discount: float,
        states: Names,
        spaces: Spaces,
        first_observation: Array | None,
        costs: bool = False,
        horizon: int | None = None,
        estimated: bool = False,
    ) -> Model:
        """Validate a table whose indices are in range, and whose rewards are in the model's own sign."""
        require_number("discount", discount, 0, 1)
        state_count = len(states)
        initial = (
            np.full(state_count, 1 / state_count)
            if start is None
            else convert_to_floats("start", start, (state_count,))
        )
        initial = normalize_distributions("start", initial)
        outcomes = validate_outcomes(outcomes, initial, states, spaces.actions)
        if costs:
            outcomes = outcomes._replace(reward=-outcomes.reward)
        fully_observed = (
            first_observation is not None
            and len(spaces.observations) == state_count
            and np.array_equal(first_observation, np.arange(state_count))
            and np.array_equal(outcomes.observation, outcomes.target)
        )
        return Model(
            table=outcomes,
            initial=initial,
            discount=float(discount),
            states=states,
            spaces=spaces,
            first_observation=first_observation,
            fully_observed=fully_observed,
            costs=costs,
            horizon=parse_horizon(horizon),
            estimated=estimated,
        )

    @property
    def actions(self) -> Names:
        """The names of the actions."""
        return self.spaces.actions

    @property
    def observations(self) -> Names:
        """The names of the observations."""
        return self.spaces.observations

    @property
    def state_labels(self) -> Sequence[Any]:
        """The states as they were given, such as tuples, in the order of `states`."""
        return self._state_index.labels

    @property
    def action_labels(self) -> Sequence[Any]:
        """The actions as they were given, in the order of `actions`."""
        return self.spaces.action_labels

    def find_state(self, state: Any) -> int:
        """The index of a state, given as its label or its name."""
        return self._state_index.find(state)

    @cached_property
    def _state_index(self) -> NameIndex:
        return NameIndex("state", self.states, self.state_columns)

    @property
    def state_columns(self) -> Names:
        """The names of the states' fields, if the states are records."""
        return get_columns(self.states) or (self.spaces.columns if self.states == self.observations else ())

    @property
    def criterion(self) -> Criterion:
        """The discount and the horizon."""
        return Criterion(self.discount, self.horizon)

    @property
    def start(self) -> Array:
        """The distribution of the first state."""
        return make_read_only(self.initial)

    @property
    def allowed(self) -> Array:
        """A mask `[s, a]` of the available actions."""
        return self.mdp.reward > -np.inf

    @property
    def rewards(self) -> Array:
        """The expected reward (or cost) `R[s, a]`; 0 for an unavailable action."""
        return np.where(self.allowed, self.signed(self.mdp.reward), 0.0)

    @property
    def transitions(self) -> Any:
        """The transition probabilities as a SciPy sparse array with row `s * actions + a`."""
        outcomes = self.table
        shape = (len(outcomes.offsets) - 1, len(self.states))
        matrix = csr_array((outcomes.weight, outcomes.target.astype(np.int32), outcomes.offsets), shape, copy=True)
        matrix.sum_duplicates()
        return matrix

    @cached_property
    def mdp(self) -> Mdp:
        """The solvers' view of the table: discounted probabilities and expected rewards."""
        return convert_to_mdp(self.table, len(self.spaces.actions), self.discount)

    @cached_property
    def unlimited(self) -> Model:
        """This model without its horizon, for methods that need an infinite one."""
        return self if self.horizon is None else self.with_parts(horizon=None)

    def signed(self, value: Any) -> Any:
        """Convert a reward to the model's own sign, or back."""
        return 0.0 - value if self.costs else value

    def with_parts(self, **parts: Any) -> Model:
        """A copy with other values of some fields. They are not validated."""
        copy = self.with_table(self.table)
        vars(copy).pop("_state_index", None)
        vars(copy).update(parts)
        return copy

    def with_table(self, outcomes: OutcomeTable) -> Model:
        """A copy with other outcomes. They are not validated."""
        attributes = vars(self).copy()
        attributes["table"] = outcomes
        attributes.pop("mdp", None)  # Cached properties.
        attributes.pop("unlimited", None)
        copy = object.__new__(Model)
        object.__setattr__(copy, "__dict__", attributes)
        return copy

    def replace(
        self,
        *,
        transitions: Any = None,
        rewards: Any = None,
        start: npt.ArrayLike | None = None,
        discount: float | None = None,
        horizon: Horizon | EllipsisType = ...,
    ) -> Model:
        """A copy with some parts changed, in the shapes that `from_arrays` takes. `horizon=None` removes the horizon.

        New transitions keep the expected rewards, the terminal states, the available actions and what each state
        emits.

        Examples:
            >>> Model.from_arrays([[[1]]], [[1]]).replace(discount=1, horizon=30)
            Model(1 states, 1 actions, fully observed, discount 1, horizon 30)
        """
        horizon = self.horizon if horizon is ... else parse_horizon(horizon)
        discount = self.discount if discount is None else discount
        require_number("discount", discount, 0, 1)
        if transitions is None and rewards is None and start is None and self.final_rewards is None:
            is_same = (discount, horizon) == (self.discount, self.horizon)
            return self if is_same else self.with_parts(discount=float(discount), horizon=horizon)
        outcomes, final = self._replace_outcomes(transitions, rewards)
        if final is not None:
            outcomes = assembly.add_terminal_rewards(outcomes, discount * final)
        model = Model.checked(
            assembly.drop_unavailable_actions(outcomes, self.costs),
            self.initial if start is None else start,
            discount,
            self.states,
            self.spaces,
            self.first_observation,
            self.costs,
            horizon,
            self.estimated,
        )
        return model.with_parts(final_rewards=final, must_terminate=self.must_terminate)

    def _replace_outcomes(self, transitions: Any, rewards: Any) -> tuple[OutcomeTable, Array | None]:
        """The outcomes in the model's own sign, and separately the rewards of the terminal states."""
        state_count = len(self.states)
        action_count = len(self.actions)
        outcomes = self.table._replace(reward=self.signed(self.table.reward))
        final = self.final_rewards if rewards is None else None
        if final is not None:
            outcomes = assembly.add_terminal_rewards(outcomes, -self.discount * final)
        if transitions is None and rewards is None:
            return outcomes, final
        matrix = None if transitions is None else shapes.parse_transitions(transitions)
        expected = table.sum_rows(outcomes.offsets, outcomes.weight * outcomes.reward) if rewards is None else None
        given = rewards if expected is None else expected.reshape(state_count, action_count)
        action_first = matrix is not None and matrix.action_first
        reward_array = shapes.parse_rewards(given, state_count, action_count, action_first)
        if matrix is None:
            outcomes = outcomes._replace(reward=reward_array.get_values(outcomes.rows, outcomes.target))
        elif (matrix.state_count, matrix.action_count) != (state_count, action_count):
            dense, sparse = (state_count, action_count, state_count), (state_count * action_count, state_count)
            raise InputError(f"transitions must have shape {dense}, or {sparse} if sparse.")
        else:
            terminal = assembly.find_terminal_states(self.table, state_count)
            rebuilt = assembly.build_from_matrices(matrix, reward_array, terminal, self.allowed)
            observed = ObservationSpec(self.observations, self.first_observation)
            outcomes = assembly.copy_emissions(rebuilt, self.table, observed, state_count)
        if rewards is not None and outcomes.ends.any():
            if reward_array.by_state:
                terminal = assembly.find_terminal_states(outcomes, state_count)
                return outcomes, np.where(terminal, reward_array.values, 0.0)
            assembly.check_replaced_terminal_rewards(outcomes, self.initial, self.states)
        return outcomes, final

    def mix(self, other: Model, share: float) -> Model:
        """The model that acts as `other` with probability `share`, and as this one otherwise. Names are matched.

        Examples:
            >>> low, high = (Model.from_arrays([[[1]]], [[reward]]) for reward in (0, 8))
            >>> low.mix(high, 0.25).rewards
            array([[2.]])
        """
        if not 0 <= share <= 1:
            require_number("share", share, 0, 1)
        other = self.require_like(other)
        outcomes = table.combine_tables(self.table, 1.0 - share, other.table, float(share))
        if other.initial is self.initial and self.final_rewards is other.final_rewards:
            return self.with_table(outcomes)
        own_final, other_final = (
            0.0 if model.final_rewards is None else model.final_rewards for model in (self, other)
        )
        final = own_final + share * (other_final - own_final)
        initial = self.initial + share * (other.initial - self.initial)
        return self.with_parts(table=outcomes, initial=initial, final_rewards=final if np.ndim(final) else None)

    def ordered_like(self, other: Model) -> Model:
        """This model with its states, actions and observations in the order of another's names.

        If only one of the two has the default numbers for names, they are matched by index.
        """
        if self.states == other.states and self.spaces == other.spaces:
            return self
        state = find_permutation("states", self.states, other.states)
        action = find_permutation("actions", self.actions, other.actions)
        observation = find_permutation("observations", self.observations, other.observations)
        if self.fully_observed and other.fully_observed:
            observation = state
        old = self.table
        old_state, old_action = np.divmod(old.rows, len(action))
        rows = state[old_state] * len(action) + action[old_action]
        columns = (state[old.target], observation[old.observation], old.weight, old.reward, old.ends)
        order = np.argsort(state)
        return self.with_parts(
            table=table.from_columns(len(state) * len(action), rows, *columns),
            initial=self.initial[order],
            states=other.states,
            spaces=other.spaces,
            first_observation=None
            if self.first_observation is None
            else observation[self.first_observation][order].astype(INDEX),
            final_rewards=None if self.final_rewards is None else self.final_rewards[order],
        )

    def require_like(self, other: object) -> Model:
        """`other` in this model's order and with its horizon. It may differ only in probabilities and rewards."""
        if not isinstance(other, Model):
            raise InputError(f"expected a Model, but got {type(other).__name__}.")
        if other.horizon != self.horizon:
            other = other.with_parts(horizon=self.horizon)
        if (
            other.table.offsets is self.table.offsets
            and other.spaces is self.spaces
            and other.discount == self.discount
        ):
            return other
        other = other.ordered_like(self)
        for name in ("discount", "costs", "fully_observed"):
            if getattr(self, name) != getattr(other, name):
                raise InputError(f"the model's {name} changed from {getattr(self, name)} to {getattr(other, name)}.")
        if not np.array_equal(self.first_observation, other.first_observation):  # type: ignore[arg-type]
            raise InputError("what is observed before the first action changed.")
        changed = np.flatnonzero(self.allowed != other.allowed)
        if len(changed):
            raise InputError(f"the availability of {describe_row(changed[0], self.states, self.actions)} changed.")
        return other

    def require_discounted(self, job: str) -> None:
        require_discounted(self.discount, job)

    def __repr__(self) -> str:
        visibility = "fully observed" if self.fully_observed else f"{len(self.observations):,} observations"
        sizes = f"{len(self.states):,} states, {len(self.actions):,} actions"
        return f"Model({sizes}, {visibility}, {self.criterion}{', estimated' * self.estimated})"


def _parse_observations(
    states: Names, hidden: bool, observations: NameList | None, first: npt.ArrayLike | None
) -> ObservationSpec:
    if not hidden:
        if observations is not None or first is not None:
            raise InputError("observations and first_observation cannot apply without the column `observation`.")
        return ObservationSpec.from_states(states)
    if observations is None:
        raise InputError("with `observation`, give `observations` too: a count or a list of labels.")
    names = parse_names("observations", observations)
    if first is None:
        return ObservationSpec(names, None)
    first_indices = convert_to_floats("first_observation", first, (len(states),))
    return ObservationSpec(names, assembly.parse_indices("first_observation", first_indices, len(names)))
