"""Create Numba dispatchers for the decorated functions. Importing this module imports Numba."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numba

from tiderl._base import clock
from tiderl._base.background import run_in_background
from tiderl._base.progress import announce_once
from tiderl._jit import kernel_cache, references

_FIRST_RUN_MESSAGE = "Compiling for this machine. That happens once, and takes some seconds."
_NO_CACHE_MESSAGE = "Compiling, which takes some seconds. To compile once, set NUMBA_CACHE_DIR to a writable directory."


@functools.cache
def get_helper_dispatcher(function: Any) -> Any:
    """Return the dispatcher for calls from compiled code."""
    return numba.njit(**function.targetoptions, no_cpython_wrapper=True)(function.py_func)


@functools.cache
def get_dispatcher(kernel: Any) -> Any:
    """Return the dispatcher for calls from Python, with a disk cache if the cache directory is writable."""
    if numba.config.DISABLE_JIT:
        return kernel.py_func
    references.register_tuple_classes()
    locator = kernel_cache.create_locator(kernel)
    with kernel_cache.register_locator():
        dispatcher = numba.njit(**kernel.targetoptions, cache=bool(locator))(kernel.py_func)
    dispatcher.compile = functools.partial(_compile_in_background, dispatcher.compile, locator)
    return dispatcher


def _compile_in_background(
    compile_signature: Callable[[Any], Any], locator: kernel_cache.CacheLocator | None, signature: Any
) -> Any:
    """Compile or load `signature`, and make the first call, outside the main thread.

    On the main thread LLVM delays a KeyboardInterrupt for seconds, and one that arrives while Numba first boxes a
    kernel's arrays crashes the interpreter.
    """

    def compile_with_lock() -> Any:
        with locator.create_lock() if locator else contextlib.nullcontext(), _pause_garbage_collection():
            if not locator or locator.is_empty():
                announce_once(_FIRST_RUN_MESSAGE if locator else _NO_CACHE_MESSAGE)
            return compile_signature(signature)

    with clock.pause():
        if threading.current_thread() is not threading.main_thread():
            return compile_with_lock()
        compiled = run_in_background(compile_with_lock).result()
    return lambda *arguments: run_in_background(compiled, *arguments).result()


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The compiler allocates many small objects, which would trigger repeated full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # With the next line, this moves the new objects to the oldest generation.
            gc.unfreeze()
            gc.enable()
