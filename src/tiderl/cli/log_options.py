"""The options of every command that reads a log."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from tiderl._base.errors import InputError, quote_name
from tiderl.cli.options import declare_option, parse_pairs
lazy from tiderl.io.tables.sources import expand_pattern

LOGS_HELP = "CSV, Parquet or workbook files with one row for each step, a pattern, or the URL of a database."
Logs = Annotated[list[str], typer.Argument(metavar="LOG...", help=LOGS_HELP)]
Columns = Annotated[
    list[str] | None,
    declare_option(
        "ROLE=HEADING, as in state=plan or features=score_*. Repeat it for several columns.", "--column", show=False
    ),
]
Bins = Annotated[
    list[str] | None,
    declare_option("COLUMN=5 for five quantile bins, or COLUMN=3,12 for these edges.", "--bins", show=False),
]
Query = Annotated[str | None, declare_option("What to select from a database.", show=False)]
ExactLabels = Annotated[
    bool, declare_option("A log's labels are meant as they are, however alike or many.", "--exact-labels")
]
Stopped = Annotated[
    str | None,
    declare_option("left or censored: why the rows of an episode stop before the log ends.", show=False),
]


def parse_log_options(
    column: list[str] | None, bins: list[str] | None, query: str | None, exact_labels: bool, stopped: str | None = None
) -> dict[str, Any]:
    """Return the keywords of `read_log` that the user gave.

    >>> parse_log_options(["state=plan", "state=tenure"], ["tenure=3,12"], None, False)
    {'columns': {'state': ['plan', 'tenure']}, 'bins': {'tenure': [3.0, 12.0]}}
    """
    columns: dict[str, list[str]] = {}
    for text in column or []:
        for role, heading in parse_pairs([text]).items():
            columns.setdefault(role, []).append(heading)
    edges = {name: _parse_bins(text) for name, text in parse_pairs(bins).items()}
    keywords = {"columns": columns, "bins": edges, "query": query, "exact_labels": exact_labels, "stopped": stopped}
    return {name: value for name, value in keywords.items() if value}


def _parse_bins(text: str) -> int | list[float]:
    try:
        return int(text) if text.strip().isdigit() else [float(edge) for edge in text.strip("[],").split(",")]
    except ValueError:
        raise InputError(f"--bins needs a number of bins, or edges as in 3,12, not {quote_name(text)}.") from None


def list_input_files(logs: Sequence[str]) -> list[str]:
    """List every file that these arguments may read, so that no output overwrites one."""
    names = [*logs, *(name.rpartition("#")[0] for name in logs), *(name.partition(":///")[2] for name in logs)]
    return [*names, *(match for name in logs for match in expand_pattern(name))]
