"""The public functions that learn on one fixed model, environment or log."""

import os
from collections.abc import Mapping
from typing import Any

from tiderl._base.errors import InputError, require_count, unwrap_interrupts
from tiderl._base.progress import Progress, ignore_progress
from tiderl.api.sources import load, load_model, resolve_policy
from tiderl.core.exact.rules import to_policy
from tiderl.core.model.criterion import Horizon
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory, MemoryLike, UnconstrainedEnvironment
from tiderl.core.policy.policy import Policy, require_period
from tiderl.learning.behavior import BEHAVIOR_NAMES
lazy from tiderl.api.fitting import load_log
lazy from tiderl.api.planning import plan
lazy from tiderl.data.log import Log
lazy from tiderl.io.models import transitions
lazy from tiderl.learning.model_based import create_belief_planner
lazy from tiderl.learning.portfolio import PolicyClass
lazy from tiderl.periodic.learn import MIN_STEPS, LearnResult, learn_table, learn_with_memory
lazy from tiderl.periodic.limit import PasqlLimit, compute_pasql_limit
lazy from tiderl.periodic.pasql_result import PasqlResult
lazy from tiderl.periodic.qlearning.pasql import run_pasql
lazy from tiderl.periodic.qlearning.replay import replay_log

_DEFAULT_STEPS = 1_000_000
_DEFAULT_TABLE_STEPS = 20_000_000  # Policy gradient alone needs far more steps.
_DEFAULT_LIVE_STEPS = 500_000
_DEFAULT_STEP_SIZE = "visits"


@unwrap_interrupts()
def pasql(
    model: Any,
    period: int = 1,
    *,
    steps: int = _DEFAULT_STEPS,
    seeds: int = 1,
    behavior: Any = None,
    restart: float | None = None,
    memory: MemoryLike = None,
    step_size: str | float = _DEFAULT_STEP_SIZE,
    discount: float | None = None,
    horizon: Horizon = None,
    columns: Mapping[str, Any] | None = None,
    seed: int = 0,
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> PasqlResult:
    """Periodic agent-state based Q-learning: `Q^ℓ(z,a) += α [R + γ max_b Q^(ℓ+1)(z',b) − Q^ℓ(z,a)]`.

    Args:
        model: Anything that `load` takes, or a log. A log is replayed to PASQL's fixed point.
        period: The number of phases. At 1 this is ASQL.
        steps: For each seed.
        seeds: The number of runs, from `seed` on. They share one behaviour.
        behavior: An array `[phase, agent_state, action]`, a `Policy`, a policy file, "uniform", or by default
            "random", a phase-dependent one drawn from the seed.
        restart: The probability of a restart after each step, 1 − discount by default. 0 is the paper's single path.
        memory: The agent state; see `Memory`.
        step_size: "visits" for H / (H + n), "polynomial:0.7", "exponential:0.1:0.0001" or "constant:0.01".
        discount: Overrides the model's. A log needs one.
        horizon: Overrides the model's. PASQL learns without it, and its policy is evaluated with it.
        columns: For a log, as in `read_log`.
        seed: The first seed.
        workers: The threads to use; all cores by default.
        progress: Called with the fraction of the work that is done.

    Examples:
        >>> result = pasql("example1", period=2, steps=200_000)
        >>> result.q.shape, result.distance_to_limit < 0.2
        ((2, 2, 2), True)
    """
    if columns or is_log(model):
        is_set = {
            "steps": steps != _DEFAULT_STEPS,
            "seeds": seeds != 1,
            "behavior": behavior is not None,
            "restart": restart is not None,
            "step_size": step_size != _DEFAULT_STEP_SIZE,
            "horizon": horizon is not None,
            "workers": workers is not None,
        }
        for name in filter(is_set.get, is_set):
            raise InputError(f"{name} cannot apply to a log, which is replayed to PASQL's fixed point.")
        log = load_log(model, columns=columns)
        progress(0)
        return replay_log(log, period, discount, memory)
    subject = load(model, discount, horizon=horizon)
    behavior = _resolve_behavior(subject, behavior)
    return run_pasql(subject, period, steps, seeds, behavior, restart, memory, step_size, seed, workers, progress)


@unwrap_interrupts()
def pasql_limit(
    model: Any,
    period: int = 1,
    *,
    behavior: Any = None,
    restart: float | None = None,
    memory: MemoryLike = None,
    seed: int = 0,
) -> PasqlLimit:
    """The exact limit of `pasql` with the same arguments (Theorem 1).

    It is the optimal Q of the periodic MDP whose rewards and transitions average the model's over the limiting
    distribution of the state, given the phase and the agent state.

    Examples:
        >>> pasql_limit("tiger", period=2).q.shape  # [phase, agent state, action]
        (2, 3, 3)
    """
    subject = load_model(model, "the exact limit")
    return compute_pasql_limit(subject, period, _resolve_behavior(subject, behavior), restart, memory, seed)


def _resolve_behavior(subject: Any, behavior: Any) -> Any:
    """Convert a file or a rule to a policy. Arrays and names are resolved later, with the learner's memory."""
    behavior = resolve_policy(behavior, *BEHAVIOR_NAMES, model=subject)
    return to_policy(subject, behavior) if callable(behavior) or isinstance(behavior, dict) else behavior


@unwrap_interrupts()
def learn(
    model: Any,
    period: int | None = None,
    *,
    nodes: int | None = None,
    memory: MemoryLike = None,
    steps: int | None = None,
    starts: int | None = None,
    discount: float | None = None,
    horizon: Horizon = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> LearnResult:
    """Learn a policy from observations and rewards alone. Unless a class is named, the memory is learnt too.

    The steps are then divided between fitting a POMDP by Baum–Welch and planning in it, and natural policy gradient
    over periods, windows and nodes. Fresh episodes select the result. `period` or `memory` alone specify a class of
    tables, for policy gradient. With `nodes`, both learners use finite-state controllers of that size.

    Args:
        model: Anything that `load` takes. At discount 1 it needs a horizon, or episodes that end.
        period: The number of phases.
        nodes: The number of memory nodes.
        memory: The agent state; see `Memory`.
        steps: The total budget, including the choice among candidates. By default 1 million, 20 million for a
            class of tables, and 500,000 on a live environment, which is stepped in Python. On a model, the default
            million stops early once a plan is proved optimal.
        starts: For a class of tables. By default as many as the budget supports, up to 32.
        discount: Overrides the model's.
        horizon: Overrides the model's. The value counts it.
        seed: The seed.
        progress: Called with the fraction of the work that is done.

    Examples:
        >>> round(learn("tiger", steps=50_000).value)  # without a memory, the best is -20
        19
    """
    subject = load(model, discount, horizon=horizon)
    require_count("nodes", 1 if nodes is None else nodes)
    is_table = nodes == 1 or (nodes is None and (period is not None or memory is not None))
    period = 1 if period is None else period
    stop_early = steps is None and isinstance(subject, Model)
    if steps is None:
        steps = (
            _DEFAULT_LIVE_STEPS
            if not isinstance(subject, Model)
            else _DEFAULT_TABLE_STEPS
            if is_table
            else _DEFAULT_STEPS
        )
    require_count("steps", steps, MIN_STEPS)
    if is_table:
        return learn_table(subject, period, steps, memory, starts, seed, progress)
    if starts is not None:
        raise InputError("starts applies only to a class of tables. Give a period, such as 1, or a memory.")
    effort = 0.25 * min(steps / _DEFAULT_STEPS, 100) ** 0.5
    if nodes is None:
        planner = create_belief_planner(effort, seed)
        return learn_with_memory(subject, steps, planner, None, seed, progress, stop_early)
    policy_class = PolicyClass(
        f"{nodes} nodes", Memory.of(UnconstrainedEnvironment(subject.spaces), memory), period, nodes
    )
    require_period(period, policy_class.memory, nodes)

    def plan_controller(fitted: Model, fraction: float) -> Policy:
        return plan(
            fitted, period, nodes=nodes, memory=policy_class.memory, effort=fraction * (0.5 + effort), seed=seed
        ).policy

    return learn_with_memory(subject, steps, plan_controller, policy_class, seed, progress, stop_early)


def is_log(source: Any) -> bool:
    """Return whether `source` is a log, as opposed to something that `load` takes."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Log | Mapping | list) or hasattr(source, "columns") or hasattr(source, "num_rows")
    if os.fspath(source).isalnum():  # A built-in example should not import the table libraries.
        return False
    return transitions.is_log(os.fspath(source))
