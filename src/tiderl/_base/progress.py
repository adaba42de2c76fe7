"""Progress callbacks, the terminal's progress bar, and one-time notices."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
lazy from multiprocessing import parent_process

lazy import rich.console
lazy import rich.progress

Progress = Callable[[float], None]
"""Receives the completed fraction of the work. The first call, with 0, comes after validation and before any work."""

_announcements_enabled = threading.Event()
enable_announcements = _announcements_enabled.set


def ignore_progress(fraction: float) -> None:
    """The default `Progress`, which does nothing."""


class _ProgressBar:
    """A `Progress` that is displayed only after half a second."""

    def __init__(self, description: str) -> None:
        self.display = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
        self._task = self.display.add_task(description, total=1)
        self._next_refresh_time = time.monotonic() + 0.5

    def __call__(self, fraction: float) -> None:
        if time.monotonic() > self._next_refresh_time:
            self._next_refresh_time = time.monotonic() + 0.1
            self.display.start()
            self.display.update(self._task, completed=fraction)

    def set_description(self, text: str) -> None:
        self.display.update(self._task, description=text)


@contextmanager
def show_progress(description: str) -> Iterator[Progress]:
    """Yield a callback that draws a progress bar on standard error, if that is a terminal."""
    if not _is_terminal():
        yield ignore_progress
        return
    bar = _ProgressBar(description)
    try:
        yield bar
    finally:
        bar.display.stop()


@functools.cache
def announce_once(message: str) -> None:
    """Print `message` once on standard error, in a command, a terminal or a notebook, but not in a worker process."""
    is_interactive = "ipykernel" in sys.modules or _is_terminal() or _announcements_enabled.is_set()
    if is_interactive and parent_process() is None:
        print(message, file=sys.stderr)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
