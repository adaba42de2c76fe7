"""Solve the normal equations (Aᵀ D A) x = b, the linear system in each step of the best response.

A has the row `e_s − γ P(· | s, a)` for each state and action, and the exit's row `e_s`. D is diagonal. If the state
graph has small separators, a sparse Cholesky factor is cheap. Otherwise the model mixes fast, which suits conjugate
gradients.
"""

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import nonallocating_helper, nonallocating_kernel
from tiderl._linalg import cholesky, direct
from tiderl._linalg.bellman import Mdp
from tiderl._linalg.conjugate import run_conjugate_gradients
from tiderl._linalg.fronts import AssemblyTree, build_assembly_tree, build_dense_tree
from tiderl._linalg.graph import MAX_DENSE_ROWS, MAX_SEPARATOR_SIZE, StateGraph, is_expander

_TINY_SIZE = 20  # Up to this size, Gaussian elimination is as fast as the multifrontal code and compiles faster.
_DENSE_SIZE = 32
_SMALL_SIZE = 128  # Up to this size, a dense factor is cheaper than a minimum degree order.
_NARROW_SEPARATOR = 64
_ORDERING_COST = 45_000  # Of a minimum degree order on the smallest model, in nanoseconds per factorisation.
_MAX_FACTOR_ENTRIES = 500_000_000
_MAX_ITERATIONS = 5000
_MIN_ITERATIONS = 15  # Conjugate-gradient iterations at best.
_SLOW_MIXING_ITERATIONS = 60
_INTERIOR_POINT_ITERATIONS = 500
_NO_ROWS = np.empty(0, np.int64)


class SolverStrategy:
    """The choice of linear solver for one sparsity pattern. It switches to a factor if conjugate gradients are slow.

    With `is_exact` it avoids the two methods that can lose digits: `solve_dense_system` and Woodbury's identity.

    Attributes:
        is_tiny: Whether kernels call `solve_dense_system`.
        is_direct: Whether to factorise.
        tree: The symbolic factorisation, once it is known.
        dense_rows: The rows that `tree` omits.
        break_even_iterations: How many conjugate-gradient iterations cost as much as a factor. None until estimated.
    """

    def __init__(self, mdp: Mdp, is_exact: bool = False) -> None:
        state_count, action_count = mdp.reward.shape
        self.offsets = mdp.offsets
        self.target = mdp.target
        self.max_dense_rows = 0 if is_exact else MAX_DENSE_ROWS
        self.is_tiny = state_count <= _TINY_SIZE and not is_exact
        self.dense_rows = _NO_ROWS
        self.is_direct = state_count <= _DENSE_SIZE
        self.tree = build_dense_tree(state_count, action_count) if self.is_direct else None
        self.break_even_iterations: float | None = None
        if not self.is_direct and (state_count <= _SMALL_SIZE or not is_expander(mdp)):
            self._estimate_factor_cost(mdp)

    def matches_pattern(self, mdp: Mdp) -> bool:
        """Return whether `mdp` has the same sparsity pattern. For a small model, a new strategy is cheaper to build."""
        if mdp.offsets is self.offsets and mdp.target is self.target:
            return True
        is_large = len(mdp.reward) > _DENSE_SIZE
        return is_large and np.array_equal(mdp.offsets, self.offsets) and np.array_equal(mdp.target, self.target)

    def consider_factorization(self, mdp: Mdp, iterations: float) -> None:
        """Switch to a factor if it is cheaper than this many `iterations`, and fits in memory."""
        if not self.is_direct and self.break_even_iterations is None:
            self._estimate_factor_cost(mdp)
        if not self.is_direct and self.break_even_iterations is not None and self.break_even_iterations <= iterations:
            self._choose_factorization(StateGraph(mdp, self.max_dense_rows))

    def _estimate_factor_cost(self, mdp: Mdp) -> None:
        """Set `break_even_iterations`, and switch to a factor if that is cheap."""
        state_count, action_count = mdp.reward.shape
        iteration_cost = 0.8 * len(mdp.target) + 8 * state_count  # In nanoseconds, like the other costs.
        if 8 * len(mdp.target) > state_count * mdp.reward.size:
            self.tree = build_dense_tree(state_count, action_count)
            self.break_even_iterations = (self.tree.cost + mdp.reward.size * state_count**2 / 40) / iteration_cost
            self.is_direct = self.break_even_iterations < _MIN_ITERATIONS
            return
        graph = StateGraph(mdp, self.max_dense_rows)
        self.tree = _try_cheap_order(graph, graph.order_reversed())
        if self.tree is not None:
            self._choose_factorization(graph)
        elif state_count <= _SMALL_SIZE:
            self.tree = build_dense_tree(state_count, action_count)
            self.is_direct = True
        else:
            separator = graph.estimate_separator_size()
            self.tree = (
                _try_cheap_order(graph, graph.order_reverse_breadth_first()) if separator <= _NARROW_SEPARATOR else None
            )
            self.break_even_iterations = (
                (separator**3 / 200 + 300 * state_count) / iteration_cost if separator <= MAX_SEPARATOR_SIZE else np.inf
            )
            if self.tree or (self.break_even_iterations < _SLOW_MIXING_ITERATIONS and 2 * separator < state_count):
                self._choose_factorization(graph)

    def _choose_factorization(self, graph: StateGraph) -> None:
        self.tree = self.tree or build_assembly_tree(graph, graph.order_by_minimum_degree(), _MAX_FACTOR_ENTRIES)
        if self.tree is None:
            self.break_even_iterations = np.inf
        else:
            self.is_direct = True
            self.dense_rows = graph.dense_rows if len(self.tree.rows) < graph.mdp.reward.size else _NO_ROWS


def _try_cheap_order(graph: StateGraph, order: Array) -> AssemblyTree | None:
    """Return the tree for `order` if its fill-in is too small for a minimum degree order to pay off."""
    state_count, action_count = graph.mdp.reward.shape
    row_length = len(graph.mdp.target) // (state_count * action_count)
    tree = build_assembly_tree(graph, order, (24 + 2 * row_length) * state_count + 5000)
    return tree if tree and tree.cost <= (40 + 10 * row_length) * state_count + _ORDERING_COST else None


class NormalEquations:
    """The linear systems of one model."""

    def __init__(self, mdp: Mdp, previous: SolverStrategy | None) -> None:
        self.mdp = mdp
        self.strategy = previous if previous and previous.matches_pattern(mdp) else SolverStrategy(mdp)
        self._factor: _Factor | None = None

    def get_kernel_arguments(self) -> tuple[AssemblyTree | None, Array | None]:
        """Return the tree for `cholesky`, or the scratch for `solve_dense_system`, if a kernel can use either."""
        strategy = self.strategy
        if strategy.is_tiny:
            return None, direct.allocate_band(len(self.mdp.reward), _TINY_SIZE)
        return strategy.tree if strategy.is_direct and not len(strategy.dense_rows) else None, None

    def prepare_for_interior_point(self) -> None:
        """Expect badly scaled weights, for which conjugate gradients need many iterations."""
        self.strategy.consider_factorization(self.mdp, _INTERIOR_POINT_ITERATIONS)

    def solve_system(self, weights: Array, rhs: Array, refactor: bool, tolerance: float) -> Array:
        """Return x `[state]` for the diagonal `weights[state, action + 1]`.

        `refactor` says whether the weights changed since the last call. `tolerance` is the relative residual at which
        conjugate gradients stop.
        """
        strategy = self.strategy
        while not strategy.is_direct:
            max_iterations = int(min(max(strategy.break_even_iterations or 0, 2 * _MIN_ITERATIONS), _MAX_ITERATIONS))
            solution, solved = run_conjugate_gradients(self.mdp, weights, rhs, tolerance, max_iterations)
            if solved or strategy.break_even_iterations == np.inf:
                return solution
            strategy.consider_factorization(self.mdp, strategy.break_even_iterations or max_iterations)
        if self._factor is None:
            self._factor = (_WoodburyFactor if len(strategy.dense_rows) else _Factor)(self.mdp, strategy)
            refactor = True
        return self._factor.solve_system(weights, rhs, refactor)


@nonallocating_helper
def solve_dense_system(mdp: Mdp, weights: Array, band: Array, vector: Array) -> None:
    """Like `cholesky.solve_normal_equations`, by Gaussian elimination on the full matrix in `band`."""
    offsets, target, weight, reward = mdp
    state_count, action_count = reward.shape
    stride = np.uint64(state_count)
    for i in range(len(band)):
        band[i] = 0.0
    for state in range(stride):
        band[state * stride + state] += weights[state, action_count]
        for action in range(action_count):
            scale = weights[state, action]
            if scale > 0:
                row = INDEX(state * action_count + action)
                band[state * stride + state] += scale
                for k in range(offsets[row], offsets[row + 1]):
                    product = scale * weight[k]
                    row_start = target[k] * stride
                    band[state * stride + target[k]] -= product
                    band[row_start + state] -= product
                    for other in range(offsets[row], offsets[row + 1]):
                        band[row_start + target[other]] += product * weight[other]
    direct.solve_banded(band, state_count, vector)


class _Factor:
    def __init__(self, mdp: Mdp, strategy: SolverStrategy) -> None:
        assert strategy.tree is not None
        self.mdp = mdp
        self.tree = strategy.tree
        self.workspace = cholesky.allocate_workspace(strategy.tree, len(mdp.reward))

    def solve_system(self, weights: Array, rhs: Array, refactor: bool) -> Array:
        return self.solve_systems(weights, rhs[None].copy(), refactor)[0]

    def solve_systems(self, weights: Array, vectors: Array, refactor: bool) -> Array:
        """Overwrite each row of `vectors` with its solution."""
        _solve_each(self.mdp, weights, self.tree, self.workspace, vectors, refactor)
        return vectors


@nonallocating_kernel
def _solve_each(
    mdp: Mdp, weights: Array, tree: AssemblyTree, workspace: cholesky.CholeskyWorkspace, vectors: Array, refactor: bool
) -> None:
    for i in range(len(vectors)):
        cholesky.solve_normal_equations(mdp, weights, tree, workspace, vectors[i], refactor and i == 0)


class _WoodburyFactor(_Factor):
    """Factorise with an exit's row in place of each dense row, and correct by the Woodbury matrix identity.

    Attributes:
        vectors: The distinct dense rows of A, followed by the exit rows of their states.
        scales: `[vector, dense row]`, the coefficient of each dense row's weight in the weight of the vector.
    """

    def __init__(self, mdp: Mdp, strategy: SolverStrategy) -> None:
        super().__init__(mdp, strategy)
        state_count, action_count = mdp.reward.shape
        self.state, self.action = np.divmod(strategy.dense_rows, action_count)
        count = len(strategy.dense_rows)
        vectors = np.zeros((2 * count, state_count))
        vectors[np.arange(2 * count), np.tile(self.state, 2)] = 1
        for vector, row in zip(vectors, strategy.dense_rows, strict=False):
            outcomes = slice(mdp.offsets[row], mdp.offsets[row + 1])
            vector -= np.bincount(mdp.target[outcomes], mdp.weight[outcomes], state_count)
        first: dict[bytes, int] = {}
        first_equal = np.array([first.setdefault(vector.tobytes(), i) for i, vector in enumerate(vectors)])
        distinct = np.array(list(first.values()))[:, None]
        self.vectors = vectors[distinct[:, 0]]
        self.scales = 1.0 * (first_equal[:count] == distinct) - (first_equal[count:] == distinct)

    def solve_system(self, weights: Array, rhs: Array, refactor: bool) -> Array:
        if not refactor:
            solution = super().solve_system(weights, rhs, False)
        else:
            dense_weights = weights[self.state, self.action]
            surrogate_weights = weights.copy()
            np.add.at(surrogate_weights[:, -1], self.state, dense_weights)
            scales = self.scales @ dense_weights
            used = self.vectors[scales != 0]
            solved = self.solve_systems(surrogate_weights, np.concatenate([rhs[None], used]), True)
            solution = solved[0]
            self.solved_vectors = solved[1:]
            self.scaled = scales[scales != 0, None] * used
            self.capacitance = np.eye(len(used)) + self.scaled @ self.solved_vectors.T
        return solution - np.linalg.solve(self.capacitance, self.scaled @ solution) @ self.solved_vectors
