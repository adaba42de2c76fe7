"""The stored study: its settings, an append-only journal of finished runs, and tables derived from both."""

import io
import secrets
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import polars as pl

from tiderl._base.errors import InputError, format_names, require_choice
from tiderl._base.files import FilePath, prefix_errors, read_bytes, require_version, write_text
from tiderl._base.layout import format_columns, render_html
from tiderl._base.results import Result
from tiderl.core.policy.policy import Policy
from tiderl.io.policies.native import decode_policy
from tiderl.studies.output_files import TABLE_NAMES
from tiderl.studies.runs import POLICY_BYTES, Run, Setting
from tiderl.studies.study import STORE_VERSION, Cell, Experiment, Study
from tiderl.studies.tables import build_summary_table

NOT_RUN = "not run yet"
_SUFFIXED_SETTINGS = ("steps", "step_size", "samples")  # Always suffixed, for stable column names.
_MAX_DISPLAYED_SETTINGS = 40  # Per experiment, in a notebook.


class _JournalFile(msgspec.Struct):
    settings: dict[str, Setting]
    runs: list[Run]
    format_version: int = STORE_VERSION


class _Versioned(msgspec.Struct):
    format_version: Any = None


class Journal(NamedTuple):
    """A study's stored runs by the setting's key and the seed, and the names of the files that could not be read."""

    records: dict[tuple[str, int], Run]
    damaged: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Results(Result):
    """The runs of a study. `runs` and `curves` are Polars frames.

    Attributes:
        folder: Where they are stored.
        study: The experiments, seeds, full settings and library version.
        records: The stored runs, by the setting's key and the seed.
        computed: How many runs the call that returned this had to make.
        damaged: The journal's files that could not be read. Their runs count as missing until a sweep makes them again.
    """

    folder: Path
    study: Study
    records: dict[tuple[str, int], Run]
    computed: int = 0
    damaged: tuple[str, ...] = ()

    def of(self, experiment: Experiment, cell: Cell) -> list[Run]:
        """Return one run for each seed. A missing run has the error `NOT_RUN`."""
        return [self.records.get((cell.key, seed)) or Run(cell.key, seed, NOT_RUN) for seed in experiment.seeds]

    @cached_property
    def runs(self) -> pl.DataFrame:
        """A row for each experiment, setting and seed, with the metrics of its result, or an `error`."""
        rows = [
            _merge_columns(
                {**_get_key_columns(part, cell), "seed": run.seed, "error": run.error}, {"value": None, **run.summary}
            )
            for part in self.study.experiments
            for cell in part.cells
            for run in self.of(part, cell)
        ]
        types = {"error": pl.String, "value": pl.Float64}
        return pl.DataFrame(rows, infer_schema_length=None, schema_overrides=types, strict=False).fill_nan(None)

    @cached_property
    def curves(self) -> pl.DataFrame:
        """A row for each recorded point of each run."""
        frames = []
        for part in self.study.experiments:
            for cell in part.cells:
                points = [_build_curve_frame(run) for run in self.of(part, cell) if run.curves]
                if points:
                    frame = pl.concat(points, how="diagonal_relaxed").fill_nan(None)
                    names = {
                        name: value for name, value in _get_key_columns(part, cell).items() if name not in frame.columns
                    }
                    frames.append(frame.select(*(pl.lit(value).alias(name) for name, value in names.items()), pl.all()))
        empty = pl.DataFrame(schema={"experiment": pl.String, "setting": pl.String, "seed": pl.Int64})
        return pl.concat(frames, how="diagonal_relaxed") if frames else empty

    @property
    def failed(self) -> int:
        """How many rows of `runs` failed or are missing."""
        return self.runs["error"].count()

    def policy_of(self, experiment: str, setting: str | None = None, seed: int | None = None) -> Policy:
        """The policy of one run, named as in the columns of `runs`. By default, the first setting and seed."""
        parts = {part.name: part for part in self.study.experiments}
        require_choice("experiment", experiment, parts)
        part = parts[experiment]
        keys = {cell.label: cell.key for cell in part.cells}
        setting = part.cells[0].label if setting is None else setting
        require_choice("setting", setting, keys)
        run = self.records.get((keys[setting], part.seeds[0] if seed is None else seed))
        if run is None or "format_version" not in (run.policy or {}):
            raise InputError(
                "no whole policy is stored for this run. It is missing, it failed or has none, its policy takes more "
                f"than {POLICY_BYTES:,} bytes, or tiderl 0.1 stored it."
            )
        return decode_policy(msgspec.json.encode(run.policy).decode())

    def to_dict(self) -> dict[str, Any]:
        return {
            "out": str(self.folder),
            "runs": len(self.runs),
            "computed": self.computed,
            "failed": self.failed,
            "damaged": list(self.damaged),
        }

    def summary(self) -> str:
        lines = [f"{len(self.runs):,} runs in {self.folder}; {self.computed:,} computed now."]
        if self.failed:
            lines.append(f"{self.failed:,} failed or are missing. The first: {self.runs['error'].drop_nulls()[0]}")
        if self.damaged:
            lines.append(
                f"These files of the journal could not be read, and were skipped: {format_names(self.damaged)}."
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return render_html(lambda: "\n\n".join([self.summary(), *map(self._format_experiment, self.study.experiments)]))

    def _format_experiment(self, part: Experiment) -> str:
        shown = part.cells[:_MAX_DISPLAYED_SETTINGS]
        settings = {cell.label: self.study.settings[cell.key] for cell in shown}
        groups = {cell.label: [run for run in self.of(part, cell) if not run.error] for cell in shown}
        header, rows = build_summary_table(groups, len(part.seeds), settings)
        lines = [f"{part.title}. Means, ± half of the 95% interval:", format_columns(header, *rows, has_header=True)]
        if len(part.cells) > len(shown):
            lines.append(f"... and {len(part.cells) - len(shown):,} more settings")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Results({len(self.runs):,} runs, {self.failed:,} failed or missing, in {self.folder})"


def _get_key_columns(experiment: Experiment, cell: Cell) -> dict[str, Any]:
    varied = {f"{name}_setting" if name in _SUFFIXED_SETTINGS else name: value for name, value in cell.varied.items()}
    return {"experiment": experiment.name, "setting": cell.label, **varied}


def _merge_columns(names: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    """Merge the columns. A metric that has a setting's name and another value gets the suffix `_result`."""
    renamed = {f"{name}_result": value for name, value in metrics.items() if names.get(name, value) != value}
    return names | {name: value for name, value in metrics.items() if name not in names} | renamed


def _build_curve_frame(run: Run) -> pl.DataFrame:
    columns = [pl.Series(name, values, strict=False) for name, values in run.curves.items()]
    # JSON holds NaN as null, and a column of nulls alone has no type.
    columns = [column.cast(pl.Float64) if column.dtype == pl.Null else column for column in columns]
    return pl.DataFrame([pl.Series("seed", [run.seed] * len(columns[0]), pl.Int64), *columns])


def load_results(folder: FilePath) -> Results:
    """Load the results in `folder`, also those of an interrupted study."""
    study = require_study(Path(folder))
    journal = read_journal(Path(folder), study)
    return Results(Path(folder), study, journal.records, damaged=journal.damaged)


def require_study(folder: Path) -> Study:
    study = read_stored_study(folder)
    if study is None:
        raise InputError(f"{folder}: there is no study.json here, so this is not a directory of results.")
    return study


def read_stored_study(folder: Path) -> Study | None:
    """Read study.json, or return None if it is absent. A file of another program is an `InputError`."""
    path = folder / "study.json"
    return _read_versioned(path, Study) if path.exists() or path.is_symlink() else None


def read_journal(folder: Path, study: Study) -> Journal:
    records: dict[tuple[str, int], Run] = {}
    damaged = []
    for path in sorted(folder.glob("journal/[!.]*.json")):
        try:
            part = _read_versioned(path, _JournalFile)
        except InputError:
            damaged.append(path.name)
            continue
        for run in part.runs:
            if run.key in study.settings and (run.error is None or (run.key, run.seed) not in records):
                records[run.key, run.seed] = run
    return Journal(records, tuple(damaged))


def _read_versioned[Stored](path: Path, kind: type[Stored]) -> Stored:
    """Read either version. Version 1 lacks some fields, whose defaults fit it, and `Run` migrates its policies."""
    with prefix_errors(path):
        content = read_bytes(path)
        try:
            require_version(msgspec.json.decode(content, type=_Versioned).format_version, 1, STORE_VERSION)
            return msgspec.json.decode(content, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"tiderl did not write this file, or it is damaged: {error}.") from None


def write_study(folder: Path, study: Study) -> None:
    """Replace study.json. The runs of earlier studies stay in the journal."""
    write_text(folder / "study.json", msgspec.json.format(msgspec.json.encode(study)).decode())


def append_runs(folder: Path, study: Study, runs: list[Run]) -> None:
    part = _JournalFile({run.key: study.settings[run.key] for run in runs}, runs)
    write_text(folder / "journal" / f"{secrets.token_hex(8)}.json", msgspec.json.encode(part).decode())


def encode_tables(results: Results) -> dict[str, bytes]:
    """Return the content of each Parquet file."""
    contents = {}
    for name, frame in zip(TABLE_NAMES, (results.runs, results.curves), strict=True):
        buffer = io.BytesIO()
        frame.write_parquet(buffer, metadata={"format_version": str(STORE_VERSION)})
        contents[name] = buffer.getvalue()
    return contents
