"""The command that plans on a known model."""

import re
from pathlib import Path
from typing import Annotated

lazy import numpy as np

import tiderl as td
from tiderl._base.files import write_text
from tiderl._base.progress import show_progress
from tiderl.cli import options
from tiderl.cli.models import ConstraintOption, CriterionOption, format_heading, load_subject, parse_constraint_options
from tiderl.cli.options import (
    Discount,
    Hide,
    Horizon,
    MemoryOption,
    ModelArgument,
    Parameters,
    Plot,
    Save,
    Seed,
    TerminalValues,
    declare_option,
)
from tiderl.cli.output import JsonOption, output_result
lazy from tiderl.io.tables.csv_writer import format_csv


def plan(
    model: ModelArgument,
    criterion: CriterionOption = None,
    constraints: ConstraintOption = None,
    max_rules: Annotated[int | None, declare_option("Return a policy of at most this many rules.", show=False)] = None,
    period: Annotated[
        str | None, declare_option("The number of phases, or several to compare: 1-6 or 1,2,4.", show=False)
    ] = None,
    nodes: Annotated[
        str | None, declare_option("The number of memory nodes, or several to compare.", show=False)
    ] = None,
    deterministic: Annotated[bool, declare_option("Leave out stochastic controllers.", "--deterministic")] = False,
    time_limit: Annotated[
        float | None, declare_option("In seconds; 10 by default. Ctrl-C keeps the best.", show=False)
    ] = None,
    effort: Annotated[
        float | None, declare_option("Fixed work, about seconds, in place of the clock.", show=False)
    ] = None,
    memory: MemoryOption = None,
    discount: Discount = None,
    horizon: Horizon = None,
    terminal_value: TerminalValues = None,
    settings: Parameters = None,
    hide: Hide = None,
    seed: Seed = 0,
    save: Save = None,
    plot: Plot = None,
    values: Annotated[Path | None, declare_option("Write the state and action values here: .csv.", show=False)] = None,
    report: Annotated[
        Path | None, declare_option("Write a page that explains the plan here: .html.", show=False)
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Find the best policy for a known model, or the best small controller, and bound the optimum."""
    options.check_outputs([model], save, plot)
    options.check_output([model, save], values, (".csv",))
    options.check_output([model], report, (".html", ".htm"))
    limits = parse_constraint_options(constraints)
    periods = _parse_counts("period", period)
    node_counts = _parse_counts("nodes", nodes)
    subject = load_subject(model, discount, horizon, settings, hide, criterion)
    if values and not getattr(subject, "fully_observed", True):
        raise td.InputError("--values needs a visible state, but this model hides its state.")
    with show_progress("Planning") as progress:
        result = td.plan(
            subject,
            periods,
            nodes=node_counts,
            memory=memory,
            deterministic=deterministic,
            max_rules=max_rules,
            criterion=criterion,
            constraints=limits,
            terminal_values=options.parse_parameters(terminal_value) or None,
            time_limit=time_limit,
            effort=effort,
            seed=seed,
            progress=progress,
        )
    output_result(result, as_json, format_heading(model, subject), save, plot)
    if values:
        table = result.tabulate_values()
        write_text(values, format_csv(table.columns, [np.array(column.to_list(), object) for column in table]))
    if report:
        result.report(report)


def _parse_counts(name: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    ranges = [re.fullmatch(r"(\d{1,4})(?:(?:-|\.\.)(\d{1,4}))?", part.strip()) for part in text.split(",")]
    if None in ranges:
        raise td.InputError(
            f'cannot read the {name} "{text}". Write a number, a range such as 1-6, or a list such as 1,2,4.'
        )
    return sorted({count for match in ranges if match for count in range(int(match[1]), int(match[2] or match[1]) + 1)})


COMMANDS = [plan]
