"""The command that says what a policy would earn, by a log."""

from typing import Annotated

import typer

import tiderl as td
from tiderl.cli import log_options
from tiderl.cli.log_options import Bins, Columns, ExactLabels, Query, Stopped
from tiderl.cli.options import declare_option
from tiderl.cli.output import JsonOption, output_result

_RULE = "a policy file, a table keyed by the state's columns, file.py:function, or uniform"
Baseline = Annotated[
    str | None, declare_option(f"The policy that was in place: {_RULE}. By default the log's own.", show=False)
]


def assess(
    sources: Annotated[
        list[str], typer.Argument(metavar="LOG... POLICY", help=f"{log_options.LOGS_HELP} Then {_RULE}.")
    ],
    discount: Annotated[float, declare_option("The discount. It may be 1 if the log's episodes end.", show=False)],
    policy: Annotated[str | None, declare_option("The policy, if it is not the last argument.", show=False)] = None,
    baseline: Baseline = None,
    column: Columns = None,
    bins: Bins = None,
    query: Query = None,
    exact_labels: ExactLabels = False,
    stopped: Stopped = None,
    as_json: JsonOption = False,
) -> None:
    """Say what a policy would earn, by a log."""
    if policy is None:
        *sources, policy = sources
    if not sources:
        raise td.InputError("give a log and a policy, as in: tiderl assess week.csv policy.json --discount 0.9")
    log_keywords = log_options.parse_log_options(column, bins, query, exact_labels, stopped)
    output_result(td.assess(sources, policy, discount=discount, baseline=baseline, **log_keywords), as_json)
