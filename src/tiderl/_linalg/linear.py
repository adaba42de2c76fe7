"""Solve x = b + W x for a sparse, non-negative W with spectral radius below 1, as for values and occupancies.

Small systems use Gaussian elimination, and chains that mix quickly use Jacobi sweeps. The others use preconditioned
BiCGSTAB, and then SciPy's sparse LU once the iterations have cost as much as the LU would.
"""

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError
from tiderl._jit.decorators import call_interruptibly, helper
from tiderl._linalg import accuracy, direct, iterations
from tiderl._linalg.bellman import Mdp, to_single_action_mdp
from tiderl._linalg.direct import DIRECT_SIZE, NO_POLICY, NO_VALUES
from tiderl._linalg.graph import MAX_SEPARATOR_SIZE, StateGraph
from tiderl._linalg.sparse import Sparse, find_reachable, transpose_matrix

_MIN_LU_ITERATIONS = 100  # iterations that cost about as much as the cheapest LU
_MAX_ITERATIONS = 1_000_000


def solve_values(matrix: Sparse, source: Array, guess: Array | None = None) -> Array:
    """Solve x = source + W x, where W is `matrix`. `guess` is overwritten.

    Each residual is small relative to its own entry, also beside huge sources that the entry does not depend on.

    >>> matrix = Sparse(np.array([0, 1, 2], np.uint32), np.array([0, 1], np.uint32), np.array([0.5, 0.5]))
    >>> solve_values(matrix, np.array([1.0, -1e30])).tolist()
    [2.0, -2e+30]
    """
    solution = np.zeros(len(source)) if guess is None else guess
    if len(source) <= DIRECT_SIZE:
        direct.solve_small_mdp(to_single_action_mdp(matrix, source.copy()), NO_POLICY, solution, NO_VALUES)
    else:
        call_interruptibly(len(matrix.target), _solve_large, matrix, source, solution)
    return solution


def _solve_large(matrix: Sparse, source: Array, solution: Array) -> None:
    solver = LinearSolver()
    solver.improve(matrix, source, solution, 0.0)
    for residuals in accuracy.iterate_residuals(to_single_action_mdp(matrix, source), solution):
        correction = np.zeros(len(source))
        solver.improve(matrix, residuals, correction, 0.0)
        solution += correction


def solve_occupancy(matrix: Sparse, start: Array) -> Array:
    """Solve x = start + Wᵀ x for the expected visits to each state. They are exactly 0 at unreachable states."""
    transposed = Sparse(*transpose_matrix(matrix))
    visits = np.zeros(len(start))
    if len(start) <= DIRECT_SIZE:
        solve_values(transposed, start, visits)
    else:
        call_interruptibly(len(matrix.target), LinearSolver().improve, transposed, start, visits, 0.0)
        if visits.min() < 1e-9 * visits.max() and not start.all():
            visits *= find_reachable(matrix, start)
    return np.maximum(visits, 0)


class LinearSolver:
    """Solves a sequence of similar systems, starting each with the method that the previous one needed.

    Attributes:
        is_slow_mixing: Whether Jacobi sweeps have proved too slow.
        max_iterations: The number of BiCGSTAB iterations that cost as much as an LU.
    """

    def __init__(self, is_slow_mixing: bool = False) -> None:
        self.is_slow_mixing = is_slow_mixing
        self.max_iterations = _MIN_LU_ITERATIONS

    def improve(self, matrix: Sparse, source: Array, solution: Array, tolerance: float) -> None:
        """Reduce the residual of `solution` to `tolerance`, or to the rounding error of its largest entry."""
        self.is_slow_mixing = self.is_slow_mixing or not iterations.run_jacobi(matrix, source, solution, tolerance)
        if not self.is_slow_mixing or iterations.run_bicgstab(matrix, source, solution, tolerance, self.max_iterations):
            return
        entry_count = int(matrix.offsets[-1])
        matrix = Sparse(matrix.offsets, matrix.target[:entry_count], matrix.weight[:entry_count])
        graph = StateGraph(to_single_action_mdp(matrix, source))
        separator = graph.estimate_separator_size()
        is_affordable = separator <= MAX_SEPARATOR_SIZE
        # An LU takes about 0.1 ns times the cube of the separator, and an iteration 3 ns an entry.
        lu_iterations = separator**3 // (30 * (entry_count + len(source))) if is_affordable else _MAX_ITERATIONS
        if lu_iterations > self.max_iterations:
            self.max_iterations = lu_iterations
            if iterations.run_bicgstab(matrix, source, solution, tolerance, lu_iterations):
                return
        if not is_affordable or not _solve_by_lu(matrix, graph.order_by_minimum_degree(), source, solution):
            raise ConvergenceError("the chain mixes too slowly to evaluate. Lower the discount, or give a horizon.")


def _solve_by_lu(matrix: Sparse, order: Array, source: Array, solution: Array) -> bool:
    """Solve by a sparse LU that eliminates the states in `order`. Return whether the system is regular."""
    size = len(source)
    chain = sparse.csr_array((matrix.weight, matrix.target, matrix.offsets), (size, size))[order][:, order]
    system = sparse.eye_array(size, format="csr") - chain
    try:
        factors = splu(system.T, "NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1)
    except RuntimeError:  # it is singular
        return False
    solution[order] = factors.solve(source[order], "T")
    return bool(np.isfinite(solution).all())


@helper
def solve_fast_mixing(matrix: Sparse, source: Array, solution: Array, tolerance: float) -> bool:
    """For kernels: solve a small system, or sweep a large one. If it returns False, call `solve_slow_mixing`."""
    if len(source) > DIRECT_SIZE:
        return iterations.run_jacobi(matrix, source, solution, tolerance)
    size = len(source)
    rewards = source.reshape(size, 1)
    chain = Mdp(matrix.offsets, matrix.target, matrix.weight, rewards)
    direct.evaluate_policy(chain, rewards[:0], size, direct.allocate_band(size, size), solution)
    return True


@helper
def solve_slow_mixing(matrix: Sparse, source: Array, solution: Array, tolerance: float) -> bool:
    """For kernels: run BiCGSTAB until it converges."""
    return iterations.run_bicgstab(matrix, source, solution, tolerance, _MAX_ITERATIONS)
