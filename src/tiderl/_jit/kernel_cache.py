"""Cache compiled kernels on disk, keyed by a fingerprint of all the code that they contain.

Numba's default cache checks only the kernel's own file, so it runs stale code after a helper in another file changes.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args

import numpy as np
import platformdirs
lazy import filelock
lazy import numba

from tiderl._version import __version__

_REFERENCE_SOURCE = Path(__file__).with_name("reference_type.py").read_text("utf-8")  # It generates kernel code.
_locators: dict[Callable[..., Any], CacheLocator] = {}
_config_lock = threading.Lock()


class CacheLocator:
    """The cache directory of one kernel. It implements the interface that NUMBA_CACHE_LOCATOR_CLASSES selects."""

    def __init__(self, kernel: Any) -> None:
        self._fingerprint = compute_fingerprint(kernel)
        self._directory = _get_cache_root() / f"{kernel.__module__}.{kernel.__name__}-{self._fingerprint}"

    @staticmethod
    def from_function(function: Callable[..., Any], source_path: str) -> CacheLocator | None:
        return _locators.get(function)

    def ensure_cache_path(self) -> None:
        """Create the directory, and raise `OSError` unless it is writable."""
        self._directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._directory).close()

    def get_cache_path(self) -> str:
        return str(self._directory)

    def get_source_stamp(self) -> str:
        return self._fingerprint

    def get_disambiguator(self) -> str:
        return "0"

    def is_empty(self) -> bool:
        return not any(self._directory.glob("*.nbi"))

    def create_lock(self) -> filelock.BaseFileLock:
        """Without a lock, two processes can store different signatures under one entry of Numba's index."""
        return filelock.FileLock(self._directory / "lock")


@functools.cache
def is_cached(kernel: Any) -> bool:
    """Return whether `kernel` was in the cache when this process first asked. This does not import Numba."""
    return not CacheLocator(kernel).is_empty()


@functools.cache
def read_interpreted_seconds() -> float:
    """Return the time for which earlier processes have run kernels as Python."""
    try:
        return float(_get_usage_path().read_text("ascii"))
    except OSError, ValueError:
        return 0.0


def write_interpreted_seconds(seconds: float) -> None:
    """Store that time. A lost or concurrent write only delays a compilation."""
    with contextlib.suppress(OSError):
        _get_cache_root().mkdir(parents=True, exist_ok=True)
        _get_usage_path().write_text(f"{seconds}", "ascii")


def _get_cache_root() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("tiderl"))


def _get_usage_path() -> Path:
    return _get_cache_root() / f"interpreted-seconds-{__version__}"


def create_locator(kernel: Any) -> CacheLocator | None:
    """Return the locator of `kernel`, or None if its directory is not writable."""
    locator = CacheLocator(kernel)
    try:
        locator.ensure_cache_path()
    except OSError:
        return None
    return _locators.setdefault(kernel.py_func, locator)


@contextlib.contextmanager
def register_locator() -> Iterator[None]:
    """Make Numba try `CacheLocator` first within the block. Other libraries' functions keep their own cache."""
    with _config_lock:
        previous = numba.config.CACHE_LOCATOR_CLASSES
        numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.CacheLocator,InTreeCacheLocator,UserWideCacheLocator"
        try:
            yield
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = previous


@functools.cache
def compute_fingerprint(kernel: Any) -> str:
    """Hash a function's bytecode, options and argument layouts, and the constants and helpers that it uses."""
    function = getattr(kernel, "py_func", kernel)
    options = getattr(kernel, "targetoptions", {})
    parts = [__version__, _REFERENCE_SOURCE, repr(function.__defaults__)]
    parts += [f"{name}={sorted(value) if isinstance(value, set) else value}" for name, value in options.items()]
    parts += map(_describe_type, function.__annotations__.values())
    for code in _walk_code(function.__code__):
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        parts += [code.co_code.hex(), repr(constants), repr(code.co_names)]
        parts += [_describe_value(value) for value in _find_globals(function, code) if value is not kernel]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _find_globals(function: FunctionType, code: CodeType) -> Iterator[object]:
    """Yield the objects that the names in `code` may refer to, in its module or in a tiderl module that it names."""
    for value in (function.__globals__[name] for name in code.co_names if name in function.__globals__):
        if not isinstance(value, ModuleType):
            yield value
        elif value.__name__.startswith("tiderl."):
            yield from (vars(value)[name] for name in code.co_names if name in vars(value))


def _describe_type(annotation: Any) -> str:
    """Describe the named tuples in `annotation`. Numba's index identifies them by name, without their field order."""
    if hasattr(annotation, "_fields"):
        field_types = map(_describe_type, annotation.__annotations__.values())
        return repr((annotation.__module__, annotation.__name__, annotation._fields, *field_types))
    return "".join(map(_describe_type, get_args(annotation)))


def _describe_value(value: Any) -> str:
    if isinstance(value, type):
        return _describe_type(value) or value.__name__
    is_own = str(getattr(value, "__module__", "")).startswith("tiderl.")
    if hasattr(value, "py_func") or (is_own and isinstance(value, FunctionType)):
        return compute_fingerprint(value)
    if is_own and callable(value):  # An intrinsic, whose code generator may be anywhere in its module.
        return inspect.getsource(sys.modules[value.__module__])
    if isinstance(value, np.ndarray):
        return repr((value.dtype, value.tolist()))
    return repr(value) if isinstance(value, int | float | str | tuple | np.generic | np.dtype) else ""
