"""Parse and format the indices and alpha vectors of other solvers' policy files."""

from collections.abc import Iterator

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model.model import Model
from tiderl.core.policy.vectors import VectorPolicy


def parse_index(name: str, token: str, count: int) -> int:
    if not token.isdecimal() or len(token) > 10 or int(token) >= count:
        raise InputError(f"{name} is {quote_name(token)}, but must be a whole number from 0 to {count - 1}.")
    return int(token)


def parse_numbers(location: str, text: str, *counts: int) -> Array:
    try:
        values = np.array(text.split(), float)
    except ValueError as error:
        raise InputError(f"{location}: {error}.") from None
    if len(values) not in counts or not np.isfinite(values).all():
        raise InputError(
            f"{location}: expected {counts[0]:,} finite numbers, but found {len(values):,}. Is it for this model?"
        )
    return values


def get_file_vector_length(model: Model, members: Array) -> int:
    """Count the terminal state, of value 0, that a `.pomdp` file adds if the model's episodes can end."""
    return members.shape[1] + bool(model.table.ends.any())


def format_vectors(policy: VectorPolicy) -> Iterator[str]:
    padding = " 0" * (get_file_vector_length(policy.model, policy.members) - policy.members.shape[1])
    for vector in policy.values:
        yield msgspec.json.encode(vector.tolist()).decode()[1:-1].replace(",", " ") + padding
