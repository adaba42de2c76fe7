"""The commands for studies: sweep, report and reproduce."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from tiderl._base.progress import show_progress
from tiderl.cli.output import JsonOption, WorkersOption, print_output
lazy from tiderl.studies.output_files import REPORT_NAME, lock_outputs
lazy from tiderl.studies.papers import copy_study
lazy from tiderl.studies.report import write_report
lazy from tiderl.studies.sweep import sweep as run_sweep

OutOption = Annotated[Path | None, typer.Option(help="The directory of results. Runs that it holds are reused.")]
QuickOption = Annotated[bool, typer.Option("--quick", help="Use the study's smaller sizes.")]
SchedulerOption = Annotated[str | None, typer.Option(help="Run on the Dask scheduler at this address.")]


def sweep(
    study: Annotated[Path, typer.Argument(help="A TOML study file.")],
    out: OutOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    quick: QuickOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a grid of settings and seeds. Run it again to resume or extend it."""
    results = _run_study(study, out or Path(f"{study.stem}-results"), workers, scheduler, quick)
    _output_results(results, as_json, {}, f"For tables and figures, run: tiderl report {results.folder}")


def report(
    folder: Annotated[Path, typer.Argument(help="A folder that sweep or reproduce wrote.")],
    as_json: JsonOption = False,
) -> None:
    """Write one HTML page with a study's settings, tables and figures."""
    _output_report(folder, 0, as_json)


def reproduce(
    paper: Annotated[str, typer.Argument(help="performative or periodic, or optimum for retraining against the best.")],
    out: OutOption = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    quick: QuickOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a paper's experiments, and check its claims against them."""
    directory = out or Path(f"{paper}-results")
    study = copy_study(paper, directory)
    with lock_outputs(directory) as files:
        files.require_unmodified([REPORT_NAME])  # Fail before the runs.
    _output_report(directory, _run_study(study, directory, workers, scheduler, quick).computed, as_json)


def _run_study(study: Path, out: Path, workers: int | None, scheduler: str | None, quick: bool) -> Any:
    try:
        with show_progress("Running") as progress:
            return run_sweep(study, out, workers=workers, executor=scheduler, quick=quick, progress=progress)
    except KeyboardInterrupt:
        typer.echo(f"Stopped. Finished runs are kept in {out}, and the same command resumes them.", err=True)
        raise


def _output_report(folder: Path, computed: int, as_json: bool) -> None:
    page, claims, results = write_report(folder)
    lines = [f"  {claim.verdict}: {claim.text} {claim.evidence}" for claim in claims]
    if claims and results.study.quick:
        lines.append("These quick runs are too short to judge the claims. Leave out --quick.")
    data = {"report": str(page), "claims": [claim._asdict() for claim in claims]}
    _output_results(dataclasses.replace(results, computed=computed), as_json, data, *lines, f"The report is {page}")


def _output_results(results: Any, as_json: bool, data: dict[str, Any], *lines: str) -> None:
    print_output(as_json, results.to_dict() | data, results.summary(), *lines)
    if results.failed:
        raise typer.Exit(1)


COMMANDS = [sweep, report, reproduce]
