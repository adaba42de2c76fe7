"""The retraining loop: deploy, let the world respond, collect data, and retrain when the schedule says so."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base import plotting
from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError, InputError, require_choice
from tiderl._base.intervals import compute_mean_and_margin
from tiderl._base.layout import format_columns
from tiderl._base.progress import Progress, ignore_progress
from tiderl._base.results import Result
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.learner import Trainer
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.best_response import best_response
from tiderl.performative.diagnosis.convergence import ConvergenceStatus, SelfDiagnosing, diagnose_convergence
from tiderl.performative.diagnosis.iterate_history import IterateHistory
from tiderl.performative.round_buffer import RoundBuffer
from tiderl.performative.schedules import MDRR, Pooled, Published, mdrr_shares
from tiderl.performative.stable import StablePoint
from tiderl.performative.world import World

FINAL_ROUNDS = 10  # Rank et al. (2024) measure the distance to their mean.
_PLOTTED_ROUNDS = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Retraining(Result):
    """One run of retraining. Values are in the model's own sign.

    Attributes:
        policy: The policy to deploy next, with exploration mixed in.
        occupancy: The solver's last, `[s, a]`, before exploration. With hidden state, `[phase, agent_state, a]`.
        model: The model of the last round.
        value: The exact value, in that model, of the policy deployed in that round.
        limit_value: The exact value of `policy` in its own limit model. None if the world does not converge.
        stable: The stable point at the run's own exploration. None if none was found, or the state is hidden.
        distance_to_stable: From `occupancy` to that point's.
        steps: All sampled steps.
        retrainings: How often the policy was retrained.
        verdict: How the run ended, and what to try next.
        regularization: The λ of the solver. None if it has none.
        notes: Caveats about these results.
        curves: One array for each metric, with an entry for each round: `round`, `value`, `sampled_return`,
            `suboptimality` (what replanning for the round's model would gain), `step_size` (how far the occupancy
            moved), `distance_to_final` (the paper's metric), `distance_to_stable`, and the running totals `samples`
            (drawn), `samples_used` (by retrainings) and `retrainings`. NaN marks what does not apply.
    """

    policy: TablePolicy
    occupancy: Array
    model: Model
    value: float
    limit_value: float | None
    stable: StablePoint | None
    distance_to_stable: float | None
    steps: int
    retrainings: int
    verdict: ConvergenceStatus
    curves: dict[str, Array]
    notes: list[str] = field(default_factory=list)
    regularization: float | None = None

    @property
    def rounds(self) -> int:
        """The number of deployments."""
        return len(self.curves["round"])

    @property
    def suboptimality(self) -> float | None:
        """What replanning for the last round's model would gain. None if the solver does not replan."""
        suboptimality = float(self.curves["suboptimality"][-1])
        return None if np.isnan(suboptimality) else suboptimality

    @cached_property
    def regularization_cost(self) -> float | None:
        """What the regularization costs a best response to the last round's model, in value."""
        return (
            None if self.regularization is None else best_response(self.model, self.regularization).regularization_cost
        )

    @property
    def labels(self) -> dict[str, str]:
        """The label of each main metric, by attribute name."""
        value_name = "cost" if self.model.costs else "value"
        return {
            "value": f"{value_name} of the deployed policy",
            "limit_value": f"{value_name} in its own limit model",
            "suboptimality": "gain from replanning",
            "distance_to_stable": "distance to the stable point",
            "regularization": "regularization",
            "regularization_cost": "lost to the regularization",
        }

    def __repr__(self) -> str:
        distance = "" if self.distance_to_stable is None else f", {self.distance_to_stable:.3g} from the stable point"
        value_name = "cost" if self.model.costs else "value"
        return f"Retraining({self.rounds:,} rounds, {value_name} {self.value:.6g}{distance}, {self.verdict.status})"

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.labels} | {
            "steps": self.steps,
            "retrainings": self.retrainings,
            "verdict": self.verdict.status,
            "advice": self.verdict.advice,
            "occupancy_mass": float(self.occupancy.sum()),
            "notes": list(self.notes),
        }

    def summary(self) -> str:
        metrics = {label: getattr(self, name) for name, label in self.labels.items()}
        rows = [(label, f"{metric:.5g}") for label, metric in metrics.items() if metric is not None]
        heading = f"{self.rounds:,} rounds, {self.steps:,} sampled steps"
        return "\n".join([heading, format_columns(*rows), f"Verdict: {self.verdict}", *self.notes])

    def plot(self, axes: Axes | None = None, metric: str = "value") -> Axes:
        """One of the `curves` against the rounds. The value is shown beside that of the stable point."""
        return plot_curve([self], axes, metric)

    def _list_panels(self) -> list[dict[str, Any]]:
        metrics = ("value", "distance_to_stable", "distance_to_final")
        return [{"metric": name} for name in metrics if np.isfinite(self.curves[name]).any()]


def plot_curve(runs: Sequence[Retraining], axes: Axes | None, metric: str) -> Axes:
    """Plot the mean of the curve `metric` over `runs` of equal length, with its 95% confidence interval."""
    first = runs[0]
    require_choice("curve", metric, first.curves)
    axes = plotting.get_axes(axes)
    shown = slice(None, None, max(1, first.rounds // _PLOTTED_ROUNDS))
    mean, margin = compute_mean_and_margin([run.curves[metric][shown] for run in runs])
    plotting.plot_band(axes, first.curves["round"][shown], mean, mean - margin, mean + margin, label="deployed")
    stable = [run.stable.value for run in runs if run.stable]
    if metric == "value" and len(stable) == len(runs):
        axes.axhline(float(np.mean(stable)), color=plotting.COLORS[3], linestyle="--", label="stable point")
        axes.legend(frameon=False)
    if metric.startswith("distance") and (mean > 0).any():
        plotting.set_log_scale(axes, mean[mean > 0].min())
    axes.set_xlabel("round")
    labels = first.labels | {
        "distance_to_final": "distance to the last ten rounds' mean",
        "sampled_return": "sampled cost" if first.model.costs else "sampled return",
    }
    axes.set_ylabel(labels.get(metric, metric.replace("_", " ")))
    return plotting.finalize_axes(axes)


def run_retraining(
    world: World,
    trainer: Trainer,
    buffer: RoundBuffer,
    rounds: int,
    *,
    exact_shares: bool = False,
    regularization: float | None = None,
    find_stable: Callable[[Array], StablePoint] | None = None,
    find_limit: bool = True,
    progress: Progress = ignore_progress,
) -> Retraining:
    """Run `rounds` deployments. `find_stable` computes the stable point from an initial occupancy.

    `regularization` is only reported: the trainer holds its own.
    """
    model = world.model
    schedule = buffer.schedule
    sample_factors = [1.0]
    if exact_shares and isinstance(schedule, MDRR):
        sample_factors = [schedule.delay * share for share in mdrr_shares(schedule.delay, schedule.growth)]
    is_pooled = isinstance(schedule, Pooled)
    records = np.empty((rounds, 6))
    sample_count = 0
    used_count = 0
    with contextlib.closing(IterateHistory(trainer.iterate)) as iterates:
        for t in range(rounds):
            model = world.step(model, trainer.policy, t + 1)
            round_data = trainer.collect_data(model, sample_factors[t % len(sample_factors)])
            value, suboptimality = trainer.evaluate_policy(model)
            sample_count += round_data.sample_count or 0
            if buffer.add_round(round_data):
                data = buffer.sum_rounds()
                trainer.update_policy(data)
                iterates.append(trainer.iterate)
                used_count = sample_count if is_pooled else used_count + (data.sample_count or 0)
                if trainer.on_policy:
                    buffer.clear()
            records[t] = value, round_data.episode_return, suboptimality, sample_count, used_count, iterates.count - 1
            progress((t + 1) / rounds)
        notes = trainer.get_notes()
        stable = None
        limit_value = None
        try:
            if find_limit:
                limit_value = evaluate_policy(world.limit_model(trainer.policy, model), trainer.policy)
            stable = find_stable(trainer.iterate) if find_stable else None
        except (ConvergenceError, InputError) as error:  # The run itself is complete, so return it.
            notes.append(f"After the run, {error}")
        distances = None if stable is None else iterates.compute_distances(stable.occupancy)
        curves = _build_curves(records, iterates, distances, model)
        if isinstance(trainer, SelfDiagnosing):
            verdict = trainer.diagnose_convergence()
        else:
            verdict = diagnose_convergence(
                iterates, distances, is_sampled=sample_count > 0, is_pooled=not isinstance(schedule, Published)
            )
    return Retraining(
        policy=trainer.policy,
        occupancy=trainer.iterate,
        model=model,
        value=float(curves["value"][-1]),
        limit_value=limit_value,
        stable=stable,
        distance_to_stable=None if distances is None else float(distances[-1]),
        steps=sample_count,
        retrainings=iterates.count - 1,
        verdict=verdict,
        curves=curves,
        notes=notes,
        regularization=regularization,
    )


def _build_curves(records: Array, iterates: IterateHistory, distances: Array | None, model: Model) -> dict[str, Array]:
    value, sampled_return, suboptimality, sample_count, used_count, retrainings = records.T
    latest = retrainings.astype(np.int64)
    final = iterates.read_iterates(latest[-FINAL_ROUNDS:]).mean(axis=0)
    return {
        "round": np.arange(1, len(records) + 1),
        "value": model.signed(value).copy(),
        "sampled_return": model.signed(sampled_return).copy(),
        "suboptimality": suboptimality.copy(),
        "step_size": iterates.compute_step_sizes()[latest] * np.diff(latest, prepend=0),
        "distance_to_final": iterates.compute_distances(final)[latest],
        "distance_to_stable": np.full(len(records), np.nan) if distances is None else distances[latest],
        "samples": sample_count.astype(np.int64),
        "samples_used": used_count.astype(np.int64),
        "retrainings": latest,
    }
