"""Off-policy evaluation: what a policy would earn, estimated from a log."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tiderl._base.errors import InputError, quote_name, require_number, unwrap_interrupts
from tiderl.api.logs import resolve_log
from tiderl.api.sources import resolve_policy
from tiderl.core.policy.columnar import ColumnPolicy
from tiderl.core.policy.forbidden import list_condition_columns
from tiderl.core.policy.policy import Policy
from tiderl.data.log import Log
from tiderl.data.logged.labels import StopReason
from tiderl.offline import assessment, rules
from tiderl.offline.assessment import Assessment
from tiderl.offline.fitting import is_table_rule
from tiderl.offline.limits import ActionLimits
lazy from tiderl.io.tables.decoded_table import decode_table
lazy from tiderl.io.tables.headers import ColumnSpec
lazy from tiderl.io.tables.sources import open_table


@unwrap_interrupts()
def assess(
    log: Any,
    policy: Any,
    discount: float,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    *,
    baseline: Any = None,
    bins: Mapping[str, int | Sequence[float]] | None = None,
    query: str | None = None,
    exact_labels: bool = False,
    stopped: StopReason | None = None,
) -> Assessment:
    """A policy's value and its lift over the baseline, with 95% intervals, and how much of it the log supports.

    This assumes that the logged state holds whatever drove the logged action. For a policy that was chosen on this same
    log the figures are too high: those of `Retrainer.update` allow for that.

    Args:
        log: A `Log`, or anything that `read_log` takes.
        policy: A policy without memory, a table keyed by the state's columns, a file of either, a mapping from states,
            a function of the state, or "uniform". With `features` and no `state`, a function gets the table.
        discount: It may be 1 if the log's episodes end.
        columns: As in `read_log`. By default, those of the state and their `bins` are the policy's own.
        baseline: The same kinds as `policy`. By default it is what the log itself does.
        bins: As in `read_log`.
        query: As in `read_log`.
        exact_labels: As in `read_log`.
        stopped: As in `read_log`.

    Examples:
        >>> log = {"state": ["new"] * 80, "action": ["wait", "offer"] * 40, "reward": [0, 1] * 40, "done": [True] * 80}
        >>> result = assess(log, {"new": "offer"}, discount=1)
        >>> round(result.value, 2), round(result.lift, 2), result.support
        (1.0, 0.5, 1.0)
    """
    require_number("discount", discount, 0, 1)
    policy = _load_policy_file("policy", policy)
    extra_columns: tuple[str, ...] = ()
    if isinstance(policy, Policy) and not isinstance(log, Log):
        extra_columns = list_condition_columns(policy.forbidden)
        if isinstance(policy, ColumnPolicy) and not policy.spaces.columns:
            extra_columns += policy.input_columns
            columns = {"features": policy.input_columns or None, **(columns or {})}
        elif len(policy.spaces.columns) > 1:
            columns = {"state": policy.spaces.columns, **(columns or {})}
        bins = dict(policy.spaces.bins) | dict(bins or {})
    history = resolve_log(
        log,
        columns,
        bins=bins,
        query=query,
        exact_labels=exact_labels,
        stopped=stopped,
        discount=discount,
        extra_columns=extra_columns,
    ).build_history()
    history.require_explained_stops()

    def parse_source(name: str, source: Any) -> Any:
        if is_table_rule(source := _load_policy_file(name, source), history):
            return source
        return rules.parse_rule(name, rules.tabulate_rule(name, resolve_rule(name, source), history), history)

    given_baseline = None if baseline is None else parse_source("baseline", baseline)
    limits = ActionLimits.from_settings(forbidden=policy.forbidden if isinstance(policy, Policy) else None)
    return assessment.assess_policy(history, parse_source("policy", policy), float(discount), given_baseline, limits)


def resolve_rule(name: str, source: Any) -> Any:
    """A function as it is, and any other `policy`, `baseline` or `allowed` as `rules.serialize_rule` gives it."""
    source = _load_policy_file(name, source)
    if callable(source):
        return source
    is_file = isinstance(source, str | os.PathLike) and source != rules.DEFAULT_KEYWORDS[name]
    if is_file or hasattr(source, "__arrow_c_stream__"):
        source = _read_text_columns(source)
    return rules.serialize_rule(name, source)


def _load_policy_file(name: str, source: Any) -> Any:
    if isinstance(source, str | os.PathLike) and (".py:" in str(source) or Path(source).suffix.lower() == ".json"):
        return resolve_policy(source)
    if isinstance(source, str) and source != rules.DEFAULT_KEYWORDS[name] and not Path(source).suffix:
        raise InputError(
            f'{name} must be "{rules.DEFAULT_KEYWORDS[name]}" or the name of a file, not {quote_name(source)}.'
        )
    return source


def _read_text_columns(source: Any) -> dict[str, list[str]]:
    """All of a table, as text. What its headings mean is known only once a log has been read."""
    headings = [heading for heading in open_table(source, set()).header if heading.strip()]
    table = decode_table(source, {heading: ColumnSpec("label", required=True) for heading in headings})
    return {
        heading: np.array([*table.labels[heading], ""], object)[table.values[heading]].tolist() for heading in headings
    }
