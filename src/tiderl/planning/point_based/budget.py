"""The time limit or work limit of a search, and its interruptible main loop."""

from collections.abc import Callable
from concurrent import futures
from typing import Any

from tiderl._base import clock
from tiderl._base.background import run_in_background
from tiderl._base.errors import InputError, require_number, unwrap_interrupts
from tiderl._base.progress import Progress

WORK_PER_SECOND = 1e9  # Work is a deterministic operation count, in units of about a nanosecond.
_DEFAULT_TIME_LIMIT = 10.0
_GRACE = 0.04  # A step may overrun the time limit by this fraction of it, plus this many seconds.


class SearchBudget:
    """A `time_limit` in seconds or, for a result that depends only on the seed, an `effort` in seconds of work."""

    def __init__(self, time_limit: float | None = None, effort: float | None = None) -> None:
        if effort is not None and time_limit is not None:
            raise InputError("time_limit and effort are mutually exclusive. Give one of them.")
        self.effort = effort
        self.time_limit = _DEFAULT_TIME_LIMIT if time_limit is None else time_limit
        require_number("time_limit", self.time_limit, above=True)
        require_number("effort", 1 if effort is None else effort, above=True)
        self._start_time = clock.get_time()
        self._current_step: futures.Future[Any] | None = None

    @property
    def elapsed(self) -> float:
        """The seconds since construction, excluding compilation."""
        return clock.get_time() - self._start_time

    def get_fraction_used(self, work: float, pending_work: float = 0.0) -> float:
        """Return the fraction of the budget that `work` has used. A time limit also reserves `pending_work`."""
        if self.effort is not None:
            return work / (self.effort * WORK_PER_SECOND)
        return self.elapsed / self.time_limit * (1 + min(pending_work / max(work, 1.0), 0.5))

    def run_steps(
        self,
        run_step: Callable[[], None],
        get_fraction: Callable[[], float],
        progress: Progress,
        finish: Callable[[], None] = lambda: None,
    ) -> bool:
        """Call `run_step` until `get_fraction` reaches 1, then `finish`. Returns whether Ctrl-C interrupted it."""
        try:
            with unwrap_interrupts():
                while (fraction := get_fraction()) < 1:
                    progress(fraction)
                    if not self._run_with_timeout(run_step):
                        return False
                self._run_with_timeout(finish)
        except KeyboardInterrupt:
            return True
        return False

    def run_setup[Value](self, build: Callable[[], Value], required: bool) -> Value | None:
        """Return `build()`, or None if it is not `required` and the time limit expires first."""
        if not self._run_with_timeout(build, grace=0.0) and not required:
            return None
        assert self._current_step is not None
        return self._current_step.result()

    def wait_for_step(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the current step. Returns whether it has finished."""
        if self._current_step is not None:
            if not futures.wait([self._current_step], timeout).done:
                return False
            self._current_step.result()
        return True

    def _run_with_timeout(self, step: Callable[[], object], grace: float = _GRACE) -> bool:
        """Run `step` on another thread. Returns False, and leaves it running, if the time limit expires first."""
        self._current_step = run_in_background(step)
        while not self.wait_for_step(0.01):
            if self.effort is None and self.elapsed > (1 + grace) * self.time_limit + grace:
                return False
        return True
