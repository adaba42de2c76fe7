"""Print a command's result as text or JSON, and write its output files."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import tiderl as td
from tiderl._base.results import Result, to_json_value
lazy from tiderl._base import plotting

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object, and all else on standard error.")]
WorkersOption = Annotated[int | None, typer.Option(help="How many cores to use. All by default.", show_default=False)]


_streams: list[TextIO] = []


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect file descriptor 1, so that output of users' code and of worker processes cannot corrupt the JSON."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as original, redirect_stdout(sys.stderr):
        _streams.append(original)
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(_streams.pop().fileno(), 1)


def output_result(
    result: Result, as_json: bool, heading: str = "", save: Path | None = None, plot: Path | None = None
) -> None:
    """Write the result's policy to `save` and its figure to `plot`, if given, and print the result."""
    if save:
        td.save(result.policy, save)  # type: ignore[attr-defined]
    if plot:
        panel_settings = result._list_panels()
        figure, axes = plotting.create_panels(1, len(panel_settings), *((6.4, 4) if len(panel_settings) == 1 else ()))
        for panel, settings in zip(axes, panel_settings, strict=True):
            result.plot(panel, **settings)  # type: ignore[attr-defined]
        plotting.save_figure(figure, plot)
    print_output(as_json, result.to_dict() if as_json else {}, *([heading, ""] if heading else []), result.summary())


def print_output(as_json: bool, data: dict[str, Any], *summary: str) -> None:
    """Print `summary` with control characters replaced, and with `as_json` also `data`."""
    text = "".join(
        character if character.isprintable() or character == "\n" else "?" for character in "\n".join(summary)
    )
    print(text, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(to_json_value(data)), file=_streams[-1] if _streams else sys.stdout)
