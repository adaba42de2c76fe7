"""How near `learn` and `fit` come to the optimum, and one pass of EM beside hmmlearn's.

Arguments: the names of parts (files, small, rivals, hallway, rock, maze, fit, em), `quick` for one seed, `seeds=N`,
and the names of files to keep to. Quality does not depend on the clock; the times do.
"""

import logging
import sys
import time
from functools import cache

import gymnasium
import numpy as np
from timing import (
    SHARED_MODELS,
    format_seconds,
    format_target,
    print_comparison,
    print_comparison_header,
    print_header,
    print_row,
    time_best,
)

import tiderl as td
from tiderl.data.fitting.baum_welch import BaumWelchTrainer
from tiderl.data.fitting.counts import ExpectedCounts
from tiderl.data.fitting.sequences import EncodedSequences
from tiderl.simulation.trace import Trace

# Every valid shared POMDP of up to 30 states. Files that hold the same model as one of these are left out.
TUNING_MODELS = [
    "solve_tiger.95",
    "solve_ejs2",
    "aitoolbox_cheng.D3-5",
    "solve_1d",
    "solve_bridge-repair",
    "solve_shuttle.95",
    "lamb_tmaze2",
    "solve_4x3.95",
    "solve_cheese.95",
    "gympomdps_heavenhell_1",
    "lamb_tmaze5",
    "gympomdps_shopping_2",
    "lamb_heavenhell",
]
HELD_OUT_MODELS = [
    "solve_concert",
    "solve_manuel-hartman",
    "solve_ejs1",
    "solve_ejs4",
    "zmdp_term3",
    "lamb_tiger-alt-start",
    "rpomdp_light",
    "rlparsers_floatreset",
    "lamb_cheese.95",
    "lamb_4x3",
    "lamb_fully_observable_tmaze5",
    "rlparsers_heavenhell",
    "rsarsop_example",
]
# Allen and others (2024), with the model given and 8 memory states.
LAMBDA_DISCREPANCY = {"solve_shuttle.95": 31.42, "lamb_tmaze5": 1.72, "lamb_tiger-alt-start": -4.17}
# Each window is tried on files with at most so many observations × actions.
WINDOWS = {"latest": np.inf, "window:2": 200, "window:2+actions": 100, "window:3": 100, "window:3+actions": 30}

ARGUMENTS = sys.argv[1:]
SEEDS = range(
    next((int(word[6:]) for word in ARGUMENTS if word.startswith("seeds=")), 1 if "quick" in ARGUMENTS else 5)
)


@cache
def load_model(name):
    """At discount 0.95 where the file's is 1 or missing."""
    if name in td.examples.MODELS:
        return td.load(name)
    path = min(SHARED_MODELS.glob(f"{name}.*"))
    try:
        model = td.load(path)
    except td.InputError:
        return td.load(path, 0.95)
    return model if model.discount < 1 else model.replace(discount=0.95)


def build_normalizer(model):
    """Return the optimum that `plan` finds, and a function that maps the uniform policy to 0 and that optimum to 1."""
    uniform = td.evaluate(model, "uniform")
    optimum = td.plan(model, effort=3).value
    return optimum, lambda values: (np.asarray(values) - uniform) / (optimum - uniform)


def format_percent(fraction):
    return f"{100 * fraction:.1f}%"


def time_learning(model, steps):
    """Return the value for each seed, and the longest time."""
    values = []
    times = []
    for seed in SEEDS:
        start = time.perf_counter()
        values.append(td.learn(model, steps=steps, seed=seed).value)
        times.append(time.perf_counter() - start)
    return values, max(times)


def select_model_sets():
    for set_name, names in (("tuned on", TUNING_MODELS), ("held back", HELD_OUT_MODELS)):
        selected = [
            name for name in names if name in ARGUMENTS or not set(ARGUMENTS) & {*TUNING_MODELS, *HELD_OUT_MODELS}
        ]
        if selected:
            yield set_name, selected


def benchmark_models(steps=1_000_000):
    td.learn("tiger", steps=10_000)  # compile
    for set_name, names in select_model_sets():
        print_header(
            f"{steps:,} steps, {len(SEEDS)} seeds, {set_name}", "Optimum", "Median", "Worst", "Longest", "Target"
        )
        medians = []
        for name in names:
            optimum, normalize = build_normalizer(load_model(name))
            values, max_time = time_learning(load_model(name), steps)
            medians.append(np.median(normalize(values)))
            target = format_target("95%, 20 s", medians[-1] >= 0.95 and max_time <= 20) if steps == 1_000_000 else ""
            print_row(
                name,
                f"{optimum:.5g}",
                format_percent(medians[-1]),
                format_percent(normalize(values).min()),
                format_seconds(max_time),
                target,
            )
        target = "" if steps == 1_000_000 else format_target("90%", np.mean(medians) >= 0.9)
        print_row("mean", "", format_percent(np.mean(medians)), "", "", target)


def benchmark_small_budget():
    benchmark_models(100_000)


def benchmark_baselines():
    """Each baseline gets a million steps for each of its classes, and its best class is picked with hindsight."""
    for set_name, names in select_model_sets():
        print_header(
            f"Rivals, median of {len(SEEDS)} seeds, {set_name}", "PASQL, period 1 to 3", "Best window", "λ-discrepancy"
        )
        for name in names:
            model = load_model(name)
            _, normalize = build_normalizer(model)
            pasql = [[td.pasql(model, period, seed=seed).value for seed in SEEDS] for period in (1, 2, 3)]
            entries = len(model.observations) * len(model.actions)
            memories = [memory for memory, max_size in WINDOWS.items() if entries <= max_size]
            windows = [
                [td.learn(model, memory=memory, steps=10**6, seed=seed).value for seed in SEEDS] for memory in memories
            ]
            best = [format_percent(np.median(normalize(values), axis=1).max()) for values in (pasql, windows)]
            print_row(
                name, *best, format_percent(normalize(LAMBDA_DISCREPANCY[name])) if name in LAMBDA_DISCREPANCY else ""
            )


def benchmark_rock_sample():
    model = load_model("gympomdps_rock_sample_5_4")
    _, normalize = build_normalizer(model)
    values, max_time = time_learning(model, 10_000_000)
    print_header(f"10,000,000 steps, {len(SEEDS)} seeds", "Median", "Worst", "Longest", "Target")
    median = np.median(normalize(values))
    worst = format_percent(normalize(values).min())
    print_row(
        "gympomdps_rock_sample_5_4",
        format_percent(median),
        worst,
        format_seconds(max_time),
        format_target("90%", median >= 0.9),
    )


def benchmark_hallway():
    values, max_time = time_learning(load_model("sarsop_Hallway"), 20_000_000)
    print_header(f"20,000,000 steps, {len(SEEDS)} seeds", "Median", "Worst", "Longest", "Target")
    median = np.median(values)
    print_row(
        "sarsop_Hallway",
        f"{median:.3f}",
        f"{min(values):.3f}",
        format_seconds(max_time),
        format_target("0.9", median >= 0.9),
    )


def make_t_maze(length):
    """`lamb_tmaze5` with another length. Its last state lasts for ever, as in the file."""
    position, goal = np.divmod(np.arange(2 * length + 4), 2)
    state = 2 * position + goal
    end = len(state)
    at_junction = position == length + 1
    turn = np.where(at_junction, end, state)
    next_states = np.array(
        [turn, turn, np.where(at_junction, state, state + 2), np.where(position == 0, state, state - 2)]
    ).T
    rewards = np.zeros((end + 1, 4))
    rewards[end - 2 : end, :2] = [[4, -0.1], [-0.1, 4]]
    emissions = np.append(np.where(position == 0, goal, 2 + at_junction), 4)
    transitions = np.eye(end + 1)[np.vstack([next_states, np.full(4, end)])]
    return td.Model.from_arrays(transitions, rewards, np.append(position == 0, 0) / 2, 0.9, emissions=emissions)


class OpaqueEnv(gymnasium.Env):
    """An environment that shows no table."""

    def __init__(self, model):
        self.inner = td.to_gymnasium(model)
        self.observation_space = self.inner.observation_space
        self.action_space = self.inner.action_space

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        return self.inner.step(action)


def benchmark_live_maze():
    model = make_t_maze(10)
    _, normalize = build_normalizer(model)
    live = td.load(OpaqueEnv(model), 0.9)
    fractions = normalize([td.evaluate(model, td.learn(live, seed=seed).policy) for seed in SEEDS])
    print_header(f"500,000 steps, {len(SEEDS)} seeds", "Median", "Worst", "Target")
    median = np.median(fractions)
    print_row(
        "T-maze of length 10, live",
        format_percent(median),
        format_percent(fractions.min()),
        format_target("95%", median >= 0.95),
    )


def benchmark_fit():
    print_header(
        f"`fit`, then `plan`: 100,000 uniform steps, {len(SEEDS)} seeds", "Median", "Worst", "Longest fit", "Target"
    )
    for name in ("tiger", "maintenance", "solve_cheese.95"):
        model = load_model(name)
        _, normalize = build_normalizer(model)
        values = []
        times = []
        for seed in SEEDS:
            log = td.rollout(model.replace(horizon=100), "uniform", episodes=1000, seed=seed).log
            start = time.perf_counter()
            fitted = td.fit(log, discount=model.discount, seed=seed)
            times.append(time.perf_counter() - start)
            values.append(td.evaluate(model, td.plan(fitted, effort=0.5).policy))
        median = np.median(normalize(values))
        print_row(
            name,
            format_percent(median),
            format_percent(normalize(values).min()),
            format_seconds(max(times)),
            format_target("95%", median >= 0.95),
        )


def benchmark_em():
    """Both start from a dense random model, in which no belief is small enough for us to drop its state."""
    from hmmlearn.hmm import CategoricalHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    print_comparison_header("One pass of EM, 100 episodes of 1,000 steps")
    random = np.random.default_rng(0)
    observations = random.integers(8, size=(100, 1001))
    zeros = np.zeros(100_000, int)
    trace = Trace(
        np.tile(np.arange(1000), 100), observations[:, :-1].ravel(), zeros, zeros * 1.0, observations[:, 1:].ravel()
    )
    sequences = EncodedSequences.from_trace(trace, 1, 8, 1000)
    trainer = BaumWelchTrainer(sequences)
    segments = np.arange(100)
    counts = trainer.run_em_step(ExpectedCounts.create_empty(sequences, tied=False), segments)[0]
    while counts.state_count <= 64:
        counts = counts.split_states(counts.state_group == 0, np.full(3, 0.5), random)
        if (states := counts.state_count - 1) in (2, 4, 16, 64):
            peers = {}
            for implementation in ("scaling", "log") if states < 16 else ("scaling",):
                peer = CategoricalHMM(states, n_features=8, n_iter=1, implementation=implementation, random_state=0)
                peers[f"hmmlearn ({implementation})"] = time_best(
                    lambda peer=peer: peer.fit(observations.reshape(-1, 1), [1001] * 100)
                )
            print_comparison(
                f"{states} states", time_best(lambda counts=counts: trainer.run_em_step(counts, segments)), peers, 2
            )


PARTS = {
    "files": benchmark_models,
    "small": benchmark_small_budget,
    "rivals": benchmark_baselines,
    "hallway": benchmark_hallway,
    "rock": benchmark_rock_sample,
    "maze": benchmark_live_maze,
    "fit": benchmark_fit,
    "em": benchmark_em,
}

if __name__ == "__main__":
    default_parts = ["small", "fit", "em"] if "quick" in ARGUMENTS else PARTS
    for part in [word for word in ARGUMENTS if word in PARTS] or default_parts:
        PARTS[part]()
