"""Run a call on a daemon thread. Compiled code blocks signal handlers, but waiting for a thread does not."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def run_in_background[T](function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Start `function(*arguments)` on a thread that does not delay the program's exit."""
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future
