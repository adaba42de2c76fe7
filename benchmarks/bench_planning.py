"""`plan` beside SARSOP, each on its own core, on the public model files and on generated models.

Arguments: `quick` (5 s a race in place of 60), a number of seconds, `copies` (also the files that repeat another
model), and whole file names or any parts of them. SARSOP's programs are found on PATH, or in the directory that SARSOP
names.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits
from timing import SHARED_MODELS, format_memory, format_seconds, format_target, print_header, print_row, time_once

import tiderl as td

TARGET_GAP = 1e-3
LIMITS = (0.03, 0.1, 0.3, 1, 2, 4, 6)  # in seconds: tried in turn, until one reaches SARSOP's value
VALUES = {
    "sarsop_Hallway.pomdp": 1.015,
    "sarsop_TagAvoid.pomdp": -6.05,
    "sarsop_RockSample_7_8.pomdpx": 21.6,
    "sarsop_RockSample_11_11.pomdpx": 21.3,
}
COPIES = ("gympomdps_hallway.pomdp", "sarsop_Hallway.pomdpx", "gympomdps_tag_avoid.pomdp")


class SarsopBounds(NamedTuple):
    seconds: float
    lower: float
    upper: float


def make_random_model(random, states, actions, observations, successors, concentration):
    """Random successors, rewards and emissions."""
    transitions = np.zeros((states * actions, states))
    for outcomes in transitions:
        outcomes[random.choice(states, successors, replace=False)] = random.dirichlet(np.ones(successors))
    emissions = random.dirichlet(np.full(observations, concentration), (actions, states))
    emissions = np.where(emissions > 0.01, emissions, 0)
    return td.Model.from_arrays(
        transitions.reshape(states, actions, states),
        random.normal(size=(states, actions)),
        discount=0.95,
        emissions=emissions / emissions.sum(axis=-1, keepdims=True),
    )


def make_maze(random, side):
    """A slippery grid with blocked cells, whose agent observes only how many walls are around it."""
    cells = [cell for cell in np.ndindex(side, side) if random.random() > 0.25]
    cell_index = {cell: state for state, cell in enumerate(cells)}
    steps = ((0, 1), (1, 0), (0, -1), (-1, 0))
    next_cell = np.array([[cell_index.get((x + dx, y + dy), cell_index[x, y]) for dx, dy in steps] for x, y in cells])
    identity = np.eye(len(cells))
    transitions = 0.85 * identity[next_cell] + 0.15 * identity[next_cell].mean(axis=1, keepdims=True)
    transitions[-1] = 1 / len(cells)
    walls = (next_cell == np.arange(len(cells))[:, None]).sum(axis=1)
    walls[-1] = 5
    return td.Model.from_arrays(
        transitions, np.tile(identity[-1, :, None], 4), discount=0.97, emissions=np.eye(6)[walls]
    )


def make_wear_model(random, levels):
    """A machine that wears unseen, and can be run, inspected, repaired or replaced."""
    identity = np.eye(levels)
    probability = random.uniform(0.05, 0.3, (levels, 1))
    worn = (1 - probability) * identity + probability * identity[np.minimum(np.arange(levels) + 1, levels - 1)]
    transitions = np.stack(
        [worn, identity, identity[np.maximum(np.arange(levels) - 2, 0)], identity[[0] * levels]], axis=1
    )
    output = 1 - np.linspace(0, 1.2, levels) ** 2
    rewards = np.column_stack([output, *np.full((3, levels), [[-0.1], [-1.0], [-4.0]])])
    distance = np.abs(np.linspace(0, 2, levels)[:, None] - np.arange(3))
    emissions = np.exp(-np.array([0.5, 4, 0, 0])[:, None, None] * distance)
    emissions /= emissions.sum(axis=-1, keepdims=True)
    return td.Model.from_arrays(transitions, rewards, identity[0], 0.97, emissions=emissions)


def generate_models(directory):
    random = np.random.default_rng(2027)
    models = {
        "generated_random_8": make_random_model(random, 8, 3, 3, 2, 0.3),
        "generated_random_30": make_random_model(random, 30, 4, 6, 3, 0.3),
        "generated_random_300": make_random_model(random, 300, 4, 20, 3, 0.05),
        "generated_maze_12": make_maze(random, 12),
        "generated_wear_10": make_wear_model(random, 10),
    }
    for name, model in models.items():
        # Both sides read the file, without our comments: they hold a first observation, which SARSOP would miss.
        path = directory / f"{name}.pomdp"
        td.save(model, path)
        path.write_text(re.sub(r"(?m)^#.*\n", "", path.read_text()))
        yield path


def load_if_supported(path):
    """The model, if it is one of discounted rewards with a hidden state."""
    try:
        model = td.load(path)
    except td.InputError:
        return None
    return model if model.criterion.is_infinite_discounted and not model.costs and not model.fully_observed else None


def start_sarsop(program, path, seconds, log):
    command = [program, path, "--timeout", str(seconds), "--precision", str(TARGET_GAP), "--output", os.devnull]
    process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=Path(log.name).parent)
    os.sched_setaffinity(process.pid, {CORES[-1]})
    return process


def parse_sarsop_bounds(log):
    """Its last line of progress. Its clock starts after loading."""
    lines = re.findall(r"(?m)^ *([\d.]+) +\d+ +\d+ +(\S+) +(\S+) +\S+ +\d+ +\d+ *$", Path(log.name).read_text())
    return SarsopBounds(*map(float, lines[-1])) if lines else None


def measure_time_to_value(model, value):
    """The least of the time limits with which `plan` returns a policy of this value, as SARSOP rounds it."""
    for limit in LIMITS:
        plans = []
        seconds = time_once(lambda: plans.append(td.plan(model, time_limit=limit)))  # noqa: B023
        if plans[0].value >= value - 5e-6 * abs(value):
            return seconds
    return None


def compare_with_sarsop(program, path, model, seconds, directory):
    """Prints a row. Returns the ratio of the gaps, where SARSOP leaves its own open."""
    plans = []
    with (directory / "sarsop.log").open("w") as log:
        process = start_sarsop(program, path, seconds, log)
        if len(CORES) == 1:
            process.wait()
        plan_time = time_once(lambda: plans.append(td.plan(model, time_limit=seconds)))
        process.wait()
    plan = plans[0]
    sarsop = parse_sarsop_bounds(log)
    if sarsop is None:
        return None
    gap = sarsop.upper - sarsop.lower
    value = f"{plan.value:.6g}"
    if path.name in VALUES:
        value += f" ({format_target(f'{VALUES[path.name]:g}', plan.value >= VALUES[path.name])})"
    is_open = sarsop.seconds >= seconds and gap > TARGET_GAP
    if is_open:
        reached = measure_time_to_value(model, sarsop.lower)
        speed = f"its value in {format_seconds(reached)}" if reached else format_target("its value in 6 s", False)
    else:
        fast = plan.proved_best_in_class and (sarsop.seconds <= 1 or 2 * plan_time <= sarsop.seconds)
        speed = format_target(f"solved in {format_seconds(plan_time)}; SARSOP {sarsop.seconds:g} s", fast)
    gap_cell = format_target(f"{plan.gap:.3g}", plan.proved_best_in_class or plan.gap <= gap)
    print_row(path.name, value, f"{sarsop.lower:.6g}", gap_cell, f"{gap:.3g}", speed, format_memory(plan_time))
    return max(plan.gap, TARGET_GAP) / gap if is_open else None


def is_selected(path, names, copies):
    if not names:
        return copies or path.name not in COPIES
    return any(name == path.name if (SHARED_MODELS / name).exists() else name in path.name for name in names)


def main(arguments):
    program = shutil.which("pomdpsol", path=os.environ.get("SARSOP"))
    if program is None:
        return print("Skipped: SARSOP is not on PATH, nor in the directory that SARSOP names.")
    seconds = next(
        (float(argument) for argument in arguments if argument.isdecimal()), 5 if "quick" in arguments else 60
    )
    names = [argument for argument in arguments if argument not in ("quick", "copies") and not argument.isdecimal()]
    os.sched_setaffinity(0, {CORES[0]})
    td.plan(make_maze(np.random.default_rng(0), 30), effort=0.2)  # so that no row counts compilation
    print_header(f"Model, {seconds:g} s", "Value (target)", "SARSOP's", "Gap", "SARSOP's", "Time", "Peak")
    ratios = []
    with tempfile.TemporaryDirectory() as name, threadpool_limits(1):
        directory = Path(name)
        for path in [*sorted(SHARED_MODELS.resolve().glob("*.[pP]*")), *generate_models(directory)]:
            if is_selected(path, names, "copies" in arguments) and (model := load_if_supported(path)):
                ratios.append(compare_with_sarsop(program, path, model, seconds, directory))
    if logs := [np.log(ratio) for ratio in ratios if ratio]:
        mean = np.exp(np.mean(logs))
        print(
            f"\nOn the {len(logs)} that SARSOP leaves open, our gap is {mean:.3g} of its own in geometric mean.",
            end=" ",
        )
        print(f"Target: {format_target('0.5', mean <= 0.5)}. A closed gap counts as {TARGET_GAP}.")
    return None


CORES = sorted(os.sched_getaffinity(0))
main(sys.argv[1:])
