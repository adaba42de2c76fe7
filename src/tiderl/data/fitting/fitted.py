"""A fitted model, with the report of its fit."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base import plotting
from tiderl._base.errors import InputError, format_names
from tiderl._base.layout import format_columns
from tiderl._base.results import Result, to_json_value
from tiderl.core.model.model import Model
lazy from tiderl.data.fitting.comparison import Likelihoods
lazy from tiderl.data.fitting.models import ModelEstimate

_MAX_PRINTED_STATES = 20
_MAX_PRINTED_ITEMS = 4  # of one state's observations or actions


class HiddenStateSummary(NamedTuple):
    """A hidden state, described by the log's observations and actions.

    Attributes:
        name: Its name in the model.
        share: The fraction of the steps that were taken in it.
        seen: The probability of each observation on entering it, in decreasing order.
        earned: The mean reward, or cost, of each action that was taken in it.
    """

    name: str
    share: float
    seen: dict[str, float]
    earned: dict[str, float]


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel(Model, Result):
    """A `Model` that was estimated from a log. It saves and plans like any other, and its values are estimates.

    Attributes:
        transitions_used: The number of logged steps.
        hidden_states: A summary of each. Empty if the state is treated as visible.
        likelihoods: The held-out log-likelihoods. None with `visible=True`.
        hardly_tried: The (state, action) pairs with too little data. The model penalises them, so plans avoid them.
    """

    transitions_used: int = field(kw_only=True)
    hidden_states: tuple[HiddenStateSummary, ...] = field(kw_only=True)
    likelihoods: Likelihoods | None = field(kw_only=True)
    hardly_tried: tuple[tuple[str, str], ...] = field(kw_only=True)

    @staticmethod
    def from_estimate(
        estimate: ModelEstimate, step_count: int, likelihoods: Likelihoods | None, costs: bool
    ) -> FittedModel:
        model = estimate.model.with_parts(costs=costs)
        rare_pairs = np.argwhere((estimate.trust < 1) & estimate.counts.any(axis=1, keepdims=True)).tolist()
        return FittedModel(
            **vars(model),
            transitions_used=step_count,
            hidden_states=_summarize_states(estimate, model),
            likelihoods=likelihoods,
            hardly_tried=tuple((model.states[state], model.actions[action]) for state, action in rare_pairs),
        )

    def to_dict(self) -> dict[str, Any]:
        likelihoods = self.likelihoods
        metrics = {
            "transitions": self.transitions_used,
            "hidden_states": len(self.hidden_states),
            "held_out_likelihood": likelihoods and likelihoods.fitted,
            "memoryless_likelihood": likelihoods and likelihoods.memoryless,
            "gain_interval": likelihoods and likelihoods.gain_interval,
            "has_memory": likelihoods and likelihoods.has_memory,
            "descriptions": [state._asdict() for state in self.hidden_states],
            "hardly_tried": self.hardly_tried,
        }
        return to_json_value(metrics)

    def summary(self) -> str:
        count = len(self.hidden_states)
        size = f"{count} hidden state{'s' * (count > 1)}" if count else f"{len(self.states):,} visible states"
        parts = [f"A model with {size}, fitted to {self.transitions_used:,} steps."]
        if count:
            header = ("state", "share", "what is seen", "mean cost" if self.costs else "mean reward")
            magnitudes = [abs(mean) for state in self.hidden_states for mean in state.earned.values()]
            typical_reward = float(np.quantile(magnitudes or [0], 0.75, method="lower"))
            rows = [_format_state(state, 1e-4 * typical_reward) for state in self.hidden_states[:_MAX_PRINTED_STATES]]
            parts.append(format_columns(header, *rows) + f"\n  ... and {count - len(rows)} more" * (count > len(rows)))
        if (likelihoods := self.likelihoods) is not None:
            low, high = likelihoods.gain_interval
            conclusion = "there is hidden state" if likelihoods.has_memory else "the log shows no sign of hidden state"
            parts.append(
                f"Held-out log-likelihood a step: {likelihoods.fitted:.4f} with hidden states, "
                f"{likelihoods.memoryless:.4f} without memory.\n"
                f"The gain is from {low:.3g} to {high:.3g}, at 95%. So {conclusion}."
            )
        if self.hardly_tried:
            pairs = format_names([f"{action} in {state}" for state, action in self.hardly_tried], 3)
            parts.append(f"A plan will avoid the actions with too little data: {pairs}.")
        return "\n\n".join(parts)

    def plot(self, axes: Axes | None = None) -> Axes:
        """Plot the held-out log-likelihood against the number of hidden states, and that of the memoryless model."""
        likelihoods = self.likelihoods
        if likelihoods is None:
            raise InputError("there is nothing to plot: with visible=True, no models are compared.")
        axes = plotting.get_axes(axes)
        color = plotting.COLORS[0]
        axes.plot(*zip(*likelihoods.tried, strict=True), "o", color=color, fillstyle="none", label="tried")
        if self.hidden_states:
            axes.plot(len(self.hidden_states), likelihoods.fitted, "o", color=color, label="chosen")
        axes.axhline(likelihoods.memoryless, color=plotting.COLORS[3], linestyle="--", label="without memory")
        axes.set(xlabel="hidden states", ylabel="held-out log-likelihood per step")
        axes.locator_params(axis="x", integer=True)
        axes.legend(frameon=False)
        return plotting.finalize_axes(axes)


def _summarize_states(estimate: ModelEstimate, model: Model) -> tuple[HiddenStateSummary, ...]:
    if estimate.emission_counts is None:
        return ()
    summaries = []
    for state, emitted in enumerate(estimate.emission_counts):
        counts = estimate.counts[state]
        total = emitted.sum()
        frequent = [y for y in np.argsort(-emitted, kind="stable") if emitted[y] > max(0.5, 0.005 * total)]
        observations = {model.observations[y]: float(emitted[y] / total) for y in frequent}
        means = model.signed(estimate.mean_rewards[state])
        rewards = {model.actions[action]: float(means[action]) for action in np.flatnonzero(counts >= 0.5)}
        fraction = float(counts.sum() / estimate.counts.sum())
        summaries.append(HiddenStateSummary(model.states[state], fraction, observations, rewards))
    return tuple(summaries)


def _format_state(state: HiddenStateSummary, zero_threshold: float) -> tuple[str, str, str, str]:
    observations = [f"{name} {probability:.0%}" for name, probability in state.seen.items()]
    rewards = [f"{name} {mean if abs(mean) > zero_threshold else 0:.3g}" for name, mean in state.earned.items()]
    return state.name, f"{state.share:.0%}", _join_items(observations) or "only the start", _join_items(rewards)


def _join_items(items: list[str]) -> str:
    return ", ".join(items[:_MAX_PRINTED_ITEMS]) + ", ..." * (len(items) > _MAX_PRINTED_ITEMS)
