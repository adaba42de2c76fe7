"""Flatten a model whose distributions are products of factors, and whose rewards are sums of them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Names, Spaces, parse_names
from tiderl.core.model.table import OutcomeTable
from tiderl.io.models.tokens import NameSet
from tiderl.io.models.wildcard_array import (
    IndexSample,
    SparseRows,
    WildcardArray,
    is_unnormalized,
    list_representative_rows,
    ravel_indices,
)

_BATCH_ROWS = 2**16  # The (state, action) pairs that are flattened together, sized for the CPU cache.
_MAX_SAMPLE_CELLS = 2**18
_NO_OBSERVATION = "<start>"


class Factor(NamedTuple):
    """The conditional distribution of a variable, or a reward function, whose last axis has length 1."""

    line: int
    variable: str
    parents: list[str]
    cells: WildcardArray


class FactoredVariables(NamedTuple):
    """The variables' values, and their names by role. A state variable has one name before a step, and one after."""

    values: dict[str, NameSet]
    before: list[str]
    after: list[str]
    actions: list[str]
    visible: list[str]  # Those of `after` that the agent sees.
    observations: list[str]

    def get_shape(self, names: list[str]) -> list[int]:
        return [self.values[name].size for name in names]

    def count_values(self, names: list[str]) -> int:
        return math.prod(self.get_shape(names))

    def list_joint_names(self, names: list[str]) -> Names:
        """A name for every joint value, the last variable fastest."""
        joined = map(",".join, product(*(self.values[name].list_names() for name in names)))
        return parse_names("joint values", joined) if names else ("nothing",)


class FactoredModel(NamedTuple):
    """A dynamic Bayesian network with rewards. Factors are in topological order."""

    variables: FactoredVariables
    start: list[Factor]
    step: list[Factor]
    rewards: list[Factor]


def flatten_model(factored: FactoredModel, discount: float) -> Model:
    """The model over joint values. The factors are validated before memory is allocated."""
    variables = factored.variables
    _validate_sample(variables, factored.start, [])
    _validate_sample(variables, factored.step, variables.before + variables.actions)
    partial = _PartialOutcomes(variables, [], np.zeros(1, np.int64))
    for factor in factored.start:
        partial.expand_variable(factor, None)
    state_count = variables.count_values(variables.before)
    start = np.bincount(partial.ravel_indices(variables.before), partial.weight, state_count)
    outcomes = _build_outcomes(factored)
    observations, first = _build_observations(variables)
    spaces = Spaces(variables.list_joint_names(variables.actions), observations, observes_first=first is not None)
    return Model.checked(outcomes, start, discount, variables.list_joint_names(variables.before), spaces, first)


def _build_observations(variables: FactoredVariables) -> tuple[Names, Array | None]:
    """The names of the observations, and what each state shows before the first action, if any variable is visible."""
    names = variables.list_joint_names(variables.visible + variables.observations)
    if not variables.visible:
        return names, None
    states = np.arange(variables.count_values(variables.after))
    first = _PartialOutcomes(variables, variables.after, states).ravel_indices(variables.visible)
    if variables.count_values(variables.observations) == 1:
        return names, first.astype(INDEX)
    initial_names = [f"{name},{_NO_OBSERVATION}" for name in variables.list_joint_names(variables.visible)]
    return parse_names("observations", [*names, *initial_names]), (first + len(names)).astype(INDEX)


def _validate_sample(variables: FactoredVariables, factors: list[Factor], given: list[str]) -> None:
    """Check the sums of representative rows, and a lower bound on the number of outcomes."""
    min_outcomes = float(variables.count_values(given))
    excess = 1.0  # The largest ratio of a factor's mean row size to its smallest.
    for factor in factors:
        *parents, columns = (IndexSample.from_named(size, factor.cells.named_indices) for size in factor.cells.shape)
        if math.prod(len(sample.members) for sample in (*parents, columns)) > _MAX_SAMPLE_CELLS:
            continue
        prefix, multiplicities = list_representative_rows(parents)
        with _locate_errors(factor):
            distribution = factor.cells.get_rows(prefix, len(multiplicities), columns)
            repeats = columns.select_members(distribution.indices).multiplicities
            sums = distribution.sum_rows(distribution.data * repeats)
            sizes = distribution.sum_rows(repeats)
            all_reached = set(factor.parents) <= set(given)
            if all_reached or is_unnormalized(sums).all():  # An unreachable row may hold anything.
                _require_sums(variables, factor, prefix, sums)
            min_size = sizes[~is_unnormalized(sums)].min()
            min_outcomes *= min_size
            if all_reached:
                excess = max(excess, np.average(sizes, weights=multiplicities) / min_size)
            limits.require_within("or more outcomes", round(min_outcomes * excess), limits.OUTCOMES)


def _build_outcomes(factored: FactoredModel) -> OutcomeTable:
    variables = factored.variables
    given = variables.before + variables.actions
    pairs = variables.count_values(given)
    for factor in factored.step + factored.rewards:
        factor.cells.prepare_lookups(pairs)
    tables = [_tabulate_factor(variables, factor) for factor in factored.step]
    offsets = np.zeros(pairs + 1, INDEX)
    columns = [bytearray() for _ in range(5)]  # These grow in place; concatenation would double the memory.
    total = 0
    for first in range(0, pairs, _BATCH_ROWS):
        rows = np.arange(first, min(first + _BATCH_ROWS, pairs), dtype=np.int32)
        partial = _PartialOutcomes(variables, given, rows, total)
        for factor, distribution in zip(factored.step, tables, strict=True):
            partial.expand_variable(factor, distribution)
        count = len(partial.row)
        reward = np.zeros(count)
        for factor in factored.rewards:
            parents = [partial.values[name] for name in factor.parents]
            reward += factor.cells.get_values([*parents, np.zeros(count, np.int8)])
        target = partial.ravel_indices(variables.after)
        observation = partial.ravel_indices(variables.visible + variables.observations)
        ends = np.zeros(count, bool)
        part = table.from_columns(len(rows), partial.row, target, observation, partial.weight, reward, ends)
        offsets[first + 1 : first + 1 + len(rows)] = total + part.offsets[1:]
        for column, values in zip(columns, part[1:], strict=True):
            column.extend(values.data)
        total += count
    arrays = (np.frombuffer(column, like.dtype) for column, like in zip(columns, part[1:], strict=True))
    return OutcomeTable(offsets, *arrays)


class _FactorRows(NamedTuple):
    """Rows of a factor: the values of the parents, the probabilities scaled to sum to 1, and their sums before."""

    prefix: list[Array]
    distribution: SparseRows
    sums: Array


def _tabulate_factor(variables: FactoredVariables, factor: Factor) -> _FactorRows | None:
    """A row for every joint value of the parents, or None if there are too many to keep."""
    count = variables.count_values(factor.parents)
    if count > _BATCH_ROWS or count * factor.cells.shape[-1] > limits.OUTCOMES:
        return None
    prefix = list(_PartialOutcomes(variables, factor.parents, np.arange(count)).values.values())
    return _FactorRows(prefix, *factor.cells.get_rows(prefix, count).normalize_rows())


class _PartialOutcomes:
    """Partial outcomes, which grow by one variable at a time. Each has a row, a weight and its variables' values."""

    def __init__(
        self, variables: FactoredVariables, given: list[str], joint_values: Array, earlier_count: int = 0
    ) -> None:
        self._variables = variables
        self._earlier_count = earlier_count  # The outcomes of earlier batches count towards the limit.
        self.row = np.arange(len(joint_values))
        self.weight = np.ones(len(joint_values))
        self.values = dict.fromkeys(given, joint_values)
        for name in reversed(given):
            size = variables.values[name].size
            rest = joint_values // size
            self.values[name] = (joint_values - rest * size).astype(_get_index_dtype(size))
            joint_values = rest

    def ravel_indices(self, names: list[str]) -> Array:
        return ravel_indices([self.values[name] for name in names], self._variables.get_shape(names), len(self.row))

    def expand_variable(self, factor: Factor, tabulated: _FactorRows | None) -> None:
        """Split each partial outcome by the values that the factor's variable can take."""
        with _locate_errors(factor):
            if tabulated is None:
                prefix = [self.values[name] for name in factor.parents]
                distribution, sums = factor.cells.get_rows(prefix, len(self.row)).normalize_rows()
                source = np.arange(len(self.row))
            else:
                prefix, distribution, sums = tabulated
                source = self.ravel_indices(factor.parents).astype(np.intp)
            if is_unnormalized(sums).any():
                _require_sums(self._variables, factor, [axis[source] for axis in prefix], sums[source])
            values = distribution.indices.astype(_get_index_dtype(factor.cells.shape[-1]))
            sizes = np.diff(distribution.indptr)
            if (sizes == 1).all():
                self.values[factor.variable] = values[source]
                if (distribution.data != 1).any():
                    self.weight *= distribution.data[source]
                return
            limits.require_within("or more outcomes", self._earlier_count + int(sizes[source].sum()), limits.OUTCOMES)
        parent, entry = table.expand_rows(distribution.indptr, source)
        if len(parent) > len(source):
            self.row = self.row[parent]
            self.weight = self.weight[parent]
            self.values = {name: column.take(parent) for name, column in self.values.items()}
        self.weight *= distribution.data[entry]
        self.values[factor.variable] = values[entry]


def _get_index_dtype(size: int) -> type[np.integer]:
    return np.uint8 if size <= 256 else np.int32


def _require_sums(variables: FactoredVariables, factor: Factor, prefix: list[Array], sums: Array) -> None:
    for row in np.flatnonzero(is_unnormalized(sums))[:1]:
        pairs = zip(factor.parents, prefix, strict=True)
        case = " ".join(variables.values[parent].get_name(int(axis[row])) for parent, axis in pairs)
        given = f" given {quote_name(case)}" if factor.parents else ""
        raise InputError(f"the probabilities of {quote_name(factor.variable)}{given} sum to {sums[row]:.8g}, not 1.")


@contextmanager
def _locate_errors(factor: Factor) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"line {factor.line}: {error}") from None
