"""The interface of every verb's result. The command line, the study store and reports depend only on this."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tiderl._base.layout import render_html

_OMITTED = object()


class Result:
    """The base of every result, which is a frozen dataclass with `eq=False` and `repr=False`.

    A subclass gives a one-line `__repr__`, and a `summary`. It may have a `policy`, `curves` (columns of one length,
    the first of which is the horizontal axis), and a `plot(axes=None)` that returns Matplotlib axes.
    """

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics as JSON-compatible data, which the command prints with `--json`.

        By default these are the public fields that hold numbers or text, or lists and mappings of those.
        """
        names = [field.name for field in dataclasses.fields(self) if not field.name.startswith("_")]  # type: ignore[arg-type]
        metrics = {name: _convert_metric(getattr(self, name)) for name in names}
        return {name: metric for name, metric in metrics.items() if metric is not _OMITTED}

    def summary(self) -> str:
        """Describe the answer and its uncertainty in the text that the command prints."""
        return repr(self)

    def _list_panels(self) -> list[dict[str, Any]]:
        """Return the keyword arguments of `plot` for each panel that `--plot` draws."""
        return [{}]

    def _repr_html_(self) -> str:
        return render_html(self.summary)


def to_json_value(value: Any) -> Any:
    """Convert arrays and tuples to lists, dataclasses to dicts, and NaN or infinity to None.

    >>> to_json_value({"interval": (0.5, math.inf)})
    {'interval': [0.5, None]}
    """
    if isinstance(value, Result):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: to_json_value(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def count_note_kinds(notes: Iterable[str]) -> Counter[str]:
    """Count notes, grouping those that differ only in their numbers under the first of them.

    >>> count_note_kinds(["It moved by 0.5.", "It settled.", "It moved by 2e-3."])
    Counter({'It moved by 0.5.': 2, 'It settled.': 1})
    """
    first_by_pattern: dict[str, str] = {}
    return Counter(first_by_pattern.setdefault(re.sub(r"-?\d[\d.e+-]*", "", note), note) for note in notes)


def _convert_metric(value: Any) -> Any:
    return to_json_value(value) if _is_metric(value) else _OMITTED


def _is_metric(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_metric, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_metric, value))
    return value is None or isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0
