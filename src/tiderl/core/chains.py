"""The long-run behaviour of Markov chains, periodic and multichain ones included."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy from scipy import sparse

from tiderl._base.arrays import INDEX, SUM_TOLERANCE, Array, convert_to_floats, normalize_distributions
from tiderl._base.errors import InputError
from tiderl._linalg import linear
from tiderl._linalg.bellman import to_single_action_mdp
from tiderl._linalg.components import find_components
from tiderl._linalg.sparse import Sparse, find_reachable
from tiderl.core.model import table

_TRANSIENT = -1


class MultichainError(InputError):
    """The chain has more than one closed class. `examples` holds a state from each."""

    def __init__(self, message: str, examples: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.examples = examples


def to_scipy(matrix: Sparse, column_count: int | None = None) -> Any:
    """Return a SciPy copy of `matrix`, which is square unless `column_count` is given."""
    row_count = len(matrix.offsets) - 1
    shape = (row_count, column_count or row_count)
    converted = sparse.csr_array((matrix.weight, matrix.target.astype(np.int32), matrix.offsets), shape, copy=True)
    converted.sum_duplicates()
    return converted


def from_scipy(matrix: Any) -> Sparse:
    matrix = matrix.tocsr()
    return Sparse(matrix.indptr.astype(INDEX), matrix.indices.astype(INDEX), matrix.data.astype(float))


def compute_long_run_occupancy(matrix: Sparse, start: Array) -> tuple[Array, Array]:
    """Return the expected visits to each transient state, and the long-run frequency of each recurrent one.

    A row that sums to less than 1 can end the chain, so the frequencies sum to the probability that it never ends.
    """
    sources = table.compute_row_indices(matrix.offsets)
    matrix = matrix._replace(weight=matrix.weight * find_reachable(matrix, start)[sources])
    classes = _label_closed_classes(matrix)
    is_recurrent = classes != _TRANSIENT
    visits = start
    if not is_recurrent.all():  # a recurrent state then counts only first entries into its class
        visits = linear.solve_occupancy(matrix._replace(weight=matrix.weight * ~is_recurrent[sources]), start)
    frequencies = np.zeros(len(start))
    if is_recurrent.any():
        labels = classes[is_recurrent]
        cycle_visits = _count_cycle_visits(matrix, classes)[is_recurrent]
        class_probabilities = np.bincount(labels, visits[is_recurrent])[labels]
        frequencies[is_recurrent] = class_probabilities * cycle_visits / np.bincount(labels, cycle_visits)[labels]
    return visits * ~is_recurrent, frequencies


def compute_stationary_distribution(matrix: Any, start: Array) -> Array:
    """Return the stationary distribution of a SciPy `matrix`, whose chain restarts from `start` whenever it ends."""
    chain = from_scipy(matrix)
    classes = np.where(find_reachable(chain, start), _label_closed_classes(chain), _TRANSIENT)
    labels, examples = np.unique(classes, return_index=True)
    examples = examples[labels != _TRANSIENT]
    if len(examples) > 1:
        message = f"the chain has {len(examples)} separate classes, so its stationary distribution is not unique."
        raise MultichainError(message, examples.tolist())
    visits, frequencies = compute_long_run_occupancy(chain, start)
    occupancy = frequencies if len(examples) else visits
    return occupancy / occupancy.sum()


def _label_closed_classes(matrix: Sparse) -> Array:
    """Label the states of each class that the chain never leaves. The other states are `_TRANSIENT`."""
    size = len(matrix.offsets) - 1
    labels = find_components(to_single_action_mdp(matrix, np.zeros(size))).labels.astype(np.int64)
    sources = table.compute_row_indices(matrix.offsets)
    is_open = np.zeros(size, bool)
    is_open[labels[sources[(labels[sources] != labels[matrix.target]) & (matrix.weight > 0)]]] = True
    is_open[labels[np.bincount(sources, matrix.weight, size) < 1 - 1e-12]] = True
    return np.where(is_open[labels], _TRANSIENT, labels)


def _count_cycle_visits(matrix: Sparse, classes: Array) -> Array:
    """Return the expected visits to each state between two returns to one reference state of its class.

    The system is well conditioned if the reference state is frequent, so a few power iterations choose it.
    """
    recurrent = np.flatnonzero(classes != _TRANSIENT)
    visits = (classes != _TRANSIENT).astype(float)
    transposed = to_scipy(matrix).T
    for _ in range(50):
        visits = (visits + transposed @ visits) / 2
    for _ in range(5):
        ranked = recurrent[np.lexsort((-visits[recurrent], classes[recurrent]))]
        is_reference = np.zeros(len(classes), bool)
        is_reference[ranked[np.diff(classes[ranked], prepend=_TRANSIENT) > 0]] = True
        interrupted = matrix._replace(weight=matrix.weight * ~is_reference[matrix.target])
        visits = linear.solve_occupancy(interrupted, is_reference.astype(float))
        if visits.max() < 1e3:
            break
    return visits


def cyclic_limit(matrices: Sequence[Any], start: Any = None) -> Array:
    """The cyclic limit distribution `[phase, state]` of a chain that uses `matrices[t % period]` at step t.

    Row ℓ is the long-run distribution at the steps of phase ℓ: `limit[ℓ + 1] = limit[ℓ] @ matrices[ℓ]`. The
    matrices may be dense or sparse. `start` is the distribution at step 0, uniform by default.

    Examples:
        >>> cyclic_limit([[[0, 1], [0, 1]], [[0.25, 0.75], [0.25, 0.75]]])
        array([[0.25, 0.75],
               [0.  , 1.  ]])
    """
    blocks = [
        sparse.csr_array(m if sparse.issparse(m) else np.atleast_2d(convert_to_floats("matrices", m))) for m in matrices
    ]
    if not blocks:
        raise InputError("a periodic chain needs at least one matrix.")
    period = len(blocks)
    size = blocks[0].shape[0]
    for phase, block in enumerate(blocks):
        if block.shape != (size, size):
            raise InputError(f"matrix {phase} must have shape {(size, size)}, not {block.shape}.")
        sums = block.sum(axis=1)
        is_invalid = ~(np.abs(sums - 1) <= SUM_TOLERANCE) | (block.min(axis=1).toarray().ravel() < 0)
        if is_invalid.any():
            row = is_invalid.argmax()
            raise InputError(f"row {row} of matrix {phase} is not a distribution: it sums to {sums[row]:g}.")
        blocks[phase] = sparse.diags_array(1 / sums) @ block
    initial = np.zeros(period * size)
    initial[:size] = (
        1 / size if start is None else normalize_distributions("start", convert_to_floats("start", start, (size,)))
    )
    whole = sparse.block_diag(blocks, format="csr")[:, np.roll(np.arange(period * size), size)]
    return period * compute_stationary_distribution(whole, initial).reshape(period, size)
