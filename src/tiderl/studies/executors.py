"""Execute a study's runs in this process, in local worker processes, or on a cluster."""

import contextlib
import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from typing import Any

from tiderl._base import clock
from tiderl._base.errors import InputError, describe_failure, quote_name
from tiderl._base.parallel import open_process_pool
from tiderl.studies.runs import Run, RunBatch, Setting, run_batch

_BATCH_SECONDS = 0.2  # Short runs are batched to amortise the cost of dispatch.
_WAIT_SECONDS = 1.0
_WORKER_STARTUP_SECONDS = 1.0
_CLUSTER_WINDOW = 1024


class _DeadlineExceeded(BaseException):
    """Aborts a run at its next progress report. An `Exception` would be recorded as the run's failure."""


class RunQueue:
    """The missing runs, dispatched in batches that should take `_BATCH_SECONDS`."""

    def __init__(
        self,
        missing: list[tuple[str, int]],
        settings: dict[str, Setting],
        base_directory: str,
        contents: dict[str, bytes],
    ) -> None:
        self.pending = deque(missing)
        self._settings = settings
        self._base_directory = base_directory
        self._contents = contents
        self._batch_size = 1

    def pop_batch(self) -> RunBatch:
        runs = [self.pending.popleft() for _ in range(min(self._batch_size, len(self.pending)))]
        settings = {key: self._settings[key] for key, _ in runs}
        contents = {name: self._contents[name] for setting in settings.values() for name in setting.files}
        return RunBatch(runs, settings, self._base_directory, contents, 2 * _BATCH_SECONDS)

    @property
    def has_user_code(self) -> bool:
        return any(name.endswith(".py") for name in self._contents)

    def record_batch(self, batch: RunBatch, runs: list[Run], seconds: float) -> list[Run]:
        """Requeue the runs that the worker did not reach, and adapt the batch size to the measured `seconds`."""
        self.pending.extendleft(reversed(batch.runs[len(runs) :]))
        self._batch_size = max(1, int(len(runs) * _BATCH_SECONDS / max(seconds, 1e-6)))
        return runs


@contextlib.contextmanager
def open_executor(executor: Any) -> Iterator[Executor | None]:
    """Yield an `Executor` for an executor, a Dask client or a scheduler's address. A given client stays open."""
    if isinstance(executor, str):
        with _connect_to_dask(executor) as client:
            yield client.get_executor(pure=False)
    elif hasattr(executor, "get_executor"):
        yield executor.get_executor(pure=False)
    elif executor is None or hasattr(executor, "submit"):
        yield executor
    else:
        kind = type(executor).__name__
        raise InputError(f"executor must be an Executor, a Dask Client or a scheduler's address, not {kind}.")


def execute_runs(queue: RunQueue, executor: Executor | None, workers: int) -> Generator[list[Run]]:
    """Yield lists of finished runs, at least once a second while workers are running."""
    if executor is not None:
        yield from _submit_batches(queue, executor, _CLUSTER_WINDOW, cancel=True)
    elif workers <= 1:
        yield from _run_in_process(queue, math.inf)
    else:
        # A small study finishes before workers could start. For a larger one, this fills the kernel cache.
        if not queue.has_user_code:  # Users' code may crash its process.
            yield from _run_in_process(queue, _WORKER_STARTUP_SECONDS)
        if queue.pending:
            with open_process_pool(workers) as pool:  # Retraining holds the GIL, so threads would not help.
                yield from _submit_batches(queue, pool, 2 * workers, cancel=False)  # This pool is killed instead.


def _run_in_process(queue: RunQueue, seconds: float) -> Iterator[list[Run]]:
    """Run batches for `seconds`, not counting compilation. An unfinished batch is requeued."""
    deadline = clock.get_time() + seconds

    def check_deadline(fraction: float) -> None:
        if clock.get_time() > deadline:
            raise _DeadlineExceeded

    while queue.pending and clock.get_time() < deadline:
        batch = queue.pop_batch()
        try:
            runs, elapsed = run_batch(batch, check_deadline)
        except _DeadlineExceeded:
            runs, elapsed = [], seconds
        yield queue.record_batch(batch, runs, elapsed)


def _connect_to_dask(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("a scheduler needs Dask. In tiderl's source directory, run: pip install '.[dask]'") from None
    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {quote_name(address)}: {error}") from None


def _submit_batches(queue: RunQueue, pool: Executor, window: int, cancel: bool) -> Iterator[list[Run]]:
    pending: dict[Future[tuple[list[Run], float]], RunBatch] = {}
    try:
        while queue.pending or pending:
            while queue.pending and len(pending) < window:
                batch = queue.pop_batch()
                pending[pool.submit(run_batch, batch)] = batch
            finished = wait(pending, _WAIT_SECONDS, FIRST_COMPLETED).done
            if not finished:
                yield []  # Lets the caller save the finished runs.
            for future in finished:
                batch = pending.pop(future)
                error = future.exception()
                if isinstance(error, Exception) and not isinstance(error, BrokenExecutor):
                    yield [Run(key, seed, describe_failure(error)) for key, seed in batch.runs]
                else:
                    yield queue.record_batch(batch, *future.result())
    except BrokenExecutor:
        raise InputError("a worker process died, perhaps for lack of memory. Run the study again to resume.") from None
    finally:
        if cancel:
            for future in pending:
                future.cancel()
