"""The state's files: versioned JSON with a checksum, a Parquet file of features beside it, and the lock."""

import base64
import glob
import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
lazy import polars as pl

from tiderl._base import files, limits
from tiderl._base.errors import InputError
from tiderl.data.logged.packing import PackedArrays
from tiderl.data.logged.sampling import ColumnSample
from tiderl.performative.weekly.state import RetrainerState, Settings
lazy from tiderl.performative.weekly.version_1 import migrate_version_1
lazy from tiderl.performative.weekly.version_2 import migrate_version_2

FORMAT_VERSION = 3
_HEADER = re.compile(rb'\{"format_version":%d,"revision":"(\w+)",' % FORMAT_VERSION)
_CHECKSUM_LENGTH = 16
_DAMAGE_REMEDY = "Restore it from a copy, or start a new state from all the logs."


class _Body(msgspec.Struct):
    """What follows the format version and the revision, which is its checksum.

    Attributes:
        columns_file: The name of the Parquet file with the raw columns of all deployments, if there are features.
        columns: The content of such a file in Base64, if the raw columns only serve conditions.
    """

    settings: Settings
    columns_file: str | None
    columns: str | None
    state: msgspec.Raw


class _Version(msgspec.Struct):
    format_version: Any = None


class StoredState(NamedTuple):
    settings: Settings
    state: RetrainerState
    revision: str


def load_state(path: files.FilePath) -> StoredState:
    """Read a state file of any version."""
    with files.prefix_errors(path):
        content = files.read_bytes(path)
        revision = _find_revision(content)
        try:
            return StoredState(*_decode_state(content, Path(path).resolve()), revision)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"this is not a retrainer's state, or it is damaged: {error}.") from None
        except FileNotFoundError as error:
            if _read_revision(path) == revision:  # Otherwise another update has just replaced both files.
                raise InputError(f"its features are in {error.filename}, which is missing. Copy both files.") from None
    return load_state(path)


def save_state(path: files.FilePath, settings: Settings, state: RetrainerState, expected_revision: str | None) -> str:
    """Write the state atomically, unless that would lose another writer's update. Return the new revision.

    A new file is private. An existing one keeps its permissions, less those of anyone who cannot read the new logs.

    Args:
        expected_revision: That of the file when this state was loaded from it or last saved to it, if it ever was.
    """
    target = Path(path).resolve()
    with lock_state(path):
        with files.prefix_errors(path):
            _require_no_lost_update(target, state, expected_revision)
            mode = _restrict_mode(target.stat().st_mode, state.permissions) if target.exists() else 0o600
        frames: list[pl.DataFrame] = []
        encode = partial(msgspec.json.encode, enc_hook=partial(_encode_value, frames))
        body = _Body(settings, None, None, msgspec.Raw(encode(state.replace_fields(permissions=0o777))))
        if frames:
            buffer = io.BytesIO()
            pl.concat(frames, how="diagonal_relaxed").write_parquet(buffer, compression_level=1)
            if state.history.schema.feature_names:
                # Its name depends on its content, so the old state stays whole until the JSON is replaced.
                body.columns_file = f"{target.name}.{_compute_checksum(buffer.getbuffer())}.parquet"
                _write_file(target.with_name(body.columns_file), mode, buffer.getbuffer())
            else:
                body.columns = base64.b64encode(buffer.getbuffer()).decode()
        content = memoryview(encode(body))[1:]
        revision = _compute_checksum(content)
        header = b'{"format_version":%d,"revision":"%s",' % (FORMAT_VERSION, revision.encode())
        _write_file(Path(path), mode, header, content)
        for columns_file in target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * _CHECKSUM_LENGTH}.parquet"):
            if columns_file.name != body.columns_file:
                columns_file.unlink()
    return revision


@contextmanager
def lock_state(path: files.FilePath) -> Iterator[None]:
    """Wait until no other update holds the state. The operating system releases the lock of a killed process."""
    target = Path(path).resolve()
    lock = filelock.FileLock(target.with_name(f".{target.name[:100]}.lock"), is_singleton=True)
    with files.prefix_errors(path):
        target.parent.stat()
        lock.acquire()
    try:
        columns_stem = f"{glob.escape(target.name)}.{'?' * _CHECKSUM_LENGTH}"
        for stem, suffix in ((glob.escape(target.stem[:100]), glob.escape(target.suffix)), (columns_stem, ".parquet")):
            for leftover in target.parent.glob(f".{stem}.{'?' * 8}.partial{suffix}"):
                leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def _decode_state(content: bytes, path: Path) -> tuple[Settings, RetrainerState]:
    if not _HEADER.match(content):
        content = content.removeprefix(b"\xef\xbb\xbf")
        version = msgspec.json.decode(content, type=_Version).format_version
        files.require_version(version, 1, 2, FORMAT_VERSION)
        if version != FORMAT_VERSION:
            return migrate_version_1(content) if version == 1 else migrate_version_2(content)
        content = msgspec.json.format(content, indent=-1)  # An editor may have indented it.
    header = _HEADER.match(content)
    if header is None or header[1].decode() != _compute_checksum(memoryview(content)[header.end() :]):
        raise InputError(f"the state is damaged or was edited: its checksum does not match. {_DAMAGE_REMEDY}")
    body = msgspec.json.decode(content, type=_Body)
    columns = base64.b64decode(body.columns or "")
    if body.columns_file is not None:
        columns = path.with_name(Path(body.columns_file).name).read_bytes()
        if not body.columns_file.endswith(f".{_compute_checksum(columns)}.parquet"):
            raise InputError(f"{body.columns_file} is damaged: its checksum does not match. {_DAMAGE_REMEDY}")
    decode_value = partial(_decode_value, pl.read_parquet(columns) if columns else None)
    return body.settings, msgspec.json.decode(body.state, type=RetrainerState, dec_hook=decode_value)


def _encode_value(frames: list[pl.DataFrame], value: Any) -> Any:
    """A `ColumnSample` is encoded as a range of rows in the concatenation of `frames`, to which its own is appended."""
    if isinstance(value, ColumnSample):
        frames.append(value.frame)
        return value.key, value.fraction, sum(map(len, frames[:-1])), len(value.frame), value.frame.columns
    return value.text if isinstance(value, PackedArrays) else value.item()


def _decode_value(frame: Any, kind: type, value: Any) -> Any:
    if kind is ColumnSample:
        key, fraction, offset, length, headings = value
        return ColumnSample(key, fraction, frame.slice(offset, length)[headings])
    return PackedArrays.from_text(value)


def _require_no_lost_update(path: Path, state: RetrainerState, expected_revision: str | None) -> None:
    if not path.exists() or not path.stat().st_size:
        return
    if expected_revision is not None:
        if _read_revision(path) != expected_revision:
            raise InputError(
                "another update has changed it since this retrainer loaded or saved it. Load it again, or use "
                "`with Retrainer.open(path)`, which makes updates wait for each other."
            )
    elif not files.is_state_file(path):
        raise InputError("it exists and is not a retrainer's state. Choose another name, or delete it.")
    else:
        own_keys = {deployment.key for deployment in state.history.deployments}
        if any(deployment.key not in own_keys for deployment in load_state(path).state.history.deployments):
            raise InputError(
                "it holds deployments that this retrainer lacks, and they would be lost. Continue it with "
                "`Retrainer.open(path)`, or delete it."
            )


def _restrict_mode(mode: int, log_permissions: int) -> int:
    """Remove the permissions of the group and of others, each if it may not read the logs."""
    return mode & (0o700 | 0o070 * bool(log_permissions & 0o044) | 0o007 * bool(log_permissions & 0o004))


def _write_file(path: Path, mode: int, *parts: bytes | memoryview) -> None:
    with files.write_atomically(path, mode=0o600, is_state=True) as temporary, temporary.open("wb") as file:
        limits.require_within("bytes", sum(map(len, parts)), limits.FILE_BYTES, "Start a new state.")
        temporary.chmod(mode)
        file.writelines(parts)


def _read_revision(path: files.FilePath) -> str:
    with Path(path).open("rb") as file:
        start = file.read(100)
        return _find_revision(start if _HEADER.match(start) else start + file.read())


def _find_revision(content: bytes) -> str:
    """Return the revision in the header, or else the checksum of the whole file."""
    header = _HEADER.match(content)
    return _compute_checksum(content) if header is None else header[1].decode()


def _compute_checksum(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:_CHECKSUM_LENGTH]
