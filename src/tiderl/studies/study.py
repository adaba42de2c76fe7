"""Read a study file, expand its grids, and validate every setting before any run."""

import itertools
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from tiderl._base import limits
from tiderl._base.errors import InputError, describe_failure, quote_name, require_choice, require_count
from tiderl._base.files import FilePath, prefix_errors, read_bytes, read_text, require_version
from tiderl._version import __version__
from tiderl.studies.jobs import JOBS
from tiderl.studies.runs import Runner, Setting, compute_digest, get_file_name

FILE_VERSION = 1  # Of the study file that a user writes.
STORE_VERSION = 2  # Of the directory of results.
PAPERS = ("performative", "periodic")


class _ExperimentTable(msgspec.Struct):
    name: str
    job: str
    title: str = ""
    seeds: int | list[int] | None = None
    settings: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    variants: list[dict[str, Any]] = []
    quick: dict[str, Any] = {}
    plots: list[str] = []
    against: list[str] = []
    reference: str = ""


class _StudyFile(msgspec.Struct):
    experiment: list[dict[str, Any]]
    title: str = "Study"
    seeds: int | list[int] = 1
    claims: str | None = None
    format_version: int = FILE_VERSION


class Cell(msgspec.Struct):
    """One point of an experiment's grid. `varied` holds the values that distinguish it."""

    key: str
    label: str
    varied: dict[str, Any]


class Experiment(msgspec.Struct):
    """A grid of settings for one job.

    The report draws the curves in `plots` against each of those in `against`, and measures the values against those
    of the earlier experiment that `reference` names.
    """

    name: str
    job: str
    title: str
    seeds: list[int]
    cells: list[Cell]
    plots: list[str]
    against: list[str]
    reference: str = ""


class Study(msgspec.Struct):
    """A study with its grids expanded. Equal settings have one key, so they are run once."""

    title: str
    claims: str | None
    quick: bool
    experiments: list[Experiment]
    settings: dict[str, Setting]
    library_version: str
    format_version: int = STORE_VERSION


def read_study(source: FilePath | Mapping[str, Any], quick: bool = False) -> tuple[Study, Path]:
    """Return the study, and the directory that its file names are relative to."""
    if isinstance(source, Mapping):
        return _expand_study(dict(source), Path.cwd(), quick), Path.cwd()
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a study is a TOML file or a dict, not {type(source).__name__}.")
    with prefix_errors(source):
        try:
            content = tomllib.loads(read_text(source))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"this is not valid TOML: {error}.") from None
        directory = Path(source).resolve().parent
        return _expand_study(content, directory, quick), directory


def _convert_table[Table: msgspec.Struct](content: dict[str, Any], kind: type[Table]) -> Table:
    for key in content:
        require_choice("key", key, kind.__struct_fields__)
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{error}.") from None


def _expand_study(content: dict[str, Any], directory: Path, quick: bool) -> Study:
    file = _convert_table(content, _StudyFile)
    require_version(file.format_version, FILE_VERSION)
    if file.claims is not None:
        require_choice("paper", file.claims, PAPERS)
    if not file.experiment:
        raise InputError("a study needs at least one [[experiment]].")
    study = Study(file.title, file.claims, quick, [], {}, __version__)
    for number, table in enumerate(file.experiment, 1):
        with prefix_errors(f"experiment {quote_name(table['name']) if 'name' in table else number}"):
            _add_experiment(study, _convert_table(table, _ExperimentTable), file.seeds, directory)
    return study


def _add_experiment(study: Study, given: _ExperimentTable, default_seeds: int | list[int], directory: Path) -> None:
    require_choice("job", given.job, JOBS)
    job = JOBS[given.job]
    if any(given.name == other.name for other in study.experiments):
        raise InputError("another experiment has this name.")
    if given.reference:
        require_choice("earlier experiment", given.reference, [other.name for other in study.experiments])
    for key, kind, known in (("plots", "metric", job.metrics), ("against", "axis", job.axes)):
        for name in getattr(given, key):
            if not known:
                raise InputError(f"{key} does not apply to the job {quote_name(given.job)}.")
            require_choice(kind, name, known)
    quick_settings = _flatten_parameters(given.quick) if study.quick else {}
    seeds = _parse_seeds(quick_settings.pop("seeds", default_seeds if given.seeds is None else given.seeds))
    axes = [_parse_axis(name, values) for name, values in _flatten_parameters(given.grid).items()]
    variants = [_flatten_parameters(variant) for variant in given.variants] or [{}]
    limits.require_within("runs", math.prod(map(len, axes)) * len(variants) * len(seeds), 10**7)
    cells: dict[str, Cell] = {}
    runner = Runner(directory)
    for variant, *point in itertools.product(variants, *axes):
        varied = {name: _format_value(value) for name, value in variant.items()} | {
            name: shown for name, shown, _ in point
        }
        chosen = (
            _flatten_parameters(given.settings) | quick_settings | variant | {name: value for name, _, value in point}
        )
        label = format_label(varied)
        setting = _validate_setting(runner, _build_setting(given.job, chosen, directory), seeds[0], label)
        key = setting.key
        study.settings.setdefault(key, setting)
        cells.setdefault(key, Cell(key, label or setting.source, varied))
    study.experiments.append(
        Experiment(
            name=given.name,
            job=given.job,
            title=given.title or given.name,
            seeds=seeds,
            cells=list(cells.values()),
            plots=given.plots or list(job.metrics[:2]),
            against=given.against or list(job.axes[:1]),
            reference=given.reference,
        )
    )


def format_label(varied: Mapping[str, Any]) -> str:
    """Format the values that distinguish a grid point."""
    return ", ".join(f"{name.removeprefix('parameters.')}={shown}" for name, shown in varied.items())


def _validate_setting(runner: Runner, setting: Setting, seed: int, label: str) -> Setting:
    try:
        return runner.validate_setting(setting, seed)
    except Exception as error:
        cause = describe_failure(error)
        hint = " To give a setting to only some runs, list them as variants." if " appl" in cause else ""
        raise InputError(f"with {label}: {cause}{hint}" if label else cause) from error


def _parse_seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, list):
        require_count("seeds", seeds, 1, 10**6)
        return list(range(seeds))
    require_count("the number of seeds", len(seeds))
    for seed in seeds:
        require_count("a seed", seed, 0, 2**63 - 1)
    return sorted(set(seeds))


def _flatten_parameters(table: dict[str, Any]) -> dict[str, Any]:
    """Convert the table `parameters` to dotted keys, so that they vary like any other setting."""
    inner = table.get("parameters", {})
    if not isinstance(inner, dict):
        raise InputError("parameters must be a table, as in parameters.rate = 0.5.")
    others = {name: value for name, value in table.items() if name != "parameters"}
    return others | {f"parameters.{name}": value for name, value in inner.items()}


def _parse_axis(name: str, values: Any) -> list[tuple[str, Any, Any]]:
    if not isinstance(values, list | tuple | range | dict) or not values:
        raise InputError(f"grid.{name} must be a list of values, or a table of named ones, and not empty.")
    named = values.items() if isinstance(values, dict) else ((_format_value(value), value) for value in values)
    return [(name, shown, value) for shown, value in named]


def _format_value(value: Any) -> Any:
    value = _convert_to_builtins(value)
    return value if isinstance(value, str | int | float) else str(value)


def _convert_to_builtins(value: Any) -> Any:
    def encode_value(item: Any) -> Any:
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if not hasattr(item, "tolist"):
            raise InputError(f"a study stores its settings, so they must be plain data, not {type(item).__name__}.")
        return item.tolist()

    return msgspec.to_builtins(value, enc_hook=encode_value)


def _build_setting(job: str, chosen: dict[str, Any], directory: Path) -> Setting:
    chosen = _convert_to_builtins(chosen)
    known = JOBS[job].get_defaults()
    parameters = {name.partition(".")[2]: chosen.pop(name) for name in list(chosen) if name.startswith("parameters.")}
    for name in chosen:
        require_choice(f"setting of {job} called", name, [*known, "source", "discount", "parameters"])
    source = chosen.pop("source", None)
    discount = chosen.pop("discount", None)
    if not isinstance(source, str):
        raise InputError('name the model or world in its settings, as in source = "grid".')
    digests = {}
    for name, value in (("source", source), *chosen.items(), *parameters.items()):
        if file := get_file_name(name, value):
            with prefix_errors(directory / file):
                digests[file] = compute_digest(read_bytes(directory / file))
    return Setting(job, source, parameters, discount, chosen, digests, __version__)
