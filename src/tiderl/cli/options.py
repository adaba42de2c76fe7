"""Options that several commands share, and their parsing."""

import ast
import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from tiderl._base.errors import InputError, quote_name
lazy from tiderl._base.files import refuse_state_file

POLICY_SUFFIXES = (".json", ".csv", ".dot", ".gv", ".policy", ".alpha", ".pg", ".sql")


def declare_option(help_text: str, *names: str, show: bool = True) -> Any:
    return typer.Option(*names, help=help_text, show_default=show)


ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A file, gym:ID, or a built-in example such as tiger.")
]
WorldArgument = Annotated[
    str, typer.Argument(metavar="WORLD", help="grid, grid8, routing, pricing, audience, or your own as FILE.py:NAME.")
]
Discount = Annotated[float | None, declare_option("Overrides the model's discount.", show=False)]
Horizon = Annotated[
    str | None, declare_option("Count only this many steps. `none` lifts the model's own limit.", show=False)
]
TerminalValues = Annotated[
    list[str] | None,
    declare_option("STATE=VALUE: what a state is worth at the horizon.", "--terminal-value", show=False),
]
Seed = Annotated[int, declare_option("The seed of the random numbers.")]
Period = Annotated[int, declare_option("The number of phases of the policy.")]
MemoryOption = Annotated[
    str | None, declare_option("The agent state: latest (the default), window:N or window:N+actions.", show=False)
]
Save = Annotated[
    Path | None, declare_option("Write the policy here: .json, .csv, .dot, .policy, .alpha, .pg or .sql.", show=False)
]
Plot = Annotated[Path | None, declare_option("Draw the curve here: .png, .pdf or .svg.", show=False)]
Parameters = Annotated[
    list[str] | None, declare_option("NAME=VALUE for an example or a world function.", "--set", show=False)
]
Hide = Annotated[list[int] | None, declare_option("A position of a Gymnasium observation to hide.", show=False)]
Regularization = Annotated[float, declare_option("The weight of the penalty on the squared occupancy.")]
Growth = Annotated[float, declare_option("The factor by which MDRR's share grows from round to round.")]
Delay = Annotated[int | None, declare_option("Rounds between retrainings: 3 for drr and mdrr, else 1.", show=False)]
Exploration = Annotated[
    float | None, declare_option("The share of uniform actions: 0.05 for samples, else 0.", show=False)
]


def parse_pairs(texts: list[str] | None) -> dict[str, str]:
    for text in texts or []:
        if "=" not in text:
            raise InputError(f"expected NAME=VALUE, not {quote_name(text)}.")
    return dict(text.split("=", 1) for text in texts or [])


def parse_parameters(texts: list[str] | None, hide: list[int] | None = None) -> dict[str, Any]:
    parsed: dict[str, Any] = {"hide": hide} if hide else {}
    for name, text in parse_pairs(texts).items():
        parsed[name] = _parse_value(text)
    return parsed


def _parse_value(text: str) -> Any:
    """Parse a JSON or Python literal, such as `false`, `False` or `(1, 2)`, or return `text` unchanged."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return text


def drop_unset(**settings: Any) -> dict[str, Any]:
    """Omit the settings that are None, so that each default is defined once, in the verb."""
    return {name: value for name, value in settings.items() if value is not None}


def check_outputs(inputs: Iterable[str | Path | None], save: Path | None, plot: Path | None = None) -> None:
    """Validate the output paths before the work starts."""
    check_output(inputs, save, POLICY_SUFFIXES)
    check_output(inputs, plot, (".png", ".pdf", ".svg"))


def check_output(
    inputs: Iterable[str | Path | None], path: Path | None, suffixes: tuple[str, ...] = (), *, is_state: bool = False
) -> None:
    if path is None:
        return
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: the name must end in one of {', '.join(suffixes)}.")
    if not is_state:
        refuse_state_file(path)
    if not path.parent.is_dir():
        raise InputError(f"{path}: the directory {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path}: there is no permission to write in the directory {path.parent}.")
    if any(name and os.path.realpath(name) == os.path.realpath(path) for name in inputs):
        raise InputError(f"{path}: this command also reads that file, and would overwrite it. Choose another name.")
