"""Refuse a deployment that is plainly corrupt, before it enters a history."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
lazy from rapidfuzz.distance import OSA

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, format_names, quote_name
from tiderl.data.logged.deployment import Deployment
from tiderl.data.logged.labels import Label, LabelSet

ACCEPT_HINT = "If it is right, give --accept (in Python, accept=True)."
_MAX_REWARD_RATIO = 8  # between deployments. A larger one suggests a change of unit
_MIN_SHARED_ROWS = 20  # in each deployment, to compare the signs of rewards
_MAX_COMPARISONS = 200_000  # of labels
_TOKEN = re.compile(r"[-+]?[0-9.]*[0-9]|[^\W\d_]+|[-+<>=]+$|^[-+<>=]+")


def check_deployment(new: Deployment, neighbour: Deployment, known: LabelSet) -> None:
    """Compare a new deployment's rewards with those of its neighbour in time, and its labels with `known`."""
    anomalies = [*_find_label_anomalies(new.labels, known), *_find_reward_anomalies(new, neighbour)]
    if anomalies:
        name = "this log" if new.label is None else f"deployment {quote_name(new.label)}"
        raise InputError(f"{name} looks broken: {'; '.join(anomalies)}. Nothing was changed. {ACCEPT_HINT}")


def check_year_rollover(new: Deployment, oldest: Deployment, newest: Deployment) -> None:
    """Refuse week 1 after weeks 40 to 52, which would otherwise count as a late arrival."""
    first, second, last = map(_parse_period_number, (new, oldest, newest))
    if first in (0, 1) and last in (12, 52, 53) and second is not None and second > first + 1:
        raise InputError(
            f"the deployments have reached {last}, and this one is number {first}, so it would count as the oldest. "
            f"If a new year has begun, count on from {last + 1}, or start a new state with dates. {ACCEPT_HINT}"
        )


def _parse_period_number(deployment: Deployment) -> int | None:
    if deployment.label is None:
        return None if deployment.span is None else int(deployment.span[1])
    numbers = re.findall(r"[0-9]{1,9}", deployment.label)
    return int(numbers[0]) if len(numbers) == 1 else None


def _find_label_anomalies(new: LabelSet, known: LabelSet) -> Iterator[str]:
    if min(len(new.actions), len(known.actions)) > 1 and set(new.actions).isdisjoint(known.actions):
        current, earlier = (format_names([", ".join(label) for label in one.actions]) for one in (new, known))
        yield f"its actions are {current}, but until now they were {earlier}"
        return
    for cell, intended in _find_typos(_collect_cells(new.actions), _collect_cells(known.actions)):
        yield f"the new action {quote_name(cell)} looks like a misspelling of {quote_name(intended)}"
    # States are many and often similar, so only one that replaces a known state is suspect.
    cells = _collect_cells(new.states)
    known_cells = _collect_cells(known.states)
    for cell, intended in _find_typos(cells - known_cells, known_cells - cells):
        yield f"the state {quote_name(intended)} is gone, and the new {quote_name(cell)} looks like a misspelling of it"


def _collect_cells(labels: Sequence[Label]) -> set[str]:
    return {cell for label in labels for cell in label}


def _find_typos(cells: set[str], known: set[str]) -> list[tuple[str, str]]:
    new = [cell for cell in cells - known if any(map(str.isalpha, cell))]
    if len(new) * len(known) > _MAX_COMPARISONS:
        return []
    return sorted((cell, intended) for cell in new for intended in known if is_typo(cell, intended))[:3]


def is_typo(first: str, second: str) -> bool:
    """Return whether two labels differ only in punctuation, or by a small edit distance in one word.

    >>> is_typo("ofer", "offer"), is_typo("free trial", "free_trial"), is_typo("offer 10", "offer 20")
    (True, True, False)
    """
    tokens, other_tokens = (_TOKEN.findall(label.lower()) for label in (first, second))
    if "".join(tokens) == "".join(other_tokens):
        has_same_digits = re.findall(r"\d+", first) == re.findall(r"\d+", second)
        differs_in_case = first.lower().rstrip(".") == second.lower().rstrip(".")
        return has_same_digits and not differs_in_case and not first.startswith(("[", "("))
    changed = [pair for pair in zip(tokens, other_tokens, strict=False) if pair[0] != pair[1]]
    if len(tokens) != len(other_tokens) or len(changed) > 1:
        return False
    word, other = changed[0]
    length = max(len(word), len(other))
    max_distance = 2 if length >= 8 and word[:2] == other[:2] else 1
    return length >= 4 and (word + other).isalpha() and OSA.distance(word, other) <= max_distance


def _find_reward_anomalies(new: Deployment, old: Deployment) -> Iterator[str]:
    """Compare rows with the same state and action, so that a new policy or state distribution is no anomaly."""
    labels = old.labels.merge_labels(new.labels)
    samples = (old.reward_sample, new.reward_sample)
    pairs = []
    for deployment, sample in zip((old, new), samples, strict=True):
        states, actions = labels.find_indices(deployment.labels)
        pairs.append(states[sample.state] * len(labels.actions) + actions[sample.action])
    _, pair = np.unique(np.concatenate(pairs), return_inverse=True)
    reward = np.concatenate([sample.reward for sample in samples])
    is_new = np.arange(len(pair)) >= len(pairs[0])
    is_nonzero = reward != 0
    means = f"their mean is {new.mean_reward:.4g}, against {old.mean_reward:.4g}"
    shift, error = _estimate_shift(pair[is_nonzero], is_new[is_nonzero], np.log(np.abs(reward[is_nonzero])))
    if abs(shift) > max(np.log(_MAX_REWARD_RATIO), 5 * error):
        size = f"{np.exp(abs(shift)):,.0f} times as {'large' if shift > 0 else 'small'}"
        yield f"for the same states and actions its rewards are about {size} as before ({means}), as if in another unit"
    is_shared = np.isin(pair, pair[is_new]) & np.isin(pair, pair[~is_new])
    if min((is_shared & is_new).sum(), (is_shared & ~is_new).sum()) < _MIN_SHARED_ROWS:
        return
    shift, error = _estimate_shift(pair, is_new, is_nonzero.astype(float))
    if not is_nonzero[is_new].any() and -shift > max(0.05, 5 * error):
        yield f"all its rewards are 0, but {-shift:.0%} of such rows had one before"
    shift, error = _estimate_shift(pair[is_nonzero], is_new[is_nonzero], np.sign(reward[is_nonzero]))
    new_signs, old_signs = (np.bincount(pair[side], np.sign(reward[side]), len(pair)) for side in (is_new, ~is_new))
    has_enough_rows = (is_shared & is_nonzero).sum() >= 4 * _MIN_SHARED_ROWS
    if has_enough_rows and abs(shift) > max(1.8, 5 * error) and not (new_signs * old_signs > 0).any():
        yield f"its rewards have changed sign ({means})"


def _estimate_shift(pair: Array, is_new: Array, values: Array) -> tuple[float, float]:
    """Regress `values` on `is_new` with a fixed effect for each pair. Return the coefficient and its standard error."""
    groups = 2 * pair + is_new
    group_count = 2 * (int(pair.max(initial=0)) + 1)
    counts = np.bincount(groups, minlength=group_count)
    means = np.bincount(groups, values, group_count) / np.maximum(counts, 1)
    weights = counts[::2] * counts[1::2] / np.maximum(counts[::2] + counts[1::2], 1)
    if weights.sum() < 3:
        return 0.0, np.inf
    differences = means[1::2] - means[::2]
    shift = float(weights @ differences / weights.sum())
    residual_squares = ((values - means[groups]) ** 2).sum() + weights @ (differences - shift) ** 2
    degrees_of_freedom = len(values) - np.count_nonzero(counts) + np.count_nonzero(weights) - 1
    return shift, float(np.sqrt(residual_squares / max(degrees_of_freedom, 1) / weights.sum()))
