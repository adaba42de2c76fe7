"""Learn a policy from observations and rewards alone: within a given class, or together with its memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base import plotting
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_count
from tiderl._base.layout import format_columns
from tiderl._base.progress import Progress, ignore_progress
from tiderl._base.results import Result, to_json_value
from tiderl._jit.random_streams import create_generator
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory, MemoryLike
from tiderl.core.policy.policy import Policy, TablePolicy, require_period
from tiderl.learning.gradient import SampledGradientRun, StepCounter, run_successive_halving
from tiderl.learning.task_interface import choose_training_discount
from tiderl.periodic.task import TabularTask, create_task_interface
from tiderl.periodic.upper_bound import compute_quick_bound
from tiderl.periodic.value_report import ValueReport, estimate_chain_size
from tiderl.simulation.steps import Environment
lazy from tiderl.learning.model_based import Planner
lazy from tiderl.learning.portfolio import PolicyClass, list_default_classes, run_portfolio
lazy from tiderl.planning.point_based.search import RELATIVE_TOLERANCE, run_search

MIN_STEPS = 1000
_BOUND_EFFORT = 0.2
_MAX_SEARCHED_OUTCOMES = 200_000  # A larger model gets only the fast informed bound.
_MAX_CHECKED_CHAIN_SIZE = 2e6  # A larger plan is not checked for optimality.
_ROUNDING_FRACTION = 0.1  # of the steps, for choosing between the policy and its roundings


class CandidateSummary(NamedTuple):
    """A candidate, with the mean and the standard error of its returns in `episodes` fresh episodes."""

    name: str
    mean_return: float
    standard_error: float
    episodes: int


@dataclass(frozen=True, eq=False, repr=False)
class LearnResult(Result):
    """The result of `learn`. Values are in the model's own sign.

    Attributes:
        policy: The policy with the best sampled returns. It acts without a model.
        steps: The steps taken by all candidates, including those for choosing among them.
        curves: The cumulative `steps`, and the `sampled_return` of the best candidate at that time.
        candidates: If the memory was learnt, all candidates from best to worst.
    """

    policy: Policy
    steps: int
    curves: dict[str, Array]
    candidates: tuple[CandidateSummary, ...]
    _report: ValueReport

    @property
    def value(self) -> float:
        """The policy's exact value on a model. It is simulated on a live environment, or if its chain is too large."""
        return self._report.value

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of a simulated value."""
        return self._report.interval

    @property
    def upper_bound(self) -> float | None:
        """On a model, a bound on the value of every policy."""
        return self._report.upper_bound

    def to_dict(self) -> dict[str, Any]:
        metrics = {name: getattr(self, name) for name in ("value", "interval", "upper_bound", "steps")}
        return to_json_value({**metrics, "winner": self.candidates[0].name if self.candidates else None})

    def summary(self) -> str:
        parts = [str(self.policy)]
        if self.candidates:
            header = ("candidate", "mean cost" if self._report.costs else "mean return", "episodes")
            rows = [(name, f"{mean:.4g} ± {error:.2g}", count) for name, mean, error, count in self.candidates]
            parts.append(format_columns(header, *rows))
        return "\n\n".join([*parts, f"Learnt in {self.steps:,} steps. {self._report.format_sentence()}"])

    def plot(self, axes: Axes | None = None) -> Axes:
        """Plot the learning curve, and the value of the final policy."""
        axes = plotting.get_axes(axes)
        steps, returns = self.curves.values()
        marker = "o" if self.candidates else ""
        axes.plot(steps, returns, color=plotting.COLORS[0], marker=marker, linewidth=1.2, label="sampled")
        axes.axhline(self.value, color=plotting.COLORS[3], linestyle="--", label="final policy")
        if self.candidates:
            interval = returns[-1] + 1.96 * self.candidates[0].standard_error * np.array([-1, 1])
            axes.plot([steps[-1]] * 2, interval, "_-", color=plotting.COLORS[4], label="95% interval", zorder=1)
        axes.set(xlabel="steps", ylabel="cost" if self._report.costs else "return", xlim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params(axis="x", nbins=4)
        axes.legend(frameon=False)
        return plotting.finalize_axes(axes)

    def __repr__(self) -> str:
        name = self.candidates[0].name if self.candidates else f"period {self.policy.period}"  # type: ignore[attr-defined]
        return f"LearnResult({name}, {self._report.format_brief()})"


def learn_table(
    subject: Model | Environment,
    period: int,
    steps: int,
    memory: MemoryLike,
    starts: int | None,
    seed: int,
    progress: Progress = ignore_progress,
) -> LearnResult:
    """Learn a table over phases and agent states, by natural policy gradient from `starts` initialisations."""
    require_count("starts", 1 if starts is None else starts, 1, max(1, steps // MIN_STEPS))
    random = create_generator(seed)
    memory = Memory.of(subject, memory)
    require_period(period, memory)
    task = TabularTask(subject, memory, period)
    mask = task.action_mask
    progress(0)
    counter = StepCounter(steps, progress)
    discount = subject.discount
    if discount == 1:
        interface = create_task_interface(subject, create_generator(seed, 7))
        discount, counter.used = choose_training_discount(interface, steps // 50)
    if starts is None:  # as many as can each have batches of some dozens of episodes
        steps_per_start = max(30_000 / (1 - discount), 300.0 * mask.size)
        starts = 2 ** int(np.clip(np.log2(steps / steps_per_start), 0, 5))
    sampler = task.create_sampler(1 - discount, random)
    # Half of the initial policies are nearly uniform.
    initial_logits = [random.normal(0, 0.3 + index % 2, mask.shape) for index in range(starts)]
    runs = [SampledGradientRun(sampler, counter, logits, mask, discount) for logits in initial_logits]
    best = run_successive_halving(runs, (1 - _ROUNDING_FRACTION) * steps)
    policy = TablePolicy(best.select_rounding(counter.remaining), memory)
    report = ValueReport.from_policy(subject, policy, seed)
    return LearnResult(policy, counter.used, _build_curves(best.curve, report), (), report)


def learn_with_memory(
    subject: Model | Environment,
    steps: int,
    planner: Planner,
    policy_class: PolicyClass | None,
    seed: int,
    progress: Progress = ignore_progress,
    stop_early: bool = False,
) -> LearnResult:
    """Run the portfolio of learners. With `policy_class`, policy gradient uses only that class.

    With `stop_early`, it stops on a model as soon as a plan is optimal there. The learner is told nothing else.
    """
    task = create_task_interface(subject, create_generator(seed))
    classes = list_default_classes(task, steps) if policy_class is None else [policy_class]
    progress(0)
    get_bound = functools.cache(lambda: _compute_tight_bound(subject, seed) if isinstance(subject, Model) else None)
    is_optimal = functools.partial(_is_optimal, subject, get_bound) if stop_early else None
    candidates, curve = run_portfolio(task, steps, classes, planner, seed, progress, is_optimal)
    while True:
        try:
            report = ValueReport.from_policy(subject, candidates[0].policy, seed, get_bound())
            break
        except InputError:  # In a state that no sample reached, it never terminates, or takes an unavailable action.
            if len(candidates) == 1 or not isinstance(subject, Model):
                raise
            del candidates[0]
    sign = -1 if report.costs else 1
    summaries = [CandidateSummary(c.name, sign * c.mean_return, c.standard_error, len(c.returns)) for c in candidates]
    return LearnResult(candidates[0].policy, curve[-1][0], _build_curves(curve, report), tuple(summaries), report)


def _compute_tight_bound(model: Model, seed: int) -> float | None:
    """Tighten the fast informed bound, which can be far above the optimum, by a short point-based search."""
    bound = compute_quick_bound(model)
    if bound is None or model.fully_observed or len(model.table.target) > _MAX_SEARCHED_OUTCOMES:
        return bound
    return model.signed(min(model.signed(bound), run_search(model, _BOUND_EFFORT, seed).upper_bound))


def _is_optimal(model: Any, get_bound: Callable[[], float | None], policy: Policy) -> bool:
    if estimate_chain_size(model, policy) > _MAX_CHECKED_CHAIN_SIZE or (bound := get_bound()) is None:
        return False
    try:
        return abs(bound - evaluate_policy(model, policy)) <= 2 * RELATIVE_TOLERANCE * abs(bound)  # Both have errors.
    except InputError:  # It never terminates, or takes an unavailable action.
        return False


def _build_curves(curve: list[tuple[int, float]], report: ValueReport) -> dict[str, Array]:
    steps, returns = np.array(curve).T
    return {"steps": steps.astype(np.int64), "sampled_return": -returns if report.costs else returns}
