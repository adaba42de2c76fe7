"""Parallel execution: threads for compiled kernels, and processes for work that holds the GIL."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

lazy import loky

from tiderl._base.errors import require_count
from tiderl._base.progress import Progress, ignore_progress

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_REPORT_SECONDS = 0.1


class _StopError(Exception):
    """Raised by a progress callback to abort the run that called it."""


def resolve_worker_count(workers: int | None, job_count: int) -> int:
    """Return `workers`, which defaults to the number of cores, limited to `job_count`."""
    if workers is not None:
        require_count("workers", workers, 1, 4096)
    elif job_count > 1:
        workers = loky.cpu_count()  # Unlike os.cpu_count, it respects a container's quota.
    return max(1, min(workers or 1, job_count))


def map_seeds[T](
    run: Callable[[int, Progress], T],
    seeds: Sequence[int],
    workers: int | None = None,
    progress: Progress = ignore_progress,
    processes: bool = False,
) -> list[T]:
    """Return `run(seed, report)` for each seed, in order. The results do not depend on `workers`.

    A run calls `report(fraction)` periodically. After an error or Ctrl-C elsewhere, that call ends the run.

    Args:
        run: The work for one seed.
        seeds: The seeds.
        workers: How many cores to use. All by default.
        progress: Called on this thread, with the completed fraction of all runs.
        processes: Whether the runs hold the GIL, so that threads would not help.

    >>> map_seeds(lambda seed, report: seed**2, range(4), workers=2)
    [0, 1, 4, 9]
    """
    count = resolve_worker_count(workers, len(seeds))
    if count == 1:
        return [run(seed, _scale_progress(progress, index, len(seeds))) for index, seed in enumerate(seeds)]
    if not processes:
        return _map_on_threads(run, seeds, count, progress)
    run_validation_only(lambda stop: run(seeds[0], stop))  # Refuse invalid input before starting processes.
    with open_process_pool(count) as pool:
        futures = [pool.submit(_run_in_directory, Path.cwd(), run, seed) for seed in seeds]
        return _gather_results(futures, lambda: progress(sum(future.done() for future in futures) / len(seeds)))


def run_validation_only(call: Callable[[Progress], object]) -> None:
    """Run only the validation in `call`, by aborting it at its first progress report."""

    def raise_stop(fraction: float) -> None:
        raise _StopError

    with contextlib.suppress(_StopError):
        call(raise_stop)


@contextlib.contextmanager
def open_process_pool(workers: int) -> Iterator[Executor]:
    """Yield a reusable process pool. Its workers exit on an error, on Ctrl-C, and when this process is killed."""
    link = _get_parent_link()
    pool = loky.get_reusable_executor(
        workers,
        timeout=10,
        env=_ONE_THREAD,
        initializer=_start_worker,
        initargs=(link.worker_end, link.temporary_directory.name),
    )
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        link.temporary_directory.cleanup()
        _get_parent_link.cache_clear()
        raise


def _scale_progress(progress: Progress, index: int, count: int) -> Progress:
    return lambda fraction: progress((index + fraction) / count)


def _map_on_threads[T](
    run: Callable[[int, Progress], T], seeds: Sequence[int], workers: int, progress: Progress
) -> list[T]:
    stop = threading.Event()
    fractions = [0.0] * len(seeds)

    def report_progress(index: int, fraction: float) -> None:
        if stop.is_set():
            raise _StopError
        fractions[index] = fraction

    with ThreadPoolExecutor(workers) as pool:
        try:
            futures = [
                pool.submit(run, seed, functools.partial(report_progress, index)) for index, seed in enumerate(seeds)
            ]
            return _gather_results(futures, lambda: progress(sum(fractions) / len(seeds)))
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def _gather_results[T](futures: list[Future[T]], report: Callable[[], None]) -> list[T]:
    """Wait for all results, or for the first error."""
    pending = set(futures)
    report()
    while pending:
        finished, pending = wait(pending, _REPORT_SECONDS, FIRST_EXCEPTION)
        for future in finished:
            future.result()
        report()
    return [future.result() for future in futures]


def _run_in_directory[T](directory: Path, run: Callable[[int, Progress], T], seed: int) -> T:
    os.chdir(directory)  # A reused worker may have started in another directory.
    return run(seed, ignore_progress)


class _ParentLink(NamedTuple):
    """A pipe that closes when this process exits for any reason, and the workers' temporary directory."""

    worker_end: Any
    parent_end: Any
    temporary_directory: tempfile.TemporaryDirectory[str]


@functools.cache
def _get_parent_link() -> _ParentLink:
    workers_end, own_end = multiprocessing.Pipe(duplex=False)
    return _ParentLink(workers_end, own_end, tempfile.TemporaryDirectory(prefix="tiderl-", ignore_cleanup_errors=True))


def _start_worker(pipe: Any, temporary_directory: str) -> None:
    def exit_with_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            pipe.recv()
        shutil.rmtree(temporary_directory, ignore_errors=True)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    tempfile.tempdir = temporary_directory
    threading.Thread(target=exit_with_parent, daemon=True).start()
