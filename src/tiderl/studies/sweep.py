"""Execute the missing runs of a study, and store each result as it arrives."""

import contextlib
import time
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from tiderl._base.errors import InputError
from tiderl._base.files import FilePath, read_bytes
from tiderl._base.parallel import resolve_worker_count
from tiderl._base.progress import Progress, ignore_progress
from tiderl.studies import store
from tiderl.studies.executors import RunQueue, execute_runs, open_executor
from tiderl.studies.output_files import TABLE_NAMES, lock_outputs, lock_sweep
from tiderl.studies.runs import Run
from tiderl.studies.store import Results
from tiderl.studies.study import Study, read_study

_SAVE_SECONDS = 1.0  # A kill loses at most this much finished work.


def sweep(
    study: FilePath | Mapping[str, Any],
    out: FilePath = "results",
    *,
    workers: int | None = None,
    executor: Any = None,
    quick: bool = False,
    progress: Progress = ignore_progress,
) -> Results:
    """Run a grid of settings and seeds. Runs that `out` already holds are reused, and failed ones are tried again.

    The results do not depend on the workers. No file is overwritten that tiderl did not write, and a report that the
    new tables outdate is removed.

    Args:
        study: A TOML file, or a dict of the same shape.
        out: The directory of results.
        workers: How many of this machine's cores to use. All by default.
        executor: Instead of `workers`: a `concurrent.futures.Executor`, a Dask `Client` or a scheduler's address.
        quick: Apply each experiment's `quick` table.
        progress: Called with the completed fraction of the runs.

    >>> import tempfile
    >>> part = {"name": "tiger", "job": "evaluate", "settings": {"source": "tiger"}, "grid": {"discount": [0.5, 0.9]}}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     sweep({"experiment": [part]}, directory, workers=1).runs["value"].round(1).to_list()
    [-60.7, -303.3]
    """
    if workers is not None and executor is not None:
        raise InputError("workers does not apply together with an executor or a scheduler, which has its own.")
    plan, base_directory = read_study(study, quick)
    directory = Path(out)
    requested = dict.fromkeys((cell.key, s) for part in plan.experiments for cell in part.cells for s in part.seeds)
    max_workers = resolve_worker_count(workers, len(requested))
    contents = {
        name: read_bytes(base_directory / name) for name in {n for s in plan.settings.values() for n in s.files}
    }
    with open_executor(executor) as pool, lock_sweep(directory):
        stored_study = store.read_stored_study(directory)
        records, damaged = store.read_journal(directory, plan)
        missing = [run for run in requested if run not in records or records[run].error]
        changed = bool(missing) or stored_study != plan or not all((directory / name).exists() for name in TABLE_NAMES)
        with lock_outputs(directory) as files:
            files.require_unmodified(TABLE_NAMES)
            if changed:
                files.remove_files([*files.report_names, *TABLE_NAMES])
                store.write_study(directory, plan)
        progress(0)
        batches = execute_runs(
            RunQueue(missing, plan.settings, str(base_directory), contents), pool, min(max_workers, len(missing))
        )
        with contextlib.closing(_write_journal(batches, directory, plan)) as finished_runs:
            for done, run in enumerate(finished_runs, 1):
                records[run.key, run.seed] = run
                progress(done / len(missing))
        results = Results(directory, plan, records, len(missing), damaged)
        with lock_outputs(directory) as files:
            if changed:
                files.remove_files(files.report_names)  # A report may have been written during the sweep.
            files.write_files(store.encode_tables(results))
    return results


def _write_journal(batches: Generator[list[Run]], directory: Path, study: Study) -> Generator[Run]:
    """Yield each run, and append runs to the journal about once a second and on any exit."""
    unsaved: list[Run] = []
    next_save_time = 0.0
    try:
        with contextlib.closing(batches):
            for runs in batches:
                unsaved += runs
                if unsaved and time.monotonic() > next_save_time:
                    store.append_runs(directory, study, unsaved)
                    unsaved = []
                    next_save_time = time.monotonic() + _SAVE_SECONDS
                yield from runs
    finally:
        if unsaved:
            store.append_runs(directory, study, unsaved)
