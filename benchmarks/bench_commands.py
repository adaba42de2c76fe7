"""Whole commands, from the start of the process to its end. Arguments: `small`, `long`, `growing`, or some verbs."""

import compileall
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from families import build_grid
from logs_written import write_log
from timing import (
    SHARED_MODELS,
    format_memory,
    format_seconds,
    format_target,
    print_growth,
    print_growth_header,
    print_header,
    print_row,
    print_time,
    print_time_header,
    time_command,
)

import tiderl as td

SMALL = [
    "info tiger",
    "evaluate tiger uniform",
    "convert tiger tiger.pomdp",
    "pasql tiger",
    "learn tiger",
    "plan tiger",
    "plan tiger --nodes 2",
    "retrain grid",
    "advise grid",
    "update log.csv --discount 0.9",
    "sweep study.toml",
    "report study-results",
    "rollout tiger",
    "optimum pricing",
    "assess log.csv uniform --discount 0.9",
    "fit small.csv --discount 0.9",
]
GROWING = [
    "info model.pomdp",
    "evaluate model.npz uniform",
    "convert model.npz model.csv",
    "pasql model.npz --period 2",
    "learn model.npz --period 2",
    "plan model.npz --time-limit 1",
    "update log.csv --discount 0.9",
    "retrain routing --rounds 10 --regularization 40 --set side={side}",
]
LONG = {
    "retrain grid --method mdrr --rounds 12000 --seeds 20": 30,
    "retrain audience --seeds 20": 20,
    "reproduce performative --quick --out quick": 20,
    "reproduce periodic --out periodic": None,
    "reproduce performative --out performative": None,
}
STUDY = """
seeds = 4
[[experiment]]
name = "methods"
job = "retrain"
settings = { source = "grid" }
grid = { method = ["pooled", "mdrr"] }
"""


def create_inputs(directory, states):
    """A directory with a grid that shows 20 observations, a log of 40 rows a state, and a small study."""
    directory.mkdir()
    arrays = build_grid(states)
    model = td.Model.from_arrays(*arrays, emissions=np.arange(len(arrays[2])) % 20)
    for name in ("model.pomdp", "model.npz"):
        td.save(model, directory / name)
    write_log(directory / "log.csv", 40 * states, states)
    (directory / "study.toml").write_text(STUDY)
    return directory


def time_warm_command(text, directory, **variables):
    """The better of two runs. A sweep gets a new directory each time, or it would have nothing to do."""
    runs = [f"{text} --out again{run}" if text.startswith("sweep") else text for run in range(2)]
    return min(time_command(run, directory, **variables) for run in runs)


def time_small_commands(directory):
    print_time_header("Command")
    print_time("`--help`", time_warm_command("--help", directory), 0.3)
    td.rollout("tiger", episodes=50).log.write_csv(directory / "small.csv")
    td.sweep(directory / "study.toml", directory / "study-results")
    print_header("Command", "First run", "Of that, compiling (target 5 s)", "Later runs (target 1 s)", "Peak")
    for index, text in enumerate([text for text in SMALL if text.split()[0] in sys.argv] or SMALL):
        cache = {"NUMBA_CACHE_DIR": str(directory / f"cache{index}")}
        first = time_command(f"{text} --out first" if text.startswith("sweep") else text, directory, **cache)
        then = time_warm_command(text, directory, **cache)
        compiling = format_target(format_seconds(max(first - then, 0)), first - then <= 5)
        print_row(
            f"`{text}`",
            format_seconds(first),
            compiling,
            format_target(format_seconds(then), then <= 1),
            format_memory(then),
        )


def time_long_commands(directory):
    print_time_header("Long command")
    for text, max_seconds in LONG.items():
        print_time(f"`{text.partition(' --out')[0]}`", time_command(text, directory), max_seconds)
    if SHARED_MODELS.is_dir():
        text = "pasql solve_4x3.95.POMDP --period 2 --steps 10000000 --seeds 25"
        print_time(f"`{text}`", time_command(text, SHARED_MODELS))


def time_growth(directory):
    directories = {side: create_inputs(directory / str(side), side**2) for side in (50, 158)}
    print_growth_header("Command on 2,500 states")
    for text in GROWING:
        times = (time_warm_command(text.format(side=side), path) for side, path in directories.items())
        print_growth(f"`{text.partition(' --set')[0]}`", *times)


warnings.simplefilter("ignore")  # what a format cannot hold
compileall.compile_dir(Path(td.__file__).parent, quiet=1)  # as pip does
PARTS = {"small": time_small_commands, "long": time_long_commands, "growing": time_growth}
if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        tiny = create_inputs(Path(root, "tiny"), 100)
        for name in [name for name in PARTS if name in sys.argv] or (["small"] if sys.argv[1:] else PARTS):
            PARTS[name](tiny)
