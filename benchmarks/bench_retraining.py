"""A whole retraining round, beside a tuned kernel that only samples."""

import numba
import numpy as np
from timing import print_comparison, print_comparison_header, print_time, print_time_header, time_best

import tiderl as td
from tiderl._jit.random_streams import build_alias_tables
from tiderl.examples import grid, grid8, routing
from tiderl.simulation.episodes import EpisodeSampler


@numba.njit(error_model="numpy")
def sample_counts(slots, target, continues, starts, horizon, random_state):
    """All live episodes advance together without a branch: one word, one alias draw and one count a step."""
    counts = np.zeros(len(slots), np.int64)
    states = starts.copy()
    active_count = np.uint64(len(starts))
    for _ in range(horizon):
        next_count = np.uint64(0)
        for i in range(active_count):
            random_state += np.uint64(0x9E3779B97F4A7C15)
            word = (random_state ^ (random_state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            k = np.uint64(16) * states[i] + (word >> np.uint64(60))
            k = k if (word & np.uint64(0xFFFFFFFF)) < (slots[k] >> np.uint64(32)) else slots[k] & np.uint64(0xFFFFFFFF)
            counts[k] += 1
            states[next_count] = target[k]
            next_count += continues[k]
        active_count = next_count
    return counts


def time_reference_sampler(result):
    """Time the reference kernel on the last policy and model of `result`."""
    model = result.model
    table = model.table
    continues = (~table.ends).astype(np.uint64)
    slots = build_alias_tables(table.offsets[::4].copy(), table.weight * np.repeat(result.policy.table.ravel(), 4))
    # A new seed each time, or the branch predictor memorises the run.
    seed = iter(np.random.default_rng(0).integers(2**63, size=10**6, dtype=np.uint64)).__next__
    starts = np.random.default_rng(0).choice(16, 1000, p=model.start).astype(np.uint32)
    return time_best(lambda: sample_counts(slots, table.target, continues, starts, 50, seed()))


def time_own_sampler(result):
    """Our sampler advances counts of episodes, and the reference kernel single episodes."""
    sampler = EpisodeSampler(np.random.default_rng(0))
    return time_best(lambda: sampler.sample_counts(result.model, result.policy.table[0], 1000, 50))


def time_round(world, rounds, **settings):
    return time_best(lambda: td.retrain(world, rounds=rounds, **settings), 1).divide_by(rounds)


print_comparison_header("A round on the grid")
world = grid()
for method, solver in [("pooled", "newton"), ("rr", "newton"), ("mdrr", "newton"), ("rr", "ftrl"), ("mdrr", "ftrl")]:
    peer = {"sampling alone": time_reference_sampler(td.retrain(world, method, solver=solver))}
    print_comparison(f"{method}, {solver}", time_round(world, 3000, method=method, solver=solver), peer, 0.5)
default = td.retrain(world)
print_comparison(
    "Our sampler alone", time_own_sampler(default), {"sampling alone": time_reference_sampler(default)}, None
)
few, many = (time_round(world, 100, episodes=episodes) for episodes in (10**5, 10**8))
print_comparison("10^8 episodes", many, {"10^5 episodes": few}, 0.5)

print_time_header("A round elsewhere")
print_time("50 followers, known model", time_round(grid8(), 100, method="rr", episodes=None), 3.2e-3)
print_time("10,000-state Python world", time_round(routing(100), 10, regularization=40, find_stable=False), 0.2)
