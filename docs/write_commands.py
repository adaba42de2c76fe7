"""Write commands.md from the commands. `make commands` runs this, and a test checks that the page is current."""

import inspect
from pathlib import Path

import typer.main

from tiderl.cli import app

PAGE = Path(__file__).with_name("commands.md")
INTRODUCTION = """# Commands

`make commands` writes this page from the commands. `tiderl COMMAND --help` prints the same.

Every command takes `--json`, which prints one object on standard output and all else on standard error. Bad input exits
with status 2 and one message, and a solver that does not converge, or a failed run in a study, with status 1.
"""


def format_usage(parameter):
    if parameter.param_type_name == "argument":
        return (parameter.metavar or parameter.name).upper()
    return parameter.opts[0]


def format_help(parameter):
    shown = getattr(parameter, "show_default", False) and parameter.default not in (None, False)
    text = (parameter.help or "") + (f" Default: {parameter.default}." if shown else "")
    return text.replace("|", "\\|").replace("<", "&lt;")


def format_section(name, command):
    parameters = [parameter for parameter in command.params if parameter.opts[0] != "--json"]
    rows = [f"| `{format_usage(parameter)}` | {format_help(parameter)} |" for parameter in parameters]
    return "\n".join(
        [f"## {name}", "", inspect.cleandoc(command.help), "", "| Takes | Meaning |", "|---|---|", *rows, ""]
    )


def format_page():
    commands = typer.main.get_command(app).commands
    return "\n".join([INTRODUCTION, *(format_section(name, command) for name, command in commands.items())])


if __name__ == "__main__":
    PAGE.write_text(format_page(), "utf-8")
