"""The command line: parse, call the public API, print."""

import atexit
import contextlib
import gc
import io
import signal
import sys
from typing import Annotated

import typer

from tiderl._base import progress
from tiderl._base.errors import ConvergenceError, InputError, unwrap_interrupts
from tiderl._version import __version__
from tiderl.cli import assignment, learning, live, models, planning, shifting, studies
from tiderl.cli.output import redirect_stdout_to_stderr

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (live, assignment, planning, learning, shifting, models, studies):
    for command in group.COMMANDS:
        app.command(short_help=(command.__doc__ or "").split(". ")[0].rstrip(".") + ".")(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Tabular reinforcement learning in worlds that shift in response to the policy, or that hide their state."""


def _install_signal_handlers() -> None:
    """Unwind as on Ctrl-C, so that no temporary file or worker is left. Under nohup, SIGHUP stays ignored."""

    def raise_exit(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, raise_exit)


def main() -> None:
    gc.set_threshold(200_000)  # Imports allocate many long-lived objects.
    atexit.register(gc.freeze)  # Skips several full collections at exit.
    progress.enable_announcements()
    _install_signal_handlers()
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows a pipe cannot encode every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    is_json = "--json" in sys.argv and "--help" not in sys.argv
    try:
        with unwrap_interrupts(), redirect_stdout_to_stderr() if is_json else contextlib.nullcontext():
            app(prog_name="tiderl")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # For example, when piped to `head`.
        sys.exit(1)
    except (InputError, ConvergenceError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
