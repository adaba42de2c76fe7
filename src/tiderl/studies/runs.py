"""Execute one setting with one seed, and reduce the result to serialisable data. Workers run this module."""

import contextlib
import hashlib
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tiderl import api
from tiderl._base.errors import describe_failure
from tiderl._base.parallel import run_validation_only
from tiderl._base.progress import Progress, ignore_progress
from tiderl._base.results import Result
from tiderl.io.policies.native import encode_policy
from tiderl.studies.jobs import JOBS

CURVE_POINTS = 400
POLICY_BYTES = 1_000_000  # Every run of a study is held in memory.


class Setting(msgspec.Struct, frozen=True):
    """Everything that determines a run's result, except the seed.

    Attributes:
        arguments: The arguments that the study gave. In format version 1 they include the defaults.
        defaults: The defaults of the other arguments.
        files: The SHA-256 digest of each file that the setting names.
    """

    job: str
    source: str
    parameters: dict[str, Any]
    discount: float | None
    arguments: dict[str, Any]
    files: dict[str, str]
    library_version: str
    defaults: dict[str, Any] = {}

    @property
    def subject(self) -> str:
        """A key that is equal for settings with the same model or world."""
        return repr((self.source, sorted(self.parameters.items()), self.discount))

    @property
    def key(self) -> str:
        """A key that is equal for settings that differ only in which defaults are explicit."""
        filled = msgspec.structs.replace(self, arguments=self.arguments | self.defaults, defaults={})
        return compute_digest(msgspec.json.encode(filled, order="sorted"))[:24]


class Run(msgspec.Struct):
    """The result or the error of one run.

    Attributes:
        summary: The result's `to_dict()`, flattened to scalars.
        curves: Its curves, downsampled. The first is the horizontal axis.
        policy: Its policy, as the content of a policy file. Version 1 kept only the `probabilities`.
        layout: The map of a world that is a grid.
        costs: Whether the values are costs.
    """

    key: str
    seed: int
    error: str | None = None
    summary: dict[str, Any] = {}
    curves: dict[str, list[Any]] = {}
    policy: Any = None
    layout: list[str] | None = None
    costs: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.policy, list):
            self.policy = {"probabilities": self.policy}
        if len({len(curve) for curve in self.curves.values()}) > 1:
            raise ValueError("the curves differ in length")


class RunBatch(NamedTuple):
    """Runs that are dispatched together. A worker stops after `seconds`, since later settings may be far slower."""

    runs: list[tuple[str, int]]  # The setting's key and the seed.
    settings: dict[str, Setting]
    directory: str
    contents: dict[str, bytes]  # Of the user's files.
    seconds: float


class Runner:
    """Runs settings whose files are in `directory`. It caches the last model for the next setting."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._model_key = ""
        self._model: Any = None

    def validate_setting(self, setting: Setting, seed: int) -> Setting:
        """Run only the verb's validation, and return `setting` with its defaults."""
        job = JOBS[setting.job]
        subject = self._load_subject(setting, seed)
        given = self._resolve_paths(setting.arguments, setting)
        run_validation_only(lambda stop: job.call_verb(subject, given, seed, stop))
        complete = job.resolve_settings(subject, given)
        defaults = {name: value for name, value in complete.items() if name not in setting.arguments}
        return msgspec.structs.replace(setting, defaults=defaults)

    def run_setting(self, key: str, setting: Setting, seed: int, progress: Progress = ignore_progress) -> Run:
        """Execute one run, and record any exception as its `error`."""
        try:
            subject = self._load_subject(setting, seed)
            result = JOBS[setting.job].call_verb(
                subject, self._resolve_paths(setting.arguments, setting), seed, progress
            )
            return _build_run(key, seed, subject, result)
        except Exception as error:
            return Run(key, seed, describe_failure(error))

    def _load_subject(self, setting: Setting, seed: int) -> Any:
        source = self._resolve_paths({"source": setting.source}, setting)["source"]
        parameters = self._resolve_paths(setting.parameters, setting)
        if JOBS[setting.job].takes_world:
            return api.load_world(source, seed, setting.discount, **parameters)
        if setting.subject != self._model_key:
            self._model = api.load(source, setting.discount, **parameters)
            self._model_key = setting.subject
        return self._model

    def _resolve_paths(self, values: Mapping[str, Any], setting: Setting) -> dict[str, Any]:
        """Return `values` with each file name replaced by its full path."""
        resolved = dict(values)
        for name, value in values.items() if setting.files else ():
            if (file := get_file_name(name, value)) in setting.files:
                copy = self._directory / setting.files[file] / Path(file).name
                resolved[name] = f"{copy if copy.is_file() else self._directory / file}{value[len(file) :]}"
        return resolved


def get_file_name(name: str, value: Any) -> str:
    """Return the name of the file that an argument refers to, or "".

    >>> get_file_name("method", "mine.py:Recent"), get_file_name("step_size", "constant:0.1")
    ('mine.py', '')
    """
    if not isinstance(value, str) or value.startswith("gym:"):
        return ""
    if ".py:" in value:
        return value.rpartition(":")[0]
    return value if name in ("source", "policy", "behavior", "baseline") and Path(value).suffix else ""


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def run_batch(batch: RunBatch, progress: Progress = ignore_progress) -> tuple[list[Run], float]:
    """Return the runs that finish within `batch.seconds`, at least one, and the elapsed seconds."""
    runs = []
    start_time = time.monotonic()
    with _stage_files(Path(batch.directory), batch.contents) as staged:
        runner = Runner(staged)
        for key, seed in batch.runs:
            runs.append(runner.run_setting(key, batch.settings[key], seed, progress))
            if time.monotonic() - start_time > batch.seconds:
                break
    return runs, time.monotonic() - start_time


@contextlib.contextmanager
def _stage_files(directory: Path, contents: dict[str, bytes]) -> Iterator[Path]:
    """Yield `directory` if it holds `contents`, or else a temporary directory with copies of them."""
    if all((directory / name).is_file() and (directory / name).read_bytes() == data for name, data in contents.items()):
        yield directory
        return
    with tempfile.TemporaryDirectory() as staging_directory:
        for name, data in contents.items():
            copy = Path(staging_directory, compute_digest(data), Path(name).name)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(data)
        yield Path(staging_directory)


def _build_run(key: str, seed: int, subject: Any, result: Result | float) -> Run:
    summary = flatten_metrics(result.to_dict()) if isinstance(result, Result) else {"value": float(result)}
    if summary.pop("interrupted", False):
        raise KeyboardInterrupt  # An interrupted verb returns its best result so far, which must not be stored.
    text = encode_policy(result.policy) if hasattr(result, "policy") else "null"
    layout = getattr(subject, "layout", None)
    return Run(
        key,
        seed,
        summary=summary,
        curves=_downsample_curves(getattr(result, "curves", None) or {}),
        policy=msgspec.json.decode(text) if len(text) <= POLICY_BYTES else None,
        layout=list(layout) if layout else None,
        costs=getattr(getattr(subject, "model", subject), "costs", False),
    )


def flatten_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested metrics into one row. Lists are omitted, except intervals and notes.

    >>> flatten_metrics({"value": 1.5, "interval": [1, 2], "stable": {"gap": 0}, "notes": ["One.", "Two."], "q": [[0]]})
    {'value': 1.5, 'interval_low': 1, 'interval_high': 2, 'stable.gap': 0, 'notes': 'One. Two.'}
    """
    cells: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, list) and len(value) == 2 and name.endswith("interval"):
            cells |= {f"{name}_low": value[0], f"{name}_high": value[1]}
        elif isinstance(value, Mapping):
            cells |= {f"{name}.{inner}": cell for inner, cell in flatten_metrics(value).items()}
        elif not isinstance(value, list):
            cells[name] = value
        elif value and name == "notes":
            cells[name] = " ".join(value)
    return cells


def _downsample_curves(curves: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Keep the rows at `CURVE_POINTS` evenly spaced points of the first curve, including both ends."""
    if not curves:
        return {}
    points, point = np.unique(next(iter(curves.values())), return_inverse=True)
    kept = np.isin(point, np.linspace(0, len(points) - 1, min(len(points), CURVE_POINTS)).round())
    return {name: np.asarray(curve)[kept].tolist() for name, curve in curves.items()}
