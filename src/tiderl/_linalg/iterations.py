"""Iterative solvers for x = b + W x: Jacobi sweeps, and BiCGSTAB (van der Vorst, 1992).

In each, `matrix` is W, `source` is b, and `solution` is changed in place. `tolerance` is the residual to reach.
"""

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import helper, kernel
from tiderl._linalg.bellman import compute_expectation
from tiderl._linalg.incomplete import IncompleteFactors, factorize_incomplete, solve_triangular
from tiderl._linalg.sparse import Sparse, compute_dot, compute_max_norm

PRECISION = 1e-13  # of the residual, relative to the largest entry of the solution


@helper
def _compute_residual(matrix: Sparse, source: Array, solution: Array, residual: Array) -> None:
    offsets, target, weight = matrix
    for i in range(len(source)):
        residual[i] = source[i] - solution[i] + compute_expectation(offsets, target, weight, INDEX(i), solution)


@kernel
def run_jacobi(matrix: Sparse, source: Array, solution: Array, tolerance: float) -> bool:
    """Sweep while the residual falls quickly. Return whether it reached `tolerance`, or the level of rounding errors.

    A shift of all entries removes the error that decays only at the rate of the discount.
    """
    size = len(source)
    residual = np.empty(size)
    exits = np.empty(size)
    total_exit = 0.0
    for i in range(size):
        row_sum = 0.0
        for k in range(matrix.offsets[i], matrix.offsets[i + 1]):
            row_sum += matrix.weight[k]
        exits[i] = 1 - row_sum
        total_exit += 1 - row_sum
    previous_error = np.inf
    older_error = np.inf
    while True:
        _compute_residual(matrix, source, solution, residual)
        if compute_max_norm(residual) <= max(tolerance, PRECISION * compute_max_norm(solution)):
            return True
        shift = 0.0
        for i in range(size):
            shift += residual[i]
        shift /= total_exit
        for i in range(size):
            residual[i] -= shift * exits[i]
        error = compute_dot(residual, residual)
        if not error < 0.35 * older_error:
            return False
        older_error = previous_error
        previous_error = error
        for i in range(size):
            solution[i] += shift + residual[i]


@helper
def _apply_preconditioned(factors: IncompleteFactors, vector: Array, image: Array, scratch: Array) -> None:
    """Set image = (I − L)⁻¹ D⁻¹ (I − W) (I − U)⁻¹ vector, at the cost of one product (Eisenstat's trick)."""
    for i in range(len(vector)):
        scratch[i] = vector[i]
    solve_triangular(factors.upper, scratch)
    for i in range(len(vector)):
        image[i] = vector[i] + (factors.diagonal[i] - 2) * scratch[i]
    solve_triangular(factors.lower, image)
    for i in range(len(vector)):
        image[i] += scratch[i]


@helper
def _iterate_bicgstab(
    factors: IncompleteFactors, residual: Array, reduction: float, max_iterations: int
) -> tuple[Array, int]:
    """Reduce the preconditioned residual by the factor `reduction`, in at most `max_iterations` iterations.

    Returns the best iterate, since the method can break down, and the number of iterations.
    """
    size = len(residual)
    iterate = np.zeros(size)
    best = np.zeros(size)
    shadow = np.empty(size)
    direction = np.empty(size)
    image = np.empty(size)
    residual_image = np.empty(size)
    scratch = np.empty(size)
    for i in range(size):
        direction[i] = residual[i]
        shadow[i] = (i * i * 2654435761 & 0xFFFFFFFF) / 2**32 + 0.1  # a sparse shadow would break down on a path
    best_error = compute_dot(residual, residual)
    goal = reduction * reduction * best_error
    rho = compute_dot(shadow, residual)
    stalled_count = 0
    iteration_count = 0
    while best_error > goal and stalled_count < 60 and iteration_count < max_iterations:
        iteration_count += 1
        _apply_preconditioned(factors, direction, image, scratch)
        alpha = rho / compute_dot(shadow, image)
        error = 0.0
        for i in range(size):
            iterate[i] += alpha * direction[i]
            residual[i] -= alpha * image[i]
            error += residual[i] * residual[i]
        if error <= goal:
            return iterate, iteration_count
        _apply_preconditioned(factors, residual, residual_image, scratch)
        omega = compute_dot(residual_image, residual) / max(compute_dot(residual_image, residual_image), 1e-300)
        error = 0.0
        previous_rho = rho
        rho = 0.0
        for i in range(size):
            iterate[i] += omega * residual[i]
            residual[i] -= omega * residual_image[i]
            error += residual[i] * residual[i]
            rho += shadow[i] * residual[i]
        stalled_count += 1
        if error < best_error:
            best_error = error
            stalled_count = 0
            for i in range(size):
                best[i] = iterate[i]
        beta = rho / previous_rho * alpha / omega
        if not abs(beta) < np.inf:
            break
        for i in range(size):
            direction[i] = residual[i] + beta * (direction[i] - omega * image[i])
    return best, iteration_count


@kernel
def run_bicgstab(matrix: Sparse, source: Array, solution: Array, tolerance: float, max_iterations: int) -> bool:
    """As `run_jacobi`, for a chain that mixes slowly: BiCGSTAB with an incomplete LU preconditioner."""
    size = len(source)
    factors = factorize_incomplete(matrix)
    residual = np.empty(size)
    previous_error = np.inf
    stationary_steps = 0
    next_stationary_steps = 50
    while True:
        _compute_residual(matrix, source, solution, residual)
        error = compute_max_norm(residual)
        goal = max(tolerance, PRECISION * compute_max_norm(solution))
        if not error > goal or max_iterations <= 0:
            return error <= goal
        scale = max(error, 1e-290)  # keeps the squares of a huge or tiny residual in range
        for i in range(size):
            residual[i] *= factors.inverse[i] / scale
        solve_triangular(factors.lower, residual)
        if stationary_steps == 0 and error > 0.5 * previous_error:
            # BiCGSTAB has stalled. The factors alone are a regular splitting, which always converges.
            stationary_steps = next_stationary_steps
            next_stationary_steps = 2 * next_stationary_steps
            previous_error = np.inf
        if stationary_steps:
            stationary_steps -= 1
            change = residual
            iteration_count = 1
        else:
            previous_error = error
            change, iteration_count = _iterate_bicgstab(
                factors, residual, max(0.3 * goal / error, 1e-13), max_iterations
            )
        max_iterations -= max(iteration_count, 1)
        solve_triangular(factors.upper, change)
        for i in range(size):
            solution[i] += scale * change[i]
