"""Text formatting shared by every kind of policy."""

from collections.abc import Mapping

from tiderl._base.layout import format_columns
from tiderl.core.model.spaces import parse_name
from tiderl.core.policy.forbidden import ALWAYS

MAX_ROWS = 40
MAX_PHASE_COLUMNS = 8
MAX_PHASE_RANGES = 6  # per row, if the period exceeds MAX_PHASE_COLUMNS
_MIN_PRINTED_PROBABILITY = 0.005


def format_table(rows: list[list[str]], omitted_counts: dict[str, int]) -> str:
    """Align `rows` in columns, and add a line for each positive entry of `omitted_counts`."""
    lines = [format_columns(*rows, has_header=True, indent="")]
    lines += [f"... and {count:,} more {kind}" for kind, count in omitted_counts.items() if count > 0]
    return "\n".join(lines)


def split_name(name: str, column_count: int) -> list[str]:
    """Return a state's cell in each of its columns. A name that is not a record goes in the first.

    >>> split_name('[3, "low"]', 2), split_name("failed", 2)
    (['3', 'low'], ['failed', ''])
    """
    values = parse_name(name) if column_count > 1 else name
    if isinstance(values, tuple) and len(values) == column_count:
        return list(map(str, values))
    return [name, *[""] * (column_count - 1)]


def format_where(condition: str) -> str:
    return "" if condition == ALWAYS else f" where {condition}"


def format_distribution(probabilities: Mapping[str, float]) -> str:
    """List the choices whose probability rounds to at least 1%.

    >>> format_distribution({"wait": 0.75, "call": 0.25, "email": 0}), format_distribution({"wait": 1})
    ('wait 75%, call 25%', 'wait')
    """
    threshold = min(_MIN_PRINTED_PROBABILITY, max(probabilities.values()))
    return ", ".join(
        choice if probability > 1 - _MIN_PRINTED_PROBABILITY else f"{choice} {probability:.0%}"
        for choice, probability in probabilities.items()
        if probability >= threshold
    )
