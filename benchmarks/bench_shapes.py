"""The verbs for a model, on shapes that none of them was tuned to. Arguments: the shapes and verbs to keep to.

Cells are seconds. A search has a time limit of half a second, and misses if it takes 0.2 s more.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from timing import format_target, print_header, print_row, time_once

import tiderl as td

TIME_LIMIT = 0.5
RANDOM = np.random.default_rng(0)


def build_model(next_state, observation, observations, discount=0.95, **options):
    """`next_state[state, action, outcome]` and `observation` broadcast. Probabilities and rewards are random."""
    next_state, observation = np.broadcast_arrays(next_state, observation)
    states, actions, outcomes = next_state.shape
    return td.Model.from_outcomes(
        state=np.arange(states)[:, None, None],
        action=np.arange(actions)[:, None],
        next_state=next_state,
        observation=observation,
        probability=RANDOM.dirichlet(np.ones(outcomes), (states, actions)),
        reward=RANDOM.normal(size=(states, actions, 1)),
        states=states,
        actions=actions,
        observations=observations,
        discount=discount,
        **options,
    )


def make_random_model(states, actions, outcomes, observations, **options):
    shape = (states, actions, outcomes)
    return build_model(
        RANDOM.integers(states, size=shape), RANDOM.integers(observations, size=shape), observations, **options
    )


def list_neighbors(states):
    return np.clip(np.arange(states)[:, None, None] + np.array([[-1, 0], [1, 0]]), 0, states - 1)


def make_corridor(states=5000):
    next_state = list_neighbors(states)
    return build_model(next_state, next_state % 7 == 0, 2, 0.999, start=np.full(states, 1 / states))


def make_nearly_observed(states=20_000):
    next_state = list_neighbors(states)
    start = {"start": np.full(states, 1 / states), "first_observation": np.arange(states) // 2}
    return build_model(next_state, next_state // 2, states // 2, **start)


def make_resetting_chain(states=200_000):
    next_state = list_neighbors(states)
    next_state[:, 0, 1] = 0
    return build_model(next_state, next_state % 5, 5, 0.99)


def make_episodic_model(states=300):
    return make_random_model(states, 3, 8, 6, discount=1, ends=np.arange(8) == 0)


SHAPES = {
    "corridor": make_corridor,
    "nearly-observed": make_nearly_observed,
    "resets": make_resetting_chain,
    "episodic": make_episodic_model,
    "actions": lambda: make_random_model(10, 2000, 6, 4),
    "observations": lambda: make_random_model(50, 4, 500, 3000),
    "dense": lambda: make_random_model(400, 5, 1000, 12),
    "scattered": lambda: make_random_model(100_000, 4, 4, 8),
    "high-discount": lambda: make_random_model(60, 3, 6, 4, discount=0.9999),
    "horizon": lambda: make_random_model(60, 3, 6, 4, discount=1, horizon=2000),
}


def save_and_load(model, path):
    td.save(model, path)
    td.load(path)


def list_jobs(model, directory):
    return {
        "evaluate": lambda: td.evaluate(model, "uniform"),
        "rollout": lambda: td.rollout(model, "uniform", episodes=100),
        "plan": lambda: td.plan(model, time_limit=TIME_LIMIT).summary(),
        "nodes": lambda: td.plan(model, nodes=2, time_limit=TIME_LIMIT).summary(),
        "pasql": lambda: td.pasql(model, 2, steps=100_000).summary(),
        "learn": lambda: td.learn(model, steps=20_000),
        "table": lambda: td.learn(model, 2, steps=200_000),
        "fit": lambda: td.fit(td.rollout(model, "uniform", episodes=100, horizon=50).log, discount=0.95),
        "file": lambda: save_and_load(model, directory / "model.npz"),
    }


def select_named(named):
    return {name: value for name, value in named.items() if name in sys.argv} or named


def time_job(name, job):
    try:
        seconds = time_once(job)
    except td.InputError:
        return "refused"
    return format_target(f"{seconds:.2f}", name not in ("plan", "nodes") or seconds <= TIME_LIMIT + 0.2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temporary_directory:
        first = select_named(list_jobs(make_random_model(60, 3, 60, 4), Path(temporary_directory)))
        for job in first.values():  # compile
            job()
        print_header("Shape", *first)
        for shape, build in select_named(SHAPES).items():
            print_row(
                shape,
                *(
                    time_job(name, job)
                    for name, job in select_named(list_jobs(build(), Path(temporary_directory))).items()
                ),
            )
