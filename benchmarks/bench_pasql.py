"""PASQL beside the loops that a user would write. Times are for one step. `quick` keeps to one seed on six states."""

import sys

import numba
import numpy as np
from families import FAMILIES
from timing import print_comparison, print_comparison_header, time_best, time_command, time_once

import tiderl as td


@numba.njit
def run_plain_loop(offsets, cumulative, target, reward, observation, behavior, steps):
    """`searchsorted` on slices of a sparse table, with restarts."""
    q = np.zeros(behavior.shape)
    visits = np.zeros(behavior.shape)
    actions = behavior.shape[2]
    state = 0
    phase = 0
    for _ in range(steps):
        z = observation[state]
        action = min(np.searchsorted(behavior[phase, z], np.random.random()), actions - 1)  # noqa: NPY002
        first = offsets[state * actions + action]
        last = offsets[state * actions + action + 1]
        k = min(first + np.searchsorted(cumulative[first:last], np.random.random()), last - 1)  # noqa: NPY002
        state = target[k]
        next_index = (phase + 1) % len(q)
        error = reward[k] + 0.9 * q[next_index, observation[state]].max() - q[phase, z, action]
        q[phase, z, action] += 10 / (10 + visits[phase, z, action]) * error
        visits[phase, z, action] += 1
        phase = next_index
        if np.random.random() < 0.1:  # noqa: NPY002
            state = np.random.randint(len(observation))  # noqa: NPY002
            phase = 0
    return q


def time_plain_loop(model, steps):
    table = model.table
    width = len(model.actions)
    running = np.cumsum(table.weight)
    cumulative = running - np.r_[0, running][table.offsets[:-1]][table.rows]
    behavior = np.tile(np.arange(1, width + 1) / width, (2, len(model.observations), 1))
    columns = (table.offsets.astype(int), cumulative, table.target.astype(int), table.reward)
    return time_best(lambda: run_plain_loop(*columns, model.first_observation.astype(int), behavior, steps)) / steps


def time_jax(transitions, rewards, observation, steps):
    import jax
    import jax.numpy as jnp

    cumulative = jnp.array(transitions.cumsum(axis=2))
    rewards = jnp.array(rewards)
    observation = jnp.array(observation, int)

    def update_q(carry, uniforms):
        q, visits, state, phase = carry
        action = (uniforms[0] < 0.5).astype(int)
        next_index = (cumulative[state, action] < uniforms[1]).sum()
        entry = (phase, observation[state], action)
        error = rewards[state, action] + 0.9 * q[1 - phase, observation[next_index]].max() - q[entry]
        return (
            q.at[entry].add(10 / (10 + visits[entry]) * error),
            visits.at[entry].add(1),
            next_index,
            1 - phase,
        ), None

    def run_seed(key):
        start = (jnp.zeros((2, 2, 2)), jnp.zeros((2, 2, 2)), 0, 0)
        return jax.lax.scan(update_q, start, jax.random.uniform(key, (steps, 2)))[0][0]

    run_seeds = jax.jit(jax.vmap(run_seed))
    keys = jax.random.split(jax.random.key(0), 25)
    return time_best(lambda: run_seeds(keys).block_until_ready()) / (25 * steps)


def time_pasql_step(model, steps, seeds=1, **settings):
    """The time includes the setup."""
    total = time_best(lambda: td.pasql(model, 2, steps=steps, seeds=seeds, behavior="uniform", **settings), 1)
    return total.divide_by(steps * seeds)


def benchmark_one_seed(model):
    plain = {"plain Numba": time_plain_loop(model, 3_000_000)}
    print_comparison("6 states, one seed", time_pasql_step(model, 20_000_000), plain, 10)
    print_comparison("6 states, a single path", time_pasql_step(model, 20_000_000, restart=0), plain, 10)


def benchmark_command(model, steps=500_000_000):
    """The whole process, including its start-up."""
    time_command("pasql example1 --period 2")
    total = time_command(f"pasql example1 --period 2 --steps {steps}")
    print_comparison(
        f"Command line, {steps:,} steps", total.divide_by(steps), {"plain Numba": time_plain_loop(model, 3_000_000)}, 10
    )


def benchmark_many_seeds(model):
    from mdptoolbox.mdp import QLearning

    transitions = model.transitions.toarray().reshape(6, 2, 6)
    ours = time_pasql_step(model, 4_000_000, 25)
    vectorized = time_jax(transitions, model.rewards, model.first_observation, 100_000)
    print_comparison("6 states, 25 seeds", ours, {"JAX": vectorized}, 10)
    toolbox = QLearning(transitions.swapaxes(0, 1), model.rewards, 0.9, 50_000)
    print_comparison("6 states, 25 seeds", ours, {"pymdptoolbox": time_once(toolbox.run) / 50_000}, 2000)


def benchmark_large_models():
    sizes = [("dense", 1000), ("grid", 1024), ("chain", 25_000), ("random", 25_000), ("random", 250_000)]
    for family, states in sizes:
        large = td.Model.from_arrays(*FAMILIES[family](states), emissions=np.arange(states) % 20)
        print_comparison(
            f"{family} {states:,}",
            time_pasql_step(large, 20_000_000),
            {"plain Numba": time_plain_loop(large, 2_000_000)},
            3,
        )


print_comparison_header("PASQL, a step")
benchmark_one_seed(td.load("example1"))
if "quick" not in sys.argv:
    benchmark_command(td.load("example1"))
    benchmark_many_seeds(td.load("example1"))
    benchmark_large_models()
