"""Array type aliases, and the conversion of user input to validated arrays."""

from typing import Any

import numpy as np
import numpy.typing as npt

from tiderl._base.errors import InputError

Array = npt.NDArray[Any]
INDEX = np.uint32  # Unsigned, so kernels skip the check for a negative index.
Integer = Any  # Inside a kernel, Numba unifies Python and NumPy integers, and mypy does not.

SUM_TOLERANCE = 1e-5  # Rows of published model files deviate by up to 5e-6.


def convert_to_floats(name: str, value: Any, *shapes: tuple[int, ...], copy: bool | None = True) -> Array:
    """Convert `value` to a C-contiguous float array, which must have one of `shapes` if any are given."""
    try:
        if np.iscomplexobj(value):
            raise TypeError("it holds complex numbers")
        array = np.array(value, dtype=float, order="C", copy=copy)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None
    if shapes and array.shape not in shapes:
        raise InputError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {array.shape}.")
    return array


def normalize_distributions(name: str, array: Array) -> Array:
    """Validate that the last axis holds probabilities, and remove their rounding errors."""
    is_invalid = ~((array >= -1e-9) & (array <= 1 + SUM_TOLERANCE))
    if is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist()
        raise InputError(f"{name}{index} is {array[tuple(index)]:g}, which is not a probability.")
    array = np.maximum(array, 0)
    sums = array.sum(axis=-1, keepdims=True)
    is_unnormalized = np.abs(sums - 1) > SUM_TOLERANCE
    if is_unnormalized.any():
        index = np.argwhere(is_unnormalized)[0].tolist()
        raise InputError(f"{name}{index[:-1] or ''} sums to {sums[tuple(index)]:.8g}, not 1.")
    return array / np.where(np.abs(sums - 1) > 1e-13, sums, 1)  # Idempotent, so that files round-trip.


def make_read_only(array: Array) -> Array:
    """Return a read-only view. `array` stays writable, since Numba compiles again for each value of that flag."""
    view = array.view()
    view.flags.writeable = False
    return view
