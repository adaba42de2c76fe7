"""Each specialised sampler beside the general sampler that would otherwise do its job."""

from unittest import mock

import numpy as np
from timing import print_comparison, print_comparison_header, time_best

import tiderl as td
from tiderl.core.exact.product import Product
from tiderl.simulation import episodes
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import ControllerStepSampler
from tiderl.simulation.interleaved_sampler import InterleavedSampler, SamplingTable
from tiderl.simulation.model_sampler import create_model_sampler
from tiderl.simulation.single_path_sampler import SinglePathSampler

random = np.random.default_rng(0)


def time_counts(episode_count, **constants):
    model = td.load("grid")
    policy = np.full(model.allowed.shape, 1 / len(model.actions))
    sampler = episodes.EpisodeSampler(random)
    with mock.patch.dict(vars(episodes), constants):
        return time_best(lambda: sampler.sample_counts(model, policy, episode_count, 50))


def time_steps(sampler, shape):
    sampler.set_policy(np.full(shape, 1 / shape[-1]))
    return time_best(lambda: sampler.sample_steps(50_000)).divide_by(50_000)


print_comparison_header("Sampler")
print_comparison(
    "SIMD counts, 1,000 episodes of `grid`", time_counts(1000), {"alias": time_counts(1000, _SIMD_MAX_OUTCOMES=0)}, 0
)
print_comparison(
    "Binomial counts, a million episodes", time_counts(10**6), {"SIMD": time_counts(10**6, _SPLIT_COST=10**9)}, 0
)

model = td.load("example1")
memory = td.Memory.latest(model)
product = Product.from_model(model, memory)
table = SamplingTable.from_product(product)
shape = (2, len(memory.labels), len(model.actions))
for name, restart, sampler in (
    ("Interleaved steps of `example1`", 0.1, InterleavedSampler(table, 0.1, random)),
    ("A single path of `example1`", 0.0, SinglePathSampler(product, random)),
):
    general = ControllerStepSampler(create_model_sampler(model, random), Controller.from_memory(memory, 2), restart)
    times = {"controller": time_steps(general, shape)}
    if restart == 0:
        times["interleaved"] = time_steps(InterleavedSampler(table, restart, random), shape)
    print_comparison(name, time_steps(sampler, shape), times, 0)
