"""PASQL on a log."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_number
from tiderl._jit.decorators import tiered_kernel
from tiderl.core.model.table import aggregate_transitions
from tiderl.core.policy.distributions import compute_greedy_policy
from tiderl.core.policy.memory import Memory, MemoryLike
from tiderl.core.policy.policy import TablePolicy, require_period
from tiderl.core.policy.tabulation import UNDEFINED
from tiderl.data.log import Log
from tiderl.periodic.pasql_result import PasqlResult, SampledAnalysis
from tiderl.periodic.value_report import ValueReport
from tiderl.planning.mdp.q_values import compute_replay_q


def replay_log(log: Log, period: int, discount: float | None, memory: MemoryLike) -> PasqlResult:
    """Return the fixed point that PASQL reaches if it replays the log forever. Each episode starts at phase 0."""
    if discount is None or discount == 1:
        raise InputError("a log needs a discount below 1. Give one with --discount, or discount=....")
    require_number("discount", discount, 0, 1)
    memory = Memory.of(log, memory)
    require_period(period, memory)
    size = len(memory.labels)
    action_count = len(log.spaces.actions)
    current = log.state.astype(np.int64)
    updated = log.next_state.astype(np.int64)
    if memory.table is not None:
        current, updated = _run_memory(memory.table, memory.begin(log.state), log.action, log.next_state, log.step)
        if (current == UNDEFINED).any() or (updated[~log.ends] == UNDEFINED).any():
            raise InputError("the memory does not fit the log: it is undefined for some of the logged steps.")
    phase = log.step.astype(np.int64) % period
    next_cell = ((phase + 1) % period * size + updated) * ~log.ends
    entry = (phase * size + current) * action_count + log.action
    row_count = period * size * action_count
    counts = aggregate_transitions(row_count, entry, next_cell, np.ones(len(log)), log.reward, log.ends)
    q = compute_replay_q(counts, action_count, float(discount)).reshape(period, size, action_count)
    has_data = q > -np.inf
    notes = ["The value is PASQL's own estimate from the log. It is biased wherever the agent state hides the state."]
    if missing_count := int((has_data.any(axis=2, keepdims=True) & ~has_data).sum()):
        notes.append(f"The policy never takes an action without data ({missing_count:,} in all), unless none has any.")
    policy = TablePolicy(compute_greedy_policy(q, np.ones((size, action_count), bool)), memory)
    value = q[0].max(axis=1)[current[log.step == 0]].mean()
    sign = -1 if log.costs else 1
    q = np.where(has_data, sign * q, 0.0)
    report = ValueReport(sign * float(value), costs=log.costs, estimated=True)
    return PasqlResult(q, policy, q[None, None], np.array([len(log)]), SampledAnalysis(report, notes))


@tiered_kernel
def _run_memory(update: Array, initial: Array, action: Array, observation: Array, step: Array) -> tuple[Array, Array]:
    """Return the agent state before and after each step, by `update[z, action, observation]`, from `initial[step]`."""
    before = np.empty(len(step), np.int64)
    after = np.empty(len(step), np.int64)
    for i in range(len(step)):
        before[i] = initial[i] if step[i] == 0 else after[i - 1]
        after[i] = update[before[i], action[i], observation[i]]
    return before, after
