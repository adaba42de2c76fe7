"""One self-contained HTML page for a directory of results, with each figure as PNG and PDF beside it."""

import base64
import contextlib
import io
import re
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
lazy from matplotlib.figure import Figure

from tiderl._base import plotting
from tiderl._base.files import FilePath
from tiderl.studies import plots, tables
from tiderl.studies.line_styles import LineStyle, assign_styles
from tiderl.studies.output_files import REPORT_NAME, lock_outputs
from tiderl.studies.papers import performative, periodic
from tiderl.studies.papers.claims import Claim, MissingRunsError, check_claims
from tiderl.studies.runs import Run, Setting
from tiderl.studies.store import Results, load_results, require_study
from tiderl.studies.study import Experiment

_CHECKS = {"performative": performative.CHECKS, "periodic": periodic.CHECKS}
_INTERVAL = "with its 95% interval by Student's t"


class StudyReport(NamedTuple):
    """The page's path, the paper's claims if the study names one, and the runs that the page shows."""

    page: Path
    claims: list[Claim]
    results: Results


class _RenderedFigure(NamedTuple):
    stem: str  # The relative path, without the suffix.
    caption: str
    png: bytes
    pdf: bytes

    def encode_base64(self) -> str:
        return base64.b64encode(self.png).decode()


def report(folder: FilePath) -> Path:
    """Write `report.html` and `figures/` in a directory of results, and return the page's path.

    An earlier report is replaced. Any other file with one of those names is an `InputError`, and is not changed.
    """
    return write_report(folder).page


def write_report(folder: FilePath) -> StudyReport:
    require_study(Path(folder))
    with lock_outputs(Path(folder)) as files:  # No sweep may finish between reading and writing.
        files.require_unmodified([REPORT_NAME, *files.report_names])
        results = load_results(folder)
        study = results.study
        claims = check_claims(results, _CHECKS.get(study.claims or "", []))
        styles = assign_styles(study)
        sections = [_Section(results, part, styles[part.name]) for part in study.experiments]
        contents: dict[str, bytes] = {}
        for picture in (picture for section in sections for picture in section.figures):
            contents |= {f"{picture.stem}.png": picture.png, f"{picture.stem}.pdf": picture.pdf}
        source = resources.files("tiderl.studies").joinpath("report.html.jinja").read_text("utf-8")
        template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
        contents[REPORT_NAME] = template.render(study=study, results=results, claims=claims, sections=sections).encode()
        files.write_files(contents)
        files.remove_files([name for name in files.report_names if name not in contents])
    return StudyReport(results.folder / REPORT_NAME, claims, results)


class _Section:
    """The tables, notes and figures of one experiment."""

    def __init__(self, results: Results, part: Experiment, styles: Mapping[str, LineStyle]) -> None:
        self.part = part
        self._results = results
        self._styles = styles
        self.settings = {cell.label: results.study.settings[cell.key] for cell in part.cells}
        runs = {cell.label: results.of(part, cell) for cell in part.cells}
        successful = {label: [run for run in group if not run.error] for label, group in runs.items()}
        self._drawn = {label: group for label, group in successful.items() if group and label in styles}
        self._references, reference_settings = self._find_references()
        self._compared = reference_settings | self.settings
        self.errors = [f"{name}, seed {run.seed}: {run.error}" for name in runs for run in runs[name] if run.error]
        self.table = tables.build_summary_table(successful, len(part.seeds), self.settings)
        self.paired = tables.build_paired_table(self._references | successful, self._compared)
        self.notes = tables.count_notes(run for group in successful.values() for run in group).most_common(3)
        self.undrawn = len(part.cells) - len(styles)
        self.stand_in = any(setting.source == "example1" for setting in self.settings.values())
        self.figures = [self._render_figure(*drawn) for drawn in self._plot_figures()] if self._drawn else []

    def _find_references(self) -> tuple[dict[str, list[Run]], dict[str, Setting]]:
        """The runs and settings of the reference experiment that share a source and seeds with this one."""
        study = self._results.study
        subjects = {setting.subject for setting in self.settings.values()}
        groups = {}
        settings = {}
        for other in (other for other in study.experiments if other.name == self.part.reference):
            cells = [cell for cell in other.cells if study.settings[cell.key].subject in subjects]
            for cell in cells:
                label = other.name if len(cells) == 1 else f"{other.name}, {cell.label}"
                runs = [run for run in self._results.of(other, cell) if not run.error and run.seed in self.part.seeds]
                if runs:
                    groups[label] = runs
                    settings[label] = study.settings[cell.key]
        return groups, settings

    def _plot_figures(self) -> Iterator[tuple[str, Figure, str]]:
        """Yield the name, figure and caption of each plot."""
        yield from self._plot_curves()
        yield from self._plot_values()
        yield from self._plot_policies()
        if (self._results.study.claims, self.part.name) == ("periodic", "example-3"):
            with contextlib.suppress(MissingRunsError):
                yield (
                    "figure-7",
                    periodic.plot_figure7(self._results),
                    "The value of each stationary stochastic policy.",
                )

    def _plot_curves(self) -> Iterator[tuple[str, Figure, str]]:
        groups = {label: runs for label, runs in self._drawn.items() if all(map(_has_curve, runs))}
        if not groups:
            return
        columns = next(iter(groups.values()))[0].curves
        axis, *others = columns
        groups = {label: runs for label, runs in groups.items() if all(set(run.curves) == set(columns) for run in runs)}
        all_runs = [run for runs in groups.values() for run in runs]
        facets = [name for name in others if isinstance(columns[name][0], str)]
        if facets:
            name = next(name for name in others if name not in facets)
            caption = (
                f"{tables.format_heading(name, groups)} for each {facets[0]}: the median and quartiles over seeds."
            )
            yield name, plots.plot_facets(groups, self._styles, facets[0]), caption
            return
        finite = [name for name in others if any(_has_numbers(run.curves[name]) for run in all_runs)]
        metrics = [name for name in self.part.plots if name in finite] or (
            ["value"] if "value" in finite else finite[:1]
        )
        for against in [name for name in self.part.against if name in columns] or [axis]:
            if metrics:
                figure = plots.plot_curves(groups, self._styles, against, metrics, self._references)
                yield against, figure, f"The mean over seeds, {_INTERVAL}."

    def _plot_values(self) -> Iterator[tuple[str, Figure, str]]:
        groups = {
            label: runs
            for label, runs in (self._references | self._drawn).items()
            if all(run.summary.get("value") is not None for run in runs)
        }
        if len(groups) > 1:
            figure = plots.plot_values(groups, self._styles, tables.pair_settings(groups, self._compared))
            yield (
                "values",
                figure,
                f"The final {tables.format_heading('value', groups)}: the mean over seeds, {_INTERVAL}.",
            )

    def _plot_policies(self) -> Iterator[tuple[str, Figure, str]]:
        firsts = {label: runs[0] for label, runs in self._drawn.items()}
        layout = next(iter(firsts.values())).layout or []
        policies = {
            label: np.array(run.policy["probabilities"])[0]
            for label, run in firsts.items()
            if run.layout == layout
            and np.shape((run.policy or {}).get("probabilities", [])) == (1, len("".join(layout)), 4)
        }
        if policies:
            caption = "The last policy of each setting's first seed. An arrow's length is the move's probability."
            yield "policies", plots.plot_grid_policies(layout, policies), caption

    def _render_figure(self, name: str, figure: Figure, caption: str) -> _RenderedFigure:
        if self.stand_in:  # The figure may be shared without its page.
            figure.suptitle("A stand-in for the paper's Example 1", fontsize=10)
        png = io.BytesIO()
        plotting.render_figure(figure, png, "png")
        figure.set_layout_engine("none")  # Computing the layout again would double the time.
        pdf = io.BytesIO()
        plotting.render_figure(figure, pdf, "pdf")
        number = self._results.study.experiments.index(self.part) + 1
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", f"{number}-{self.part.name[:40]}-{name}")
        return _RenderedFigure(f"figures/{stem}", caption, png.getvalue(), pdf.getvalue())


def _has_curve(run: Run) -> bool:
    return len(set(next(iter(run.curves.values()), []))) > 1


def _has_numbers(curve: list[Any]) -> bool:
    return bool(np.isfinite(np.array(curve, float)).any())
