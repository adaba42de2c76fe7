"""A sweep's overhead, and its use of two cores."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from timing import (
    format_ratio,
    format_seconds,
    format_target,
    print_header,
    print_row,
    print_time,
    print_time_header,
    time_once,
    time_process,
)

import tiderl as td


def time_sweep(workers, seeds, **experiment):
    study = {"seeds": seeds, "experiment": [{"name": "bench", **experiment}]}
    with tempfile.TemporaryDirectory() as directory:
        return time_once(lambda: td.sweep(study, directory, workers=workers))


def time_plain_processes(runs):
    """Two plain processes that share the runs, with no sweep around them."""
    script = f"import tiderl as td\nfor seed in range({runs // 2}): td.retrain('grid', rounds=2000, seed=seed)"
    with ThreadPoolExecutor() as pool:
        return max(pool.map(lambda _: time_process("-c", script), range(2)))


def print_speedup(job, one, two, bare_ratio):
    met = one / two >= min(1.8, 0.95 * bare_ratio)
    print_row(
        job,
        format_seconds(one),
        format_seconds(two),
        format_ratio(one / two),
        format_ratio(bare_ratio),
        format_target("1.8×, or as bare", met),
    )


if __name__ == "__main__":
    print_time_header("Sweep, a run")
    tiny = {"job": "evaluate", "settings": {"source": "example3"}}
    time_sweep(1, 1, **tiny)
    print_time("10,000 seeds of a tiny job", time_sweep(1, 10_000, **tiny).divide_by(10_000), 2e-3)
    grid = {"discount": [i / 10_000 for i in range(10_000)]}
    print_time(
        "10,000 settings of it, each with its own model", time_sweep(1, 1, grid=grid, **tiny).divide_by(10_000), 2e-3
    )

    if "quick" in sys.argv:
        sys.exit()

    print_header("Sweep", "One worker", "Two", "Ratio", "Two bare processes", "Target")
    retraining = {"job": "retrain", "settings": {"source": "grid", "rounds": 2000}}
    time_sweep(1, 1, **retraining)
    for runs in (20, 100):
        two, one = (time_sweep(workers, runs, **retraining) for workers in (2, 1))
        print_speedup(f"{runs} retrainings", one, two, one / time_plain_processes(runs))
