"""The values of Gymnasium's finite spaces, and their masks."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError

_REMEDIES = {
    "action": "Wrap the environment so that it has a few discrete actions.",
    "observation": "Pass observe, a function that sorts observations into a few classes.",
}


def split_space(space: Any) -> list[Any]:
    """The spaces along the first axis, or none if the space is a scalar."""
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2))
    if isinstance(space, spaces.MultiDiscrete):
        # As Python integers, since arithmetic in the space's own type can overflow.
        pairs = zip(space.nvec.tolist(), space.start.tolist(), strict=True)
        return [(spaces.MultiDiscrete if space.nvec.ndim > 1 else spaces.Discrete)(n, start=low) for n, low in pairs]
    return list(space.spaces) if isinstance(space, spaces.Tuple) else []


def parse_hidden_indices(space: Any, hide: Sequence[int]) -> tuple[int, ...]:
    count = len(split_space(space))
    hide = [hide] if isinstance(hide, Integral) else list(hide)  # type: ignore[list-item]
    if hide and not count:
        raise InputError(f"the observation space {space} has no positions to hide. Pass a function as observe.")
    for index in hide:
        if not isinstance(index, Integral) or not -count <= index < count:
            raise InputError(f"cannot hide position {index!r}: the observation has positions 0 to {count - 1}.")
    return tuple(sorted({int(index) % count for index in hide}))


def count_values(space: Any) -> int | None:
    """The number of values, or None for a space whose values cannot be listed."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    counts = [count_values(part) for part in split_space(space)]
    return math.prod(counts) if counts and None not in counts else None  # type: ignore[arg-type]


def list_values(kind: str, space: Any, limit: int = limits.AGENT_STATES) -> list[Any]:
    """Every value of an action or observation space, in the space's own types and in row-major order.

    >>> list_values("action", spaces.Tuple([spaces.Discrete(2, start=1), spaces.Discrete(1)]))
    [(1, 0), (2, 0)]
    """
    count = count_values(space)
    if count is None:
        raise InputError(
            f"the {kind} space holds a {type(_find_unlistable_part(space)).__name__}, but only Discrete, "
            f"MultiDiscrete, MultiBinary and a Tuple of those can be listed. {_REMEDIES[kind]}"
        )
    limits.require_within(f"{kind}s", count, limit, _REMEDIES[kind])
    if isinstance(space, spaces.Discrete):
        return list(range(int(space.start), int(space.start) + count))
    values = list(product(*(list_values(kind, part, limit) for part in split_space(space))))
    return values if space.dtype is None else list(np.array(values, space.dtype))


def get_dtypes(value: Any) -> Any:
    """None for a plain number, the element type of an array, and a tuple of those for a tuple."""
    if isinstance(value, tuple):
        return tuple(map(get_dtypes, value))
    return str(value.dtype) if isinstance(value, np.ndarray) else None


def flatten_mask(space: Any, mask: Any) -> Array:
    """A mask over `values_of(space)`, from one in the form that `space.sample(mask)` takes.

    >>> flatten_mask(spaces.MultiDiscrete([2, 2]), ([0, 1], [1, 1])).tolist()
    [False, False, True, True]
    """
    if isinstance(space, spaces.MultiBinary) and np.shape(mask) == space.shape:  # 0 or 1 fixes a bit; 2 leaves it free.
        available = [np.array([bit != 1, bit != 0]) for bit in np.ravel(mask)]
    elif isinstance(space, spaces.Discrete) and np.shape(mask) == (space.n,):
        available = [np.asarray(mask) != 0]
    elif isinstance(mask, tuple | list | np.ndarray) and 0 < len(mask) == len(parts := split_space(space)):
        available = list(map(flatten_mask, parts, mask, strict=False))
    else:
        raise InputError(f"the environment's action_mask does not have the form that {space}.sample(mask) takes.")
    return reduce(lambda first, second: np.outer(first, second).ravel(), available)


def _find_unlistable_part(space: Any) -> Any:
    return next((_find_unlistable_part(part) for part in split_space(space) if count_values(part) is None), space)
