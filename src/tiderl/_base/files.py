"""File access with atomic writes, size limits, format versions, and errors that name the file."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tiderl._base import limits
from tiderl._base.errors import InputError, quote_name

FilePath = str | os.PathLike[str]
_STATE_HEADER = re.compile(rb'\W*\{\s*"format_version":\s*\d+,\s*("revision":\s*"\w+",\s*)?"settings"')


@contextmanager
def prefix_errors(path: FilePath) -> Iterator[None]:
    """Prefix the message of an `InputError` or `OSError` with `path`, and raise it as an `InputError`."""
    try:
        yield
    except InputError as error:
        separator = ", " if str(error).startswith(("line ", "row ")) else ": "
        raise InputError(f"{os.fspath(path)}{separator}{error}") from error.__cause__
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: {(error.strerror or str(error)).lower()}.") from None


def read_bytes(path: FilePath) -> bytes:
    limits.require_within("bytes", Path(path).stat().st_size, limits.FILE_BYTES)
    return Path(path).read_bytes()


def read_text(path: FilePath) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def is_state_file(path: FilePath) -> bool:
    """Return whether `path` begins like a retrainer's state, of any format version."""
    if not Path(path).is_file():
        return False
    with prefix_errors(path), Path(path).open("rb") as file:
        return _STATE_HEADER.match(file.read(4096)) is not None


def refuse_state_file(path: FilePath) -> None:
    """Raise `InputError` if writing to `path` would overwrite a retrainer's state."""
    if is_state_file(path):
        raise InputError(f"{os.fspath(path)}: this is a retrainer's state, and would be lost. Choose another name.")


@contextmanager
def write_atomically(path: FilePath, *, mode: int = 0o666, is_state: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds.

    A new file has the permissions `mode`, less the umask, and an existing file keeps its own. Unless `is_state` is
    true, a retrainer's state is not overwritten.
    """
    if not is_state:
        refuse_state_file(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.stem[:100]}.{secrets.token_hex(4)}.partial{target.suffix}")
    with prefix_errors(path):
        try:
            temporary.touch(mode, exist_ok=False)
            if target.is_file():
                temporary.chmod(target.stat().st_mode)
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: FilePath, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def require_version(version: object, *supported: int) -> None:
    if version is None:
        raise InputError("it has no format_version, so it is not a file of this kind.")
    if not isinstance(version, int | float):
        raise InputError(f"its format_version must be a number, not {quote_name(version)}.")
    if version not in supported:
        raise InputError(f"its format_version is {version}, but this tiderl reads {max(supported)}. Upgrade tiderl.")


def decode_stored[Stored](text: str, kind: type[Stored], *versions: int) -> Stored:
    """Decode JSON whose `format_version` is one of `versions`, and validate it as the type `kind`."""
    try:
        content = msgspec.json.decode(text)
        require_version(content.get("format_version") if isinstance(content, dict) else None, *versions)
        return msgspec.convert(content, kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"this is not a valid file of its kind: {error}.") from None
