"""Decorators for compiled functions. Numba is imported only when the first kernel is compiled or loaded.

A kernel is called from Python or from compiled code. A helper is compiled only into its callers, and runs as Python
when Python calls it.
"""

import atexit
import functools
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import numpy as np

from tiderl._base import clock
from tiderl._base.background import run_in_background
lazy from tiderl._jit import compiler, kernel_cache

# Infinities mark unavailable actions, so only the fast-math flags that reorder arithmetic are safe.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}, "no_cfunc_wrapper": True}
_COMPILE_THRESHOLD = 40_000  # Array elements that Python processes in the time that loading a few kernels takes.
_CALL_COST = 400  # Of any call, in array elements.
_MAX_DEFERRED_SECONDS = 2.5  # In all kernels together. Compiling them would take several times as long.
_MAX_LIFETIME_SECONDS = 10.0  # The same over all processes, so that repeated small commands are compiled in the end.
_BACKGROUND_THRESHOLD = 50_000


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call, and cache it on disk.

    It must not return a named tuple: Numba crashes if Ctrl-C arrives while it boxes one.
    """
    return cast(F, _Kernel(function))


def nonallocating_kernel[F: Callable[..., Any]](function: F) -> F:
    """A kernel that allocates nothing and returns no array. Without reference counting it compiles faster."""
    return cast(F, _Kernel(function, _nrt=False))


def deferred_kernel[F: Callable[..., Any]](function: F) -> F:
    """A `nonallocating_kernel` whose calls are short. Small inputs run as Python unless it is cached on disk.

    It is compiled once all such calls have taken some seconds. The rules of `tiered_kernel` apply.
    """
    return cast(F, _DeferredKernel(function, _nrt=False, fastmath=False))


def tiered_kernel[F: Callable[..., Any]](function: F) -> F:
    """A kernel whose work is linear in its arrays. It runs as Python until its total input passes a threshold.

    Both tiers must give identical bits. So its arithmetic is not reordered, and it must sum floats only in itself or in
    a `tiered_helper`, call no function such as `exp`, and multiply no narrow NumPy integers, which Numba widens.
    """
    return cast(F, _TieredKernel(function, fastmath=False))


def helper[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` into the kernels that call it."""
    return cast(F, _Helper(function))


def inline[F: Callable[..., Any]](function: F) -> F:
    """A helper for inner loops, which LLVM always inlines."""
    return cast(F, _Helper(function, forceinline=True))


def nonallocating_helper[F: Callable[..., Any]](function: F) -> F:
    """A helper that allocates nothing and returns no array. Without reference counting, array arguments are cheap."""
    return cast(F, _Helper(function, _nrt=False))


def tiered_helper[F: Callable[..., Any]](function: F) -> F:
    """An inlined `nonallocating_helper` whose arithmetic is not reordered, for a `tiered_kernel`."""
    return cast(F, _Helper(function, _nrt=False, fastmath=False, forceinline=True))


def inline_ir[F: Callable[..., Any]](function: F) -> F:
    """A short helper that is inlined in Numba's IR. Unlike a `nonallocating_helper`, it may return views."""
    return cast(F, _Helper(function, inline="always"))


def call_interruptibly[T](size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call a kernel, on another thread if its work `size` is large, so that Ctrl-C takes effect at once."""
    return function(*arguments) if size < _BACKGROUND_THRESHOLD else run_in_background(function, *arguments).result()


class _Helper:
    """A lazy stand-in for a Numba dispatcher, with its attributes `py_func`, `targetoptions` and `_numba_type_`."""

    __slots__ = ("__call__", "__dict__")  # A `__call__` per instance, so that later calls add no Python frame.

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        functools.update_wrapper(self, function)
        self.py_func = function
        self.targetoptions = _OPTIONS | options
        self.__call__ = self._resolve_and_call

    @property
    def _numba_type_(self) -> Any:
        return _import_compiler().get_helper_dispatcher(self)._numba_type_

    def _resolve_and_call(self, *arguments: Any, **keywords: Any) -> Any:
        self.__call__ = self.py_func
        return self.__call__(*arguments, **keywords)


class _Kernel(_Helper):
    def _resolve_and_call(self, *arguments: Any, **keywords: Any) -> Any:
        self.__call__ = _import_compiler().get_dispatcher(self)
        return self.__call__(*arguments, **keywords)


class _DeferredKernel(_Kernel):
    total_seconds = 0.0  # Shared by all instances.

    @staticmethod
    @atexit.register
    def _store_total_seconds() -> None:
        if _DeferredKernel.total_seconds:
            kernel_cache.write_interpreted_seconds(
                kernel_cache.read_interpreted_seconds() + _DeferredKernel.total_seconds
            )

    def _should_compile(self) -> bool:
        return (
            _DeferredKernel.total_seconds > _MAX_DEFERRED_SECONDS
            or kernel_cache.read_interpreted_seconds() > _MAX_LIFETIME_SECONDS
            or kernel_cache.is_cached(self)
        )

    def _resolve_and_call(self, *arguments: Any, **keywords: Any) -> Any:
        is_small = _count_elements((*arguments, *keywords.values())) <= _COMPILE_THRESHOLD
        if not is_small or self._should_compile():
            return super()._resolve_and_call(*arguments, **keywords)
        start = time.thread_time()
        result = self._interpret_call(*arguments, **keywords)
        _DeferredKernel.total_seconds += time.thread_time() - start
        return result

    def _interpret_call(self, *arguments: Any, **keywords: Any) -> Any:
        with clock.pause(), np.errstate(all="ignore"):
            return self.py_func(*arguments, **keywords)


class _TieredKernel(_DeferredKernel):
    total_cost = 0

    def _resolve_and_call(self, *arguments: Any, **keywords: Any) -> Any:
        self.total_cost += _CALL_COST + _count_elements((*arguments, *keywords.values()))
        if self.total_cost > _COMPILE_THRESHOLD:
            return super()._resolve_and_call(*arguments, **keywords)
        return self._interpret_call(*arguments, **keywords)


def _import_compiler() -> ModuleType:
    with clock.pause():
        return compiler


def _count_elements(value: Any) -> int:
    return sum(map(_count_elements, value)) if isinstance(value, tuple) else getattr(value, "size", 0)
