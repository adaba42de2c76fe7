"""The command that retrains a live system from its logs."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import tiderl as td
from tiderl._base.errors import quote_name, require_choice
from tiderl.cli import log_options, options
from tiderl.cli.assessment import Baseline, assess
from tiderl.cli.log_options import Bins, Columns, ExactLabels, Query, Stopped
from tiderl.cli.options import Delay, Save, declare_option
from tiderl.cli.output import JsonOption, output_result


def update(
    logs: Annotated[list[str] | None, typer.Argument(metavar="LOG...", help=log_options.LOGS_HELP)] = None,
    discount: Annotated[
        float | None, declare_option("The discount. Needed unless --state holds one.", show=False)
    ] = None,
    state: Annotated[
        Path | None,
        declare_option("Keep the data of earlier calls, the columns and the settings in this file.", show=False),
    ] = None,
    baseline: Baseline = None,
    allowed: Annotated[
        str | None,
        declare_option("all, or a table of actions to try although no log has shown them there.", show=False),
    ] = None,
    risk: Annotated[
        float | None,
        declare_option("The loss that is tolerated, as a share of the baseline's value: 0.01.", show=False),
    ] = None,
    max_share: Annotated[
        list[str] | None, declare_option("ACTION=SHARE: cap an action, as in call=0.05.", show=False)
    ] = None,
    forbidden: Annotated[
        list[str] | None,
        declare_option('ACTION to close it, or ACTION=CONDITION in SQL, as in "call=age < 30".', show=False),
    ] = None,
    max_rules: Annotated[
        int | None, declare_option("Make the policy a list of at most this many rules.", show=False)
    ] = None,
    unset: Annotated[
        list[str] | None, declare_option("Lift a limit of --state: max-share, forbidden or max-rules.", show=False)
    ] = None,
    report: Annotated[
        Path | None, declare_option("Write the decision and its evidence to this .html file.", show=False)
    ] = None,
    method: Annotated[str | None, declare_option("pooled (the default), rr, drr or mdrr.", show=False)] = None,
    solver: Annotated[
        str | None, declare_option("cautious (the default), anticipating, newton, ftrl or rga.", show=False)
    ] = None,
    regularization: Annotated[
        float | None, declare_option("Selects newton, with this penalty on the squared occupancy.", show=False)
    ] = None,
    exploration: Annotated[
        float | None,
        declare_option("The most traffic to spend on trials: 0.1. For newton, the uniform share: 0.05.", show=False),
    ] = None,
    delay: Delay = None,
    growth: Annotated[float | None, declare_option("MDRR's growth: 1.1.", show=False)] = None,
    column: Columns = None,
    bins: Bins = None,
    query: Query = None,
    exact_labels: ExactLabels = False,
    stopped: Stopped = None,
    replace: Annotated[bool, declare_option("Let a changed deployment replace the stored one.", "--replace")] = False,
    accept: Annotated[bool, declare_option("Take a deployment although it looks broken.", "--accept")] = False,
    undo: Annotated[bool, declare_option("Take back the last update of --state. It needs no log.", "--undo")] = False,
    seed: Annotated[int | None, declare_option("For MDRR's choice of samples: 0.", show=False)] = None,
    save: Save = None,
    as_json: JsonOption = False,
) -> None:
    """Turn a live system's log into the next policy to deploy, and say what it will earn."""
    inputs = log_options.list_input_files([*(logs or []), *filter(None, (baseline, allowed))])
    options.check_outputs([*inputs, state], save)
    options.check_output(inputs, state, is_state=True)
    options.check_output([*inputs, state], report, (".html", ".htm"))
    settings = options.drop_unset(
        discount=discount,
        baseline=baseline,
        allowed=allowed,
        risk=risk,
        max_share=_parse_caps(max_share) or None,
        forbidden=_parse_forbidden(forbidden) or None,
        max_rules=max_rules,
        method=method,
        solver=solver,
        regularization=regularization,
        exploration=exploration,
        delay=delay,
        growth=growth,
        seed=seed,
    )
    for name in unset or []:
        require_choice("limit", name.replace("_", "-"), ("max-share", "forbidden", "max-rules"))
        settings.setdefault(name.replace("-", "_"), None)
    log_keywords = log_options.parse_log_options(column, bins, query, exact_labels, stopped)
    if undo:
        if logs or log_keywords or replace or accept or report:
            raise td.InputError("--undo takes no log, and no option for one. Undo first, and then update.")
        _undo_update(state, settings, save, as_json)
        return
    if not logs:
        raise td.InputError("give a log, as in: tiderl update week.csv --discount 0.9")
    if replace and state is None:
        raise td.InputError("--replace applies only with --state.")
    # The state is written last, so that after any failure the same call can be made again.
    with (
        td.Retrainer.open(state, **settings)
        if state
        else nullcontext(td.Retrainer.from_settings(settings)) as retrainer
    ):
        # Without an earlier policy to keep, waiting for the schedule would leave nothing to deploy.
        force = not retrainer.state.history.usable_entry_count
        result = retrainer.update(logs, replace=replace, accept=accept, force=force, **log_keywords)
        if save:
            td.save(result.policy, save)
        if report:
            result.report(report)
    output_result(result, as_json)


def _parse_caps(texts: list[str] | None) -> dict[str, float]:
    caps = {}
    for text in texts or []:
        action, separator, share = text.rpartition("=")
        try:
            caps[action.strip()] = float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
        except ValueError:
            separator = ""
        if not separator:
            raise td.InputError(f"--max-share needs ACTION=SHARE, as in call=0.05, not {quote_name(text)}.")
    return caps


def _parse_forbidden(texts: list[str] | None) -> dict[str, str]:
    """Join the conditions of an action that is named more than once."""
    conditions: dict[str, str] = {}
    for text in texts or []:
        action, separator, condition = map(str.strip, text.partition("="))
        condition = condition if separator else "TRUE"
        conditions[action] = f"({conditions[action]}) OR ({condition})" if action in conditions else condition
    return conditions


def _undo_update(state: Path | None, settings: dict[str, Any], save: Path | None, as_json: bool) -> None:
    if state is None or not state.exists():
        raise td.InputError("--undo needs --state, with a file that exists.")
    with td.Retrainer.open(state, **settings) as retrainer:
        if retrainer.state.record_settings(retrainer.settings) is not retrainer.state:
            raise td.InputError("--undo restores the earlier settings, so it takes no new ones.")
        holdings = retrainer.undo()
        if save:
            if retrainer.policy is None:
                raise td.InputError("no policy was issued before that update, so leave out --save.")
            td.save(retrainer.policy, save)
    output_result(holdings, as_json, "The last update is taken back.")


COMMANDS = [update, assess]
