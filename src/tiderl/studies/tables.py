"""The report's tables: each metric averaged over seeds, and paired differences between settings."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tiderl._base.intervals import compute_mean_and_margin
from tiderl._base.results import count_note_kinds
from tiderl.studies.runs import Run, Setting

Groups = Mapping[str, list[Run]]  # The finished runs of each setting, by its label.

_MAX_CELL_LENGTH = 40  # Longer text is shown as a note.
_COST_WORDS = {"value": "cost", "return": "cost", "upper": "lower", "q": "Q (cost)"}
_NAMES = {
    "distance_to_stable": "distance to the stable point",
    "distance_to_final": "distance to the last ten rounds' mean",
    "q": "Q",
}


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Pairing(NamedTuple):
    """The runs of a setting and of its reference, on the seeds that both have finished."""

    reference: str
    pairs: list[tuple[Run, Run]]

    def compute_differences(self, name: str) -> list[float]:
        both = ((run.summary.get(name), other.summary.get(name)) for run, other in self.pairs)
        return [own - other for own, other in both if is_number(own) and is_number(other)]  # type: ignore[operator]


def format_heading(name: str, groups: Groups) -> str:
    """Return the column heading of a metric, in terms of costs where the runs have costs."""
    kinds = {run.costs for runs in groups.values() for run in runs}
    as_reward = _NAMES.get(name, name.replace("_", " "))
    as_cost = " ".join(_COST_WORDS.get(word, word) for word in name.split("_"))
    if True not in kinds or as_cost == name.replace("_", " "):
        return as_reward
    return as_cost if kinds == {True} else f"{as_reward} or {as_cost}"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def build_summary_table(groups: Groups, seeds: int, settings: Mapping[str, Setting]) -> TextTable:
    names = _select_columns(groups, settings)
    mixed = len({run.costs for runs in groups.values() for run in runs}) > 1
    rows = [
        [
            f"{label} (costs)" if mixed and runs and runs[0].costs else label,
            f"{len(runs)} of {seeds}",
            *(_format_cell([run.summary.get(name) for run in runs]) for name in names),
        ]
        for label, runs in groups.items()
    ]
    return TextTable(["setting", "runs", *(format_heading(name, groups) for name in names)], rows)


def pair_settings(groups: Groups, settings: Mapping[str, Setting]) -> dict[str, Pairing]:
    """Pair each setting, seed by seed, with the first one that runs on the same model or world."""
    references: dict[str, str] = {}
    entries = {}
    for label, runs in groups.items():
        setting = settings[label]
        if runs:
            reference = references.setdefault(setting.subject, label)
            by_seed = {run.seed: run for run in groups[reference]}
            pairs = [(run, by_seed[run.seed]) for run in runs if run.seed in by_seed]
            if reference != label and len(pairs) > 1:
                entries[label] = Pairing(reference, pairs)
    return entries


def build_paired_table(groups: Groups, settings: Mapping[str, Setting]) -> TextTable:
    paired = pair_settings(groups, settings)
    names = [
        name
        for name in _select_columns(groups, settings)
        if any(any(p.compute_differences(name)) for p in paired.values())
    ]
    rows = [
        [
            label,
            pairing.reference,
            str(len(pairing.pairs)),
            *(_format_cell(pairing.compute_differences(name), "+") for name in names),
        ]
        for label, pairing in paired.items()
    ]
    return TextTable(
        ["setting", "minus", "seeds", *(format_heading(name, groups) for name in names)], rows if names else []
    )


def count_notes(runs: Iterable[Run]) -> Counter[str]:
    """Count the runs that have each kind of note."""
    return count_note_kinds(text for run in runs for text in run.summary.values() if _is_note(text))


def _is_note(value: Any) -> bool:
    return isinstance(value, str) and (len(value) > _MAX_CELL_LENGTH or value.endswith("."))


def _select_columns(groups: Groups, settings: Mapping[str, Setting]) -> list[str]:
    """List the metrics that some run has, except notes, nested metrics, and those equal to a setting."""
    names: dict[str, None] = {}
    for label, runs in groups.items():
        setting = settings[label]
        stated = {"discount": setting.discount} | setting.defaults | setting.arguments
        for run in runs:
            for name, value in run.summary.items():
                if value not in (None, stated.get(name)) and not _is_note(value) and "." not in name:
                    names[name] = None
    return list(names)


def _format_cell(entries: list[Any], sign: str = "") -> str:
    values = [value for value in entries if value is not None and not _is_note(value)]
    if not values:
        return "–"
    if not all(map(is_number, values)):
        words = Counter({True: "yes", False: "no"}.get(value, str(value)) for value in values)
        return ", ".join(f"{word} ({count})" if len(entries) > 1 else word for word, count in words.most_common())
    mean, margin = compute_mean_and_margin(values)
    text = _format_interval(float(mean), float(margin), sign)
    return text + (f" ({len(values)} runs)" if len(values) < len(entries) else "")


def _format_interval(mean: float, margin: float, sign: str) -> str:
    """Round `mean` to the precision of `margin`.

    >>> _format_interval(-0.016812, 0.0263, ""), _format_interval(1e7, 0, "+")
    ('-0.017 ± 0.026', '+10,000,000')
    """
    if not 1e-6 * abs(mean) < margin < math.inf:
        return f"{mean:{sign},.0f}" if 1e4 <= abs(mean) < 1e12 else f"{mean:{sign}.5g}"
    if not 1e-7 < margin < 1e12:
        return f"{mean:{sign}.3g} ± {margin:.2g}"
    digits = max(0, 1 - math.floor(math.log10(margin)))
    return f"{mean:{sign},.{digits}f} ± {margin:,.{digits}f}"
