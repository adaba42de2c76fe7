"""The commands info, evaluate, rollout and convert."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tiderl as td
from tiderl._base.errors import quote_name
from tiderl._base.progress import show_progress
from tiderl.cli import options
from tiderl.cli.options import (
    Discount,
    Hide,
    Horizon,
    ModelArgument,
    Parameters,
    Plot,
    Seed,
    TerminalValues,
    declare_option,
)
from tiderl.cli.output import JsonOption, output_result, print_output
lazy from tiderl._base.files import is_state_file
lazy from tiderl.api.evaluation import evaluate_with_bound
lazy from tiderl.api.inspection import describe_model
lazy from tiderl.api.sources import load_for_criterion, load_model, write_item
lazy from tiderl.io.log_writer import save_log
lazy from tiderl.performative.weekly.holdings import read_holdings

PolicyArgument = Annotated[str, typer.Argument(help='A policy file, a rule as FILE.py:NAME, or "uniform".')]
CriterionOption = Annotated[
    str | None, declare_option("average (per step, in the long run), total (discount 1) or discounted.", show=False)
]
ConstraintOption = Annotated[
    list[str] | None,
    declare_option(
        "COSTS=LIMIT: an upper limit on an expected cost. COSTS is FILE.py:NAME, an action or a state column.",
        "--constraint",
        "--constraints",
        show=False,
    ),
]
_READABLE_POLICIES = (".json", ".policy", ".alpha", ".pg")


def format_heading(name: str, subject: object) -> str:
    stand_in = " (a stand-in for the paper's Example 1)" if name == "example1" else ""
    return f"{name}{stand_in}: {subject!r}"


def load_subject(
    source: str,
    discount: float | None,
    horizon: str | None,
    settings: list[str] | None,
    hide: list[int] | None,
    criterion: str | None = None,
) -> Any:
    """Load a command's MODEL. `--set discount=X` and `--set horizon=N` mean the options of those names."""
    arguments = options.parse_parameters(settings, hide) | options.drop_unset(discount=discount, horizon=horizon)
    if "source" in arguments:
        raise td.InputError('--set cannot pass a parameter called "source". Rename it.')
    discount, horizon = arguments.pop("discount", None), arguments.pop("horizon", None)
    return load_for_criterion(source, criterion, discount, horizon, **arguments)


def parse_constraint_options(texts: list[str] | None) -> list[tuple[str, float]]:
    """Split each `COSTS=LIMIT` or `COSTS<=LIMIT`."""
    constraints = []
    for text in texts or []:
        costs, _, limit = text.rpartition("=")
        try:
            if not costs or costs.endswith(">"):
                raise ValueError
            constraints.append((costs.removesuffix("<").strip(), float(limit)))
        except ValueError:
            raise td.InputError(f"--constraint must be COSTS=LIMIT, an upper limit, not {quote_name(text)}.") from None
    return constraints


def info(
    model: ModelArgument,
    discount: Discount = None,
    horizon: Horizon = None,
    terminal_value: TerminalValues = None,
    settings: Parameters = None,
    hide: Hide = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's sizes, and its optimum if the state were visible. MODEL may also be the state of update."""
    if is_state_file(model):
        for name in options.drop_unset(
            discount=discount, horizon=horizon, terminal_value=terminal_value, set=settings, hide=hide
        ):
            raise td.InputError(f"--{name.replace('_', '-')} is for a model, so it cannot apply to a state file.")
        output_result(read_holdings(model), as_json, model)
        return
    subject = load_subject(model, discount, horizon, settings, hide)
    overview = describe_model(subject, options.parse_parameters(terminal_value) or None)
    output_result(overview, as_json, format_heading(model, subject))


def evaluate(
    model: ModelArgument,
    policy: PolicyArgument,
    criterion: CriterionOption = None,
    constraints: ConstraintOption = None,
    discount: Discount = None,
    horizon: Horizon = None,
    terminal_value: TerminalValues = None,
    settings: Parameters = None,
    hide: Hide = None,
    seed: Seed = 0,
    as_json: JsonOption = False,
) -> None:
    """Compute a policy's exact value, beside a bound on all policies."""
    limits = parse_constraint_options(constraints)
    subject = load_subject(model, discount, horizon, settings, hide, criterion)
    terminal_values = options.parse_parameters(terminal_value) or None
    result = evaluate_with_bound(subject, policy, criterion, limits, terminal_values, seed)
    output_result(result, as_json, format_heading(model, subject))


def rollout(
    model: ModelArgument,
    policy: PolicyArgument = "uniform",
    episodes: Annotated[int | None, declare_option("How many to run: 1000.", show=False)] = None,
    log: Annotated[Path | None, declare_option("Write the steps here: .csv or .parquet.", show=False)] = None,
    discount: Discount = None,
    horizon: Horizon = None,
    settings: Parameters = None,
    hide: Hide = None,
    seed: Seed = 0,
    plot: Plot = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate a policy, for a log and the distribution of its returns."""
    options.check_outputs([model, policy], None, plot)
    options.check_output([model, policy], log, (".csv", ".parquet"))
    subject = load_subject(model, discount, horizon, settings, hide)
    with show_progress("Simulating") as progress:
        result = td.rollout(subject, policy, seed=seed, progress=progress, **options.drop_unset(episodes=episodes))
    if log:
        save_log(result.log, log)
    output_result(result, as_json, format_heading(model, subject), plot=plot)


def convert(
    source: Annotated[str, typer.Argument(metavar="IN", help="A model, or a policy: .json, .policy, .alpha, .pg.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Model: .pomdp, .mdp, .npz, .csv. Policy: also .dot.")],
    model: Annotated[str | None, declare_option("The policy's model, for .policy, .alpha and .pg.", show=False)] = None,
    discount: Discount = None,
    horizon: Horizon = None,
    settings: Parameters = None,
    hide: Hide = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model or a policy in another format."""
    options.check_output([source, model], target)
    load_arguments = options.drop_unset(discount=discount, horizon=horizon) | options.parse_parameters(settings, hide)
    item: td.Model | td.Policy
    if not source.lower().endswith(_READABLE_POLICIES):
        item = load_model(source, "converting", **load_arguments)
        notes = write_item(item, target, model)
    else:
        if load_arguments and model is None:
            raise td.InputError(
                f"{next(iter(load_arguments))} is a setting of a model, so it cannot apply without --model."
            )
        subject = None if model is None else load_model(model, "converting", **load_arguments)
        item = td.load_policy(source, subject)
        notes = write_item(item, target, subject)
    print_output(as_json, {"path": str(target), "notes": notes}, f"Wrote {item!r} to {target}.", *notes)


COMMANDS = [info, evaluate, rollout, convert]
