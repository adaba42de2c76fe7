"""Run each page's examples in order, in an empty directory.

A block with a title is also saved under that name. A text block right after an example is what that example prints,
with "..." for anything.
"""

import gzip
import re
import runpy
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tiderl.cli import app

ROOT = Path(__file__).parents[1]
HILLSTROM_ARCHIVE = ROOT.parent / "shared" / "data" / "hillstrom" / "hillstrom.csv.gz"
BLOCK = re.compile(
    r'^```(python|sh|toml)(?: title="([^"]+)")?\n(.*?)^```\n(?:\s*^```text\n(.*?)^```)?', re.DOTALL | re.MULTILINE
)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]


def run_commands(code):
    for line in re.findall(r"^tiderl (.*)", code.replace("\\\n", ""), re.MULTILINE):
        result = CliRunner().invoke(app, shlex.split(line, comments=True), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        print(result.stdout, end="")


def matches_output(expected, printed):
    pattern = ".*?".join(re.escape("".join(part.split())) for part in expected.split("..."))
    return re.fullmatch(pattern, "".join(printed.split())) is not None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page.name == "hillstrom.md":
        if not HILLSTROM_ARCHIVE.exists():
            pytest.skip("Hillstrom's file is not beside this checkout")
        Path("hillstrom.csv").write_bytes(gzip.decompress(HILLSTROM_ARCHIVE.read_bytes()))
    names = {}
    for language, title, code, expected in BLOCK.findall(page.read_text("utf-8")):
        if title:
            Path(title).write_text(code, "utf-8")
        if language == "python":
            exec(code, names)
        elif language == "sh":
            run_commands(code)
        printed = capsys.readouterr().out
        assert not expected or matches_output(expected, printed), f"{code}\nprints\n{printed}"


def test_the_command_reference_is_current():
    writer = runpy.run_path(str(ROOT / "docs" / "write_commands.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["format_page"](), "run make commands"
