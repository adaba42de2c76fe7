"""The commands that learn from samples."""

from pathlib import Path
from typing import Annotated

import tiderl as td
from tiderl._base.progress import show_progress
from tiderl.cli import log_options, options
from tiderl.cli.log_options import Bins, Columns, ExactLabels, Logs, Query
from tiderl.cli.models import format_heading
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
    declare_option,
)
from tiderl.cli.output import JsonOption, WorkersOption, output_result
lazy from tiderl.api.learning import is_log
lazy from tiderl.api.sources import write_item
lazy from tiderl.data.log import CHAINED_MESSAGE

_MODEL_SUFFIXES = (".npz", ".pomdp", ".mdp", ".csv")


def pasql(
    model: ModelArgument,
    period: Annotated[
        int | None, declare_option("The number of phases. By default 1, which is ASQL.", show=False)
    ] = None,
    steps: Annotated[int | None, declare_option("Steps for each seed. By default a million.", show=False)] = None,
    seeds: Annotated[int | None, declare_option("The number of runs. Their median is reported.", show=False)] = None,
    behavior: Annotated[
        str | None, declare_option("random (the default), uniform, or a policy file.", show=False)
    ] = None,
    restart: Annotated[
        float | None,
        declare_option("The probability of a restart after a step: 1 - discount. 0 is one path.", show=False),
    ] = None,
    memory: MemoryOption = None,
    step_size: Annotated[
        str | None,
        declare_option("visits (the default), polynomial:POWER, exponential:FIRST:LAST or constant:SIZE.", show=False),
    ] = None,
    gap: Annotated[bool, declare_option("Also compute Theorem 2's bound on the limit's loss.", "--gap")] = False,
    discount: Discount = None,
    horizon: Horizon = None,
    settings: Parameters = None,
    hide: Hide = None,
    column: Columns = None,
    bins: Bins = None,
    query: Query = None,
    exact_labels: ExactLabels = False,
    seed: Seed = 0,
    workers: WorkersOption = None,
    save: Save = None,
    plot: Plot = None,
    as_json: JsonOption = False,
) -> None:
    """Run periodic Q-learning and compare it with its exact limit. MODEL may also be a log."""
    options.check_outputs([*log_options.list_input_files([model]), behavior], save, plot)
    arguments = options.drop_unset(
        period=period,
        steps=steps,
        seeds=seeds,
        behavior=behavior,
        restart=restart,
        memory=memory,
        step_size=step_size,
        workers=workers,
    )
    read_options = log_options.parse_log_options(column, bins, query, exact_labels)
    if column or is_log(model):
        _reject_options("a log", {"--gap": gap, "--set": settings, "--hide": hide})
        subject = td.read_log(model, **read_options)
        arguments |= options.drop_unset(discount=discount, horizon=horizon)
    else:
        _reject_options("a model", {"--bins": bins, "--query": query, "--exact-labels": exact_labels})
        subject = td.load(model, discount, horizon=horizon, **options.parse_parameters(settings, hide))
        _reject_options("a live environment", {"--gap": gap and not isinstance(subject, td.Model)})
    with show_progress("Learning") as progress:
        result = td.pasql(subject, seed=seed, progress=progress, **arguments)
    output_result(result.with_gap() if gap else result, as_json, format_heading(model, subject), save, plot)


def learn(
    model: ModelArgument,
    period: Annotated[int | None, declare_option("Learn a table with this many phases.", show=False)] = None,
    nodes: Annotated[int | None, declare_option("Learn a controller with this many memory nodes.", show=False)] = None,
    memory: Annotated[
        str | None,
        declare_option("Learn a table over this agent state: latest, window:N or window:N+actions.", show=False),
    ] = None,
    steps: Annotated[
        int | None,
        declare_option(
            "The total budget: up to a million, 20 million for a table, 500,000 if stepped live.", show=False
        ),
    ] = None,
    starts: Annotated[
        int | None,
        declare_option("The number of random initialisations. By default it depends on --steps.", show=False),
    ] = None,
    discount: Discount = None,
    horizon: Horizon = None,
    settings: Parameters = None,
    hide: Hide = None,
    seed: Seed = 0,
    save: Save = None,
    plot: Plot = None,
    as_json: JsonOption = False,
) -> None:
    """Learn a policy, and the memory that it needs, from observations and rewards alone."""
    options.check_outputs([model], save, plot)
    subject = td.load(model, discount, horizon=horizon, **options.parse_parameters(settings, hide))
    arguments = options.drop_unset(period=period, nodes=nodes, memory=memory, steps=steps, starts=starts)
    with show_progress("Learning") as progress:
        result = td.learn(subject, seed=seed, progress=progress, **arguments)
    output_result(result, as_json, format_heading(model, subject), save, plot)


def fit(
    logs: Logs,
    hidden_states: Annotated[
        int | None, declare_option("Their number. By default it is chosen by held-out likelihood.", show=False)
    ] = None,
    visible: Annotated[bool, declare_option("Treat the logged state as the true state.", "--visible")] = False,
    discount: Annotated[float | None, declare_option("The model's discount. By default 0.95.", show=False)] = None,
    column: Columns = None,
    bins: Bins = None,
    query: Query = None,
    exact_labels: ExactLabels = False,
    seed: Seed = 0,
    workers: WorkersOption = None,
    save: Annotated[
        Path | None, declare_option("Write the model here: .npz, .pomdp, .mdp or .csv.", show=False)
    ] = None,
    plot: Plot = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate a model from a log, and say whether it has hidden state."""
    options.check_outputs(log_options.list_input_files(logs), None, plot)
    options.check_output(log_options.list_input_files(logs), save, _MODEL_SUFFIXES)
    _reject_options("a visible state", {"--plot": plot and visible})
    log = td.read_log(logs, **log_options.parse_log_options(column, bins, query, exact_labels))
    arguments = options.drop_unset(hidden_states=hidden_states, discount=discount, workers=workers)
    with show_progress("Fitting") as progress:
        model = td.fit(log, visible=visible, seed=seed, progress=progress, **arguments)
    notes = [f"Of the log: {CHAINED_MESSAGE}."] if log.chained else []
    notes += write_item(model, save) if save else []
    output_result(model, as_json, "\n".join(notes), None, plot)


def _reject_options(source: str, is_set: dict[str, object]) -> None:
    for name in filter(is_set.get, is_set):
        raise td.InputError(f"{name} cannot apply to {source}.")


COMMANDS = [pasql, learn, fit]
