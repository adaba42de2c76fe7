"""Write a study's tables and report. A manifest of their digests prevents overwriting any other file."""

import base64
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
import polars as pl
from filelock import FileLock, Timeout

from tiderl._base.errors import InputError
from tiderl._base.files import prefix_errors, write_atomically, write_text
from tiderl.studies.runs import compute_digest

REPORT_NAME = "report.html"
TABLE_NAMES = ("runs.parquet", "curves.parquet")
_REPORT_FILE = re.compile(r"report\.html|figures/[\w-]+\.(png|pdf)")
_METADATA_DIRECTORY = ".tiderl"  # Holds the manifest and the locks.


class _Manifest(msgspec.Struct):
    """The valid digests of each file: two while it is being replaced."""

    digests: dict[str, list[str]]
    format_version: int = 1


class OutputFiles:
    """The tables, the report and its figures, by relative path. `lock_outputs` yields an instance."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / _METADATA_DIRECTORY / "written.json"
        try:
            self._manifest = msgspec.json.decode(self._path.read_bytes(), type=_Manifest)
        except FileNotFoundError, msgspec.DecodeError:
            self._manifest = _Manifest(
                {name: [compute_digest(self._read_file(name))] for name in _find_version1_outputs(directory)}
            )
            self._save_manifest()

    @property
    def report_names(self) -> list[str]:
        """The report page, followed by its figures."""
        return sorted(filter(_REPORT_FILE.fullmatch, self._manifest.digests), key=lambda name: name != REPORT_NAME)

    def require_unmodified(self, names: Iterable[str]) -> None:
        """Raise `InputError` if one of the files exists and its digest is not in the manifest."""
        for name in names:
            path = self._directory / name
            known = self._manifest.digests.get(name, [])
            if os.path.lexists(path) and not (
                known and path.is_file() and compute_digest(self._read_file(name)) in known
            ):
                cause = "it has been changed since tiderl wrote it" if known else "tiderl did not write it"
                raise InputError(f"{path}: {cause}, so it is left as it is. Move it, or choose another directory.")

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Write the files in order, or none of them if `require_unmodified` fails."""
        self.require_unmodified(contents)
        digests = self._manifest.digests
        for name, content in contents.items():
            digests.setdefault(name, []).append(compute_digest(content))
        self._save_manifest()  # Before the files, so that a kill leaves none that the manifest lacks.
        for name, content in contents.items():
            with prefix_errors(self._directory / name):
                (self._directory / name).parent.mkdir(exist_ok=True)
            with write_atomically(self._directory / name) as temporary:
                temporary.write_bytes(content)
            digests[name] = digests[name][-1:]
        self._save_manifest()

    def remove_files(self, names: list[str]) -> None:
        self.require_unmodified(names)
        for name in names:
            with prefix_errors(self._directory / name):
                (self._directory / name).unlink(missing_ok=True)
            self._manifest.digests.pop(name, None)
        self._save_manifest()

    def _read_file(self, name: str) -> bytes:
        with prefix_errors(self._directory / name):
            return (self._directory / name).read_bytes()

    def _save_manifest(self) -> None:
        write_text(self._path, msgspec.json.encode(self._manifest).decode())


@contextlib.contextmanager
def lock_outputs(directory: Path) -> Iterator[OutputFiles]:
    """Lock the directory's tables and report, waiting for any other writer."""
    with _acquire_lock(directory, "outputs", wait=True):
        yield OutputFiles(directory)


@contextlib.contextmanager
def lock_sweep(directory: Path) -> Iterator[None]:
    """Lock the directory against other sweeps, and delete the partial journal files of a killed one."""
    with _acquire_lock(directory, "sweep", wait=False):
        with prefix_errors(directory / "journal"):
            (directory / "journal").mkdir(exist_ok=True)
            for path in directory.glob("journal/.*.partial.json"):
                path.unlink()
        yield


@contextlib.contextmanager
def _acquire_lock(directory: Path, name: str, wait: bool) -> Iterator[None]:
    lock = FileLock(directory / _METADATA_DIRECTORY / f"{name}.lock", timeout=-1 if wait else 0)
    with prefix_errors(directory):
        (directory / _METADATA_DIRECTORY).mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError("another sweep is writing here. Wait for it, or choose another directory.") from None
    try:
        yield
    finally:
        lock.release()


def _find_version1_outputs(directory: Path) -> Iterator[str]:
    """Identify tiderl's files by their content, in a directory of format version 1, which has no manifest."""
    if not (directory / "study.json").is_file():
        return
    for name in TABLE_NAMES:
        with contextlib.suppress(OSError, pl.exceptions.PolarsError), (directory / name).open("rb") as file:
            if "format_version" in pl.read_parquet_metadata(file):
                yield name
    page = (directory / REPORT_NAME).read_bytes() if (directory / REPORT_NAME).is_file() else b""
    if b" runs, made by tiderl " not in page:
        return
    yield REPORT_NAME
    for stem in re.findall(rb"Also in (figures/[\w-]+)\.pdf", page):
        png_name = f"{stem.decode()}.png"
        if (directory / png_name).is_file() and base64.b64encode((directory / png_name).read_bytes()) in page:
            yield png_name
        pdf_name = f"{stem.decode()}.pdf"
        if (directory / pdf_name).is_file() and b"Matplotlib" in (directory / pdf_name).read_bytes():
            yield pdf_name
