"""Evaluate a given policy: exactly, or by simulation."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_count, unwrap_interrupts
from tiderl._base.progress import Progress, ignore_progress
from tiderl._base.results import Result, to_json_value
from tiderl._jit.random_streams import create_generator
from tiderl.api.sources import load, load_for_criterion, load_model, resolve_constraints, resolve_policy
from tiderl.core.exact.evaluation import compute_occupancy, evaluate_policy, parse_terminal_values
from tiderl.core.exact.rules import to_policy
from tiderl.core.model.criterion import Horizon
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import Policy
from tiderl.core.policy.vectors import BeliefLimitError
from tiderl.planning.constraints import ConstraintResult, evaluate_constraint, format_constraints
lazy from tiderl.data.rollout import Rollout
lazy from tiderl.periodic.upper_bound import compute_quick_bound
lazy from tiderl.planning.mdp.solver import solve_mdp
lazy from tiderl.simulation.trajectories import run_episodes

_FALLBACK_EPISODES = 2000  # For a policy that has no exact value.


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationResult(Result):
    """A policy's value, in the model's own sign.

    Attributes:
        value: The exact value or, with an `interval`, a simulated one.
        upper_bound: No policy of any kind does better; None if that was not computed.
        interval: The 95% confidence interval of a simulated value.
        costs: Whether the values are costs.
        estimated: Whether the model was estimated from data.
        average: Whether the values are long-run averages per step.
        constraints: The limit and the exact value of each constraint, and whether it `is_satisfied`.
    """

    value: float
    upper_bound: float | None = None
    interval: tuple[float, float] | None = None
    costs: bool = False
    estimated: bool = False
    average: bool = False
    constraints: tuple[ConstraintResult, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        constraints = [to_json_value(each) | {"is_satisfied": each.is_satisfied} for each in self.constraints]
        return super().to_dict() | {"constraints": constraints}

    def summary(self) -> str:
        noun = "average " * self.average + ("cost" if self.costs else "reward" if self.average else "value")
        text = f"The exact {noun} is {self.value:.6g}{' per step' * self.average}."
        if self.interval is not None:
            low, high = self.interval
            text = f"The simulated {noun} is {self.value:.6g}, with a 95% interval from {low:.6g} to {high:.6g}."
        if self.upper_bound is not None:
            direction = "below" if self.costs else "above"
            gap = abs(self.upper_bound - self.value)
            text += f" No policy of any kind gets {direction} {self.upper_bound:.6g}, {gap:.3g} away."
        text += " The model was fitted to data, so in the real system these are estimates." * self.estimated
        return f"{format_constraints(self.constraints)}\n\n{text}" if self.constraints else text

    def __repr__(self) -> str:
        satisfied_count = sum(each.is_satisfied for each in self.constraints)
        constraints = f", {satisfied_count} of {len(self.constraints)} constraints satisfied" * bool(self.constraints)
        return f"EvaluationResult({'cost' if self.costs else 'value'} {self.value:.6g}{constraints})"


@unwrap_interrupts()
def evaluate(
    model: Any,
    policy: Any = "uniform",
    horizon: Horizon = None,
    *,
    criterion: str | None = None,
    constraints: Iterable[tuple[Any, float]] | None = None,
    terminal_values: Any = None,
) -> Any:
    """The exact value `E Σ discount^t reward_t` of a policy, in the model's own sign.

    Args:
        model: Anything that `load` takes and that has a table. For the others, see `rollout`.
        policy: A `Policy`, a policy file, an array `[phase, agent_state, action]`, "uniform", a dict from
            observations to actions, or a function of `(observation)` or of `(step, observation)`.
        horizon: Count only this many steps. By default the model's own limit, which "none" removes.
        criterion: "average" for the long-run average per step; see `plan`.
        constraints: Pairs `(costs, limit)` as for `plan`, also where the state is hidden.
        terminal_values: What each state is worth at the horizon: a list, or a dict with 0 for the missing states.

    Returns:
        A float or, if `constraints` is given, an `EvaluationResult`.

    Examples:
        >>> round(evaluate("tiger", lambda heard: "listen"), 6)
        -20.0
        >>> round(evaluate("tiger", lambda step, heard: "listen" if step else "open-left", horizon=2), 6)
        -45.95
        >>> evaluate("tiger", "uniform", criterion="average", constraints=[("listen", 0.5)])
        EvaluationResult(value -30.3333, 1 of 1 constraints satisfied)
    """
    subject = load_model(load_for_criterion(model, criterion, None, horizon), "an exact value")
    parsed_constraints = resolve_constraints(subject, constraints)
    average = criterion == "average"
    resolved = _resolve_for_subject(subject, policy)
    value = evaluate_policy(subject, resolved, terminal_values=terminal_values, average=average)
    if constraints is None:
        return value
    results = tuple(evaluate_constraint(subject, resolved, constraint, average) for constraint in parsed_constraints)
    return EvaluationResult(value, None, None, subject.costs, subject.estimated, average, results)


def evaluate_with_bound(
    subject: Any, policy: Any, criterion: str | None, constraints: list[Any], terminal_values: Any, seed: int
) -> EvaluationResult:
    """The result of the `evaluate` command: exact where possible and otherwise simulated, with a bound on a model."""
    can_simulate = criterion != "average" and not constraints and terminal_values is None
    if can_simulate and not isinstance(subject, Model):
        value, low, high = simulate(subject, policy, seed)
        return EvaluationResult(value, interval=(low, high))
    try:
        result = evaluate(
            subject, policy, criterion=criterion, constraints=constraints, terminal_values=terminal_values
        )
    except BeliefLimitError:
        if not can_simulate:
            raise
        simulated = rollout(subject, policy, episodes=_FALLBACK_EPISODES, seed=seed)
        result = EvaluationResult(simulated.value, None, simulated.interval, subject.costs, subject.estimated)
    with contextlib.suppress(InputError):  # At discount 1 the optimum may be infinite.
        if not result.average and terminal_values is None:
            return replace(result, upper_bound=compute_quick_bound(subject))
        final = parse_terminal_values(subject, terminal_values)
        optimum = solve_mdp(subject, terminal_values=final, average=result.average)
        return replace(result, upper_bound=subject.signed(optimum.upper_bound))
    return result


@unwrap_interrupts()
def occupancy(model: Any, policy: Any = "uniform", *, criterion: str | None = None) -> Array:
    """The expected discounted visits `d[s, a] = E Σ discount^t 1[s_t = s, a_t = a]`. It takes what `evaluate` takes.

    With `criterion="average"` these are the long-run fractions of the steps.

    Examples:
        >>> occupancy("tiger", lambda heard: "listen").round(6)
        array([[10.,  0.,  0.],
               [10.,  0.,  0.]])
    """
    subject = load_model(load_for_criterion(model, criterion, None, None), "an occupancy")
    return compute_occupancy(subject, _resolve_for_subject(subject, policy), average=criterion == "average")


@unwrap_interrupts()
def rollout(
    model: Any,
    policy: Any = "uniform",
    *,
    episodes: int = 1000,
    horizon: Horizon = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Rollout:
    """Simulate a policy, for a log of its steps and the distribution of its returns.

    An episode lasts until it ends, until the horizon, or for `10 / (1 − discount)` steps.

    Args:
        model: Anything that `load` takes, a live environment too.
        policy: Anything that `evaluate` takes.
        episodes: How many to run.
        horizon: Truncate each after this many steps. By default the model's own limit, which "none" removes.
        seed: The seed.
        progress: Called with the fraction of the work that is done.

    Examples:
        >>> rollout("tiger", lambda heard: "listen", episodes=10, horizon=2)
        Rollout(10 episodes, 20 steps, mean return -1.95)
    """
    require_count("episodes", episodes, 1, limits.ENTRIES)
    subject = load(model, horizon=horizon)
    resolved = _resolve_for_subject(subject, policy)
    rng = create_generator(seed, 6)
    if isinstance(subject, Model):
        return Rollout.from_trajectories(subject, run_episodes(subject, resolved, episodes, rng, progress))
    return Rollout.from_trajectories(subject, subject.sample_trajectories(resolved, episodes, rng, progress))


def simulate(environment: Any, policy: Any = "uniform", seed: int = 0) -> tuple[float, float, float]:
    """The discounted return of a policy on a live environment: the mean, and the ends of its 95% interval.

    It runs about 100,000 steps. `rollout` takes a number of episodes, and keeps them.
    """
    subject = load(environment)
    if isinstance(subject, Model):
        raise InputError("this model has a table, so evaluate gives its value exactly.")
    return subject.estimate_value(_resolve_for_subject(subject, policy), create_generator(seed, 2))


def _resolve_for_subject(subject: Any, policy: Any) -> Policy:
    return to_policy(subject, resolve_policy(policy, "uniform", model=subject))
