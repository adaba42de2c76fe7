"""Anderson acceleration of a fixed-point iteration x ← g(x) (Anderson, 1965; Walker and Ni, 2011)."""

from collections.abc import Sequence

import numpy as np

from tiderl._base.arrays import Array


def extrapolate_iterates(images: Sequence[Array] | Array, residuals: Sequence[Array] | Array, rcond: float) -> Array:
    """Return the affine combination of `images[i] = g(x_i)` whose combination of `residuals[i]` has the least norm.

    Both are `[iterate, entry]`, oldest first. Relative singular values below `rcond` are ignored.

    >>> extrapolate_iterates(np.array([[1.0], [1.5]]), np.array([[1.0], [0.5]]), 1e-9)  # g(x) = 1 + x / 2
    array([2.])
    """
    if len(images) == 1:
        return images[0]
    coefficients = np.linalg.lstsq(np.diff(residuals, axis=0).T, residuals[-1], rcond=rcond)[0]
    return images[-1] - coefficients @ np.diff(images, axis=0)
