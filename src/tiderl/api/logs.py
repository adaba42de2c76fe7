"""Resolve a verb's `log` argument to parsed deployments."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tiderl._base.errors import InputError, format_names
from tiderl.data.log import Log, ParsedLog
from tiderl.data.logged.building import convert_to_one_step
from tiderl.data.logged.labels import LogSchema, StopReason
from tiderl.performative.weekly.state import RetrainerState
lazy from tiderl.io.tables.decoding.decoder import reconcile_schema
lazy from tiderl.io.tables.logs import apply_options, parse_log


def resolve_log(
    log: Any,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    *,
    bins: Mapping[str, int | Sequence[float]] | None = None,
    query: str | None = None,
    exact_labels: bool = False,
    stopped: StopReason | None = None,
    discount: float | None = None,
    extra_columns: Collection[str] = (),
    state: RetrainerState | None = None,
    replace: bool = False,
) -> ParsedLog:
    """Parse anything that `read_log` takes, or adapt a `Log`, to match the earlier logs of `state`.

    Args:
        extra_columns: Raw columns to read beside the features, such as those that conditions name.
        replace: Whether the log may replace a deployment. It then keeps the files that `state` has already.

    >>> resolve_log({"action": [5, 5], "reward": [1, 2]}, discount=0).build_history().build_rows().terminated
    array([ True,  True])
    """
    stored = LogSchema() if state is None else state.history.schema
    if not isinstance(log, Log):
        deployments = [] if state is None or replace else state.history.deployments
        stored_files = {digest: deployment for deployment in deployments for digest in deployment.file_digests}
        parsed = parse_log(
            log,
            columns,
            bins=bins,
            query=query,
            schema=apply_options(stored, exact_labels, stopped),
            one_step=discount == 0,
            extra_columns=extra_columns,
            stored_files=None if state is None else stored_files,
        )
        if state is None and not exact_labels:  # With a state, they are compared with the stored labels too.
            parsed.labels.reject_near_duplicates()
        return parsed
    for name, value in (("columns", columns), ("bins", bins), ("query", query)):
        if value:
            raise InputError(f"{name} does not apply to a log that has been read. Give it to read_log.")
    parsed = log.reading
    sample = parsed.deployments[0].columns
    if missing := set(extra_columns) - set(parsed.schema.state_columns) - set(sample.frame.columns if sample else ()):
        raise InputError(f"this Log lacks the columns {format_names(sorted(missing))}. Give the log's source instead.")
    schema = _adapt_schema(parsed.schema, stored) if stored.action_columns else parsed.schema
    if discount == 0:
        parsed = parsed._replace(deployments=[convert_to_one_step(one, schema.has_ids) for one in parsed.deployments])
        schema = schema.replace_fields(chained=False)
    return parsed._replace(schema=apply_options(schema, exact_labels, stopped))


def _adapt_schema(schema: LogSchema, stored: LogSchema) -> LogSchema:
    """Require a log that was read by itself to have been read as the stored ones were."""
    reconcile_schema(schema, stored)
    if sorted(schema.bins.values()) != sorted(stored.bins.values()):
        raise InputError("this log's bins are not those that are held. Give update the log's source instead.")
    if changed := [name for name, kind in schema.column_types.items() if stored.column_types.get(name, kind) != kind]:
        raise InputError(f"this Log has other types in {format_names(changed)}. Give update the log's source instead.")
    return stored.replace_fields(
        columns=stored.columns | schema.columns,
        column_types=stored.column_types | schema.column_types,
        exact_labels=stored.exact_labels or schema.exact_labels,
        stopped=schema.stopped or stored.stopped,
        **{name: getattr(schema, name) for name in ("clock", "has_ids", "has_end_marks", "chained")},
    )
