"""Decide which of a log's deployments are new, which are stored already, and where the new ones belong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tiderl._base.errors import InputError, quote_name
from tiderl.data.logged.checks import ACCEPT_HINT, check_deployment, check_year_rollover
from tiderl.data.logged.dates import list_date_readings, sort_chronologically
from tiderl.data.logged.deployment import Deployment
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.logged.labels import NO_LABELS, LabelSet, LogSchema
from tiderl.data.logged.overlap import drop_rows, find_overlap

_REPLACE_HINT = "give --replace (in Python, replace=True)"
_MAX_STEP_OVERLAP_CHECKS = 8  # of the newest deployments. Step ranges always overlap, so they rule none out


class Intake(NamedTuple):
    """A history with a log added, and the deployments that were added, skipped as stored, or removed.

    `permissions` are those of the `ParsedLog`.
    """

    history: DeploymentHistory
    added: list[Deployment]
    skipped: list[Deployment]
    replaced: list[Deployment]
    permissions: int = 0o777


class _Match(NamedTuple):
    """What remains to be added of a new deployment, the stored ones that it repeats, and the one that it replaces."""

    remainder: Deployment | None
    skipped: Sequence[Deployment] = ()
    replaced: Deployment | None = None


def add_deployments(
    history: DeploymentHistory,
    offered: Sequence[Deployment],
    schema: LogSchema,
    *,
    replace: bool = False,
    accept: bool = False,
) -> Intake:
    """Add deployments to a history. A changed one needs `replace`, and one that looks broken needs `accept`."""
    stored = history.deployments
    if regrouped := _find_regrouped(stored, offered):
        return Intake(history.with_deployments(stored, schema), [], regrouped, [])
    matcher = _DeploymentMatcher(stored, offered, schema, replace, accept)
    matches = [matcher.match_deployment(new) for new in offered]
    replacements = {old.key: new for new, _, old in matches if old is not None and new is not None}
    appended = [new for new, _, old in matches if old is None and new is not None]
    deployments = sort_deployments([replacements.get(old.key, old) for old in stored], appended, schema)
    added = [*appended, *replacements.values()]
    if not accept:
        _check_added(deployments, added, history.labels)
    if not schema.exact_labels:
        labels = NO_LABELS if replacements else history.labels
        labels.merge_labels(*(one.labels for one in (deployments if replacements else added))).reject_near_duplicates()
    skipped = {old.key: old for match in matches for old in match.skipped}
    replaced = [old for old in stored if old.key in replacements]
    return Intake(history.with_deployments(deployments, schema), added, list(skipped.values()), replaced)


def _find_regrouped(stored: Sequence[Deployment], offered: Sequence[Deployment]) -> list[Deployment]:
    """Return the run of stored deployments with exactly the offered rows, if those only lost or gained their labels.

    Digests are sums over rows, so a run's digest is a difference of prefix sums.
    """
    stored = [one for one in stored if not one.is_version_1]
    offered_digest = sum(int(one.digest, 16) for one in offered)
    prefix_starts = {0: 0}
    prefix_digest = 0
    for stop, one in enumerate(stored, 1):
        prefix_digest += int(one.digest, 16)
        run = stored[prefix_starts.get((prefix_digest - offered_digest) % 2**64, stop) : stop]
        if run and len(run) != len(offered) and (offered[0].label is None or all(old.label is None for old in run)):
            return run
        prefix_starts[prefix_digest % 2**64] = stop
    return []


class _DeploymentMatcher:
    """Matches new deployments with stored ones: by label, then by digest, then by their rows' episodes and times."""

    def __init__(
        self, stored: list[Deployment], offered: Sequence[Deployment], schema: LogSchema, replace: bool, accept: bool
    ) -> None:
        self.stored = [one for one in stored if not one.is_version_1]
        self.schema = schema
        self.replace = replace
        self.accept = accept
        self.date_readings = list_date_readings([one.label for one in (*stored, *offered) if one.label is not None])
        self.by_label = {key: one for one in self.stored for key in self._list_label_keys(one)}
        self.by_digest: dict[str, list[Deployment]] = {}
        for one in self.stored:
            self.by_digest.setdefault(one.digest, []).append(one)

    def match_deployment(self, new: Deployment) -> _Match:
        keys = [key for key in self._list_label_keys(new) if key in self.by_label]
        # Two weeks of a small business can be equal row for row. Their labels tell them apart, unless rows have dates.
        equal = [one for one in self.by_digest.get(new.digest, ()) if self._may_share_rows(new, one)]
        if not keys and not equal:
            return self._match_rows(new)
        old = self.by_label[keys[0]] if keys else equal[0]
        if old.digest == new.digest and not self._has_revised_details(new, old):
            return _Match(None, [old])
        if keys and len(keys) < len(self.date_readings):
            raise InputError(f"deployment {quote_name(new.label)} could be day or month first. Write it as 2024-01-31.")
        if not self.replace:
            name = "this log" if new.label is None else f"deployment {quote_name(new.label)}"
            change = (
                "propensities or holdout flags" if old.digest == new.digest else f"rows ({_compare_sizes(old, new)})"
            )
            raise InputError(
                f"{name} is held with other {change}. To correct it, {_REPLACE_HINT}. If these are new rows, give "
                "them a new label."
            )
        return _Match(new, replaced=old)

    def _list_label_keys(self, deployment: Deployment) -> list[object]:
        if deployment.label is None:
            return []
        return [deployment.label, *enumerate(seconds[deployment.label] for seconds in self.date_readings)]

    def _may_share_rows(self, new: Deployment, old: Deployment) -> bool:
        return old.label is None or new.label is None or self.schema.clock == "date"

    def _has_revised_details(self, new: Deployment, old: Deployment) -> bool:
        """Compare what the digest leaves out. Details that only one of them has count only with `replace`."""
        if self.replace and new.columns is not None and (old.columns is None or old.columns.key != new.columns.key):
            return True
        if (
            not new.has_row_details
            or min(new.sample_fraction, old.sample_fraction) < 1
            or new.row_count != old.row_count
        ):
            return False
        for name in ("propensity", "holdout"):
            now, before = (np.sort(np.nan_to_num(getattr(one.rows, name), nan=-1)) for one in (new, old))
            if now[-1] >= 0 and (self.replace or before[-1] >= 0) and not np.allclose(now, before):
                return True
        return False

    def _match_rows(self, new: Deployment) -> _Match:
        candidates = [one for one in self.stored if self._may_share_rows(new, one)]
        nearby = candidates[-_MAX_STEP_OVERLAP_CHECKS:] if self.schema.clock == "step" else candidates
        found = (find_overlap(new, one, self.schema.clock == "date") for one in nearby if self.schema.has_ids)
        overlaps = [overlap for overlap in found if overlap is not None]
        repeated = [one for one in overlaps if one.is_repeat and None in (new.label, one.stored.label)]
        revised = [one.stored for one in repeated if one.has_conflicts]
        if self.replace and not revised and len(repeated) == 1:
            revised = [repeated[0].stored]
        if revised and (len(revised) > 1 if self.replace else not self.accept):
            which = f"{len(revised)} deployments" if len(revised) > 1 else "a deployment"
            remedy = f"To correct that one, {_REPLACE_HINT}." if len(revised) == 1 else "Give only the new rows."
            raise InputError(
                f"this log repeats rows of {which} that the state holds ({_compare_sizes(revised[-1], new)}), and they "
                f"would count twice. {remedy} {ACCEPT_HINT}"
            )
        if self.replace and not repeated and candidates and new.label is None:
            if len(candidates) > 1 or candidates[0].label is not None:
                raise InputError(
                    "this log has no column deployment, so it is not clear which one it replaces. Add that column, or "
                    "revert the last update with --undo."
                )
            revised = candidates
        replaced = revised[0] if self.replace and revised else None
        shared = [one for one in overlaps if one.duplicates is not None and one.stored is not replaced]
        masks = [one.duplicates for one in shared if one.duplicates is not None]
        return _Match(drop_rows(new, np.any(masks, axis=0)) if masks else new, [one.stored for one in shared], replaced)


def _compare_sizes(old: Deployment, new: Deployment) -> str:
    before = f"{old.row_count:,} rows with the mean reward {old.mean_reward:.6g}"
    return f"{before}, now {new.row_count:,} with {new.mean_reward:.6g}"


def sort_deployments(stored: Sequence[Deployment], new: Sequence[Deployment], schema: LogSchema) -> list[Deployment]:
    """Sort oldest first: by label if the labels name times, else by the times of the rows, else by arrival."""
    version_1 = [one for one in stored if one.is_version_1]
    deployments = [*stored[len(version_1) :], *new]
    by_label = {one.label: one for one in deployments if one.label is not None}
    order = sort_chronologically(list(by_label)) if by_label else None
    if order is not None and (len(by_label) == len(deployments) or schema.clock != "date"):
        ranked = (by_label[label] for label in order)
        return version_1 + [one if one.label is None else next(ranked) for one in deployments]
    if schema.clock == "date" and all(one.span for one in deployments):
        return version_1 + sorted(deployments, key=lambda one: one.span or ())
    ordered = deployments[: len(deployments) - len(new)]
    for one in new:
        index = len(ordered)
        while index and _is_before(one, ordered[index - 1]):
            index -= 1
        ordered.insert(index, one)
    return version_1 + ordered


def _is_before(first: Deployment, second: Deployment) -> bool:
    return first.span is not None and second.span is not None and first.span[1] < second.span[0]


def _check_added(deployments: Sequence[Deployment], added: Sequence[Deployment], known: LabelSet) -> None:
    new_ids = {id(one) for one in added}
    if len(deployments) > 1 and id(deployments[0]) in new_ids and id(deployments[-1]) not in new_ids:
        check_year_rollover(deployments[0], deployments[1], deployments[-1])
    neighbour = next((one for one in deployments if id(one) not in new_ids), None)
    for one in deployments:
        if id(one) in new_ids:
            if neighbour is not None:
                check_deployment(one, neighbour, known)
            known = known.merge_labels(one.labels)
        neighbour = one
