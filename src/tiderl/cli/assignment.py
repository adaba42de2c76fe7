"""The command that draws this week's actions."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import tiderl as td
from tiderl._base.layout import format_columns
from tiderl.cli import log_options, options
from tiderl.cli.log_options import Query
from tiderl.cli.options import Seed, declare_option
from tiderl.cli.output import JsonOption, print_output
lazy from tiderl.core.policy.frames import select_columns
lazy from tiderl.io.log_writer import escape_frame, save_log


def assign(
    policy: Annotated[Path, typer.Argument(metavar="POLICY", help="The .json file that update saved.")],
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A file or a database, with one row per customer.")],
    id_column: Annotated[str, declare_option("The column that identifies a customer.", show=False)],
    deployment: Annotated[str, declare_option("The name of this period, such as 2027-W03.", show=False)],
    holdout: Annotated[float, declare_option("The fraction of the customers that stay on the baseline.")] = 0.0,
    baseline: Annotated[
        Path | None, declare_option("The .json policy for the holdout. By default the policy's own.", show=False)
    ] = None,
    query: Query = None,
    seed: Seed = 0,
    save: Annotated[
        Path | None, declare_option("Write the rows here: .csv or .parquet. By default they are printed.", show=False)
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Draw each customer's action, and record its propensity."""
    input_files = log_options.list_input_files([table])
    options.check_output([policy, baseline, *input_files], save, (".csv", ".parquet"))
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        rows = td.assign(
            policy,
            table,
            id_column=id_column,
            deployment=deployment,
            holdout=holdout,
            seed=seed,
            baseline=baseline,
            query=query,
        )
    notes = [str(warning.message) for warning in caught]
    if save is None and not as_json:
        sys.stderr.writelines(f"{note}\n" for note in notes)
        sys.stdout.write(escape_frame(rows).write_csv())
        return
    counts = dict(rows["action"].value_counts().sort("action").iter_rows())
    data = {"rows": rows.height, "holdout_rows": rows["holdout"].sum(), "action_counts": counts, "notes": notes}
    if save is None:
        columns = select_columns(rows, [id_column, "action", "holdout", "deployment", "propensity"])
        data |= columns.to_dict(as_series=False)
    else:
        # The rows are as private as the table that they copy.
        modes = [path.stat().st_mode | 0o600 for path in map(Path, input_files) if path.is_file()]
        save_log(rows, save, mode=min(modes, default=0o600) & 0o666)
    print_output(
        as_json,
        data,
        f"Assigned {rows.height:,} rows for {deployment}, {data['holdout_rows']:,} of them to the holdout.",
        format_columns(*((action, f"{count:,}", f"{count / rows.height:.1%}") for action, count in counts.items())),
        *notes,
    )


COMMANDS = [assign]
