"""PASQL (Sinha, Geist and Mahajan 2024): Q-learning with one table for each phase. At period 1 it is ASQL."""

from itertools import pairwise
from typing import Any

import numpy as np

from tiderl._base import limits
from tiderl._base.errors import require_count, require_discounted
from tiderl._base.parallel import map_seeds, resolve_worker_count
from tiderl._base.progress import Progress, ignore_progress
from tiderl._jit.random_streams import create_generator
from tiderl.core.model.model import Model
from tiderl.core.policy.distributions import compute_greedy_policy
from tiderl.core.policy.memory import MemoryLike
from tiderl.core.policy.policy import TablePolicy, require_period
from tiderl.learning.behavior import build_behavior_table, resolve_memory
from tiderl.periodic.limit import resolve_restart
from tiderl.periodic.pasql_result import ExactAnalysis, PasqlResult, SampledAnalysis
from tiderl.periodic.qlearning.joint_sampler import JointSampler
from tiderl.periodic.qlearning.q_learner import QLearner
from tiderl.periodic.qlearning.step_sizes import parse_step_size
from tiderl.periodic.task import TabularTask
from tiderl.periodic.value_report import ValueReport
from tiderl.simulation.steps import Environment

_BATCH_STEPS = 2**15  # few enough to stay in the cache
_LIVE_BATCH_STEPS = 2**12
_MAX_CHECKPOINTS = 100
_MAX_RECORDED_VALUES = 2_000_000  # per seed


def run_pasql(
    subject: Model | Environment,
    period: int,
    steps: int,
    seeds: int,
    behavior: Any,
    restart: float | None,
    memory: MemoryLike,
    step_size: str | float,
    seed: int,
    workers: int | None,
    progress: Progress = ignore_progress,
) -> PasqlResult:
    """Run PASQL once for each seed. `tiderl.pasql` documents the arguments."""
    require_count("steps", steps)
    require_count("seeds", seeds, 1, limits.RUNS)
    require_count("seed", seed, 0)
    require_discounted(subject.discount, "PASQL")
    memory = resolve_memory(subject, memory, behavior)
    require_period(period, memory)
    task = TabularTask(subject, memory, period)
    product = task.product
    behavior = build_behavior_table(behavior, memory, task.action_mask, seed)
    limits.require_within("Q values over all seeds", seeds * behavior.size, 4 * limits.ENTRIES, "Use fewer seeds.")
    restart = resolve_restart(restart, subject.discount)
    schedule = parse_step_size(step_size, subject.discount, steps)
    thread_count = resolve_worker_count(workers, seeds if product else 1)  # There is only one live environment.
    checkpoint_count = int(np.clip(_MAX_RECORDED_VALUES // behavior.size, 1, _MAX_CHECKPOINTS))
    checkpoints = np.unique(np.linspace(0, steps, checkpoint_count + 1).astype(np.int64))
    stored_count = len(checkpoints) - 1 if seeds * behavior.size * checkpoint_count <= 10 * _MAX_RECORDED_VALUES else 1
    iterates = np.empty((seeds, stored_count, *behavior.shape))
    is_visited = np.zeros(behavior.shape, bool)
    was_masked = np.zeros(behavior.shape, bool)
    use_joint = product and JointSampler.is_applicable(product, period, restart, steps)
    chunk = _BATCH_STEPS if product else _LIVE_BATCH_STEPS
    progress(0)

    def run_seed(index: int, report: Progress) -> None:
        random = create_generator(seed + index)
        sampler = (
            JointSampler(product, restart, random) if product and use_joint else task.create_sampler(restart, random)
        )
        learner = QLearner(behavior, subject.discount, schedule, sampler)
        for checkpoint, (start, end) in enumerate(pairwise(checkpoints.tolist())):
            for step in range(start, end, chunk):
                learner.run_steps(min(chunk, end - step))
                report(min(step + chunk, end) / steps)
            if stored_count > 1 or end == steps:
                iterates[index, min(checkpoint, stored_count - 1)] = learner.q
        is_visited[learner.is_visited] = True
        was_masked[~learner.mask_tracker.always_allowed.reshape(behavior.shape)] = True

    map_seeds(run_seed, range(seeds), thread_count, progress)
    q = np.median(iterates[:, -1], axis=0) if seeds > 1 else iterates[0, -1].copy()
    mask = task.action_mask & (~was_masked | was_masked.all(axis=-1, keepdims=True))
    policy = TablePolicy(compute_greedy_policy(np.where(is_visited & mask, q, -np.inf), mask), memory)
    checkpoints = checkpoints[-stored_count:]
    if product is None:
        report = ValueReport.from_policy(subject, policy, seed)
        return PasqlResult(q, policy, iterates, checkpoints, SampledAnalysis(report, []))
    model = product.model
    analysis = ExactAnalysis(product, policy, behavior, restart)
    return PasqlResult(model.signed(q), policy, model.signed(iterates), checkpoints, analysis)
