"""A monotonic clock for time limits. It pauses while kernels compile or load, so a first run searches equally long."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class PausableClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pause_count = 0
        self._paused_seconds = 0.0
        self._pause_start = 0.0

    def get_time(self) -> float:
        """Return the seconds since an arbitrary origin, without the pauses."""
        with self._lock:
            return (self._pause_start if self._pause_count else time.monotonic()) - self._paused_seconds

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Stop the clock until every nested or concurrent pause has ended."""
        with self._lock:
            if self._pause_count == 0:
                self._pause_start = time.monotonic()
            self._pause_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._pause_count -= 1
                if self._pause_count == 0:
                    self._paused_seconds += time.monotonic() - self._pause_start


_CLOCK = PausableClock()
get_time = _CLOCK.get_time
pause = _CLOCK.pause
