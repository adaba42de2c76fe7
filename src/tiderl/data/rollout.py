"""Simulated episodes as a log, and the distribution of their returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
lazy import polars as pl
lazy from matplotlib.axes import Axes

from tiderl._base.arrays import Array
from tiderl._base.intervals import MeanEstimate
from tiderl._base.layout import format_columns
from tiderl._base.plotting import COLORS, get_axes
from tiderl._base.results import Result
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Names, Spaces, parse_name
from tiderl.core.policy.tabulation import START
from tiderl.simulation.trajectories import Trajectories

_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass(frozen=True, eq=False, repr=False)
class Rollout(Result):
    """Simulated episodes of one policy. Returns are in the model's own sign.

    Attributes:
        returns: The discounted return of each episode.
        value: Their mean.
        interval: The 95% confidence interval of that mean.
        quantiles: The returns at the levels 0.05, 0.25, 0.5, 0.75 and 0.95.
        episodes: Their number.
        steps: All their steps.
        costs: Whether the returns are costs.
    """

    returns: Array
    value: float
    interval: tuple[float, float]
    quantiles: dict[float, float]
    episodes: int
    steps: int
    costs: bool
    _steps: Trajectories
    _spaces: Spaces
    _hidden_states: Names | None
    _visible: bool

    @staticmethod
    def from_trajectories(subject: Any, steps: Trajectories) -> Rollout:
        """Summarise the `steps` sampled in `subject`, a model or a live environment."""
        is_model = isinstance(subject, Model)
        returns = steps.compute_returns(subject.discount)
        returns = subject.signed(returns) if is_model else returns
        mean, low, high = MeanEstimate.from_samples(returns)
        return Rollout(
            returns=returns,
            value=mean,
            interval=(low, high),
            quantiles=dict(zip(_LEVELS, np.quantile(returns, _LEVELS).tolist(), strict=True)),
            episodes=len(returns),
            steps=len(steps.step),
            costs=is_model and subject.costs,
            _steps=steps,
            _spaces=subject.spaces,
            _hidden_states=subject.states if is_model and not subject.fully_observed else None,
            _visible=is_model and subject.fully_observed,
        )

    @cached_property
    def log(self) -> pl.DataFrame:
        """A Polars dataframe with a row for each step, which `update`, `assess` and `fit` read.

        Its columns are `episode`, `step`, `state`, `action`, `reward` (or `cost`), `next_state`, `terminated` and
        `truncated`. Where the state is hidden it has `observation` and `next_observation` instead, and from a model
        also `hidden_state`.
        """
        steps = self._steps
        column = "state" if self._visible else "observation"
        has_start_label = not self._spaces.observes_first
        labels = (START, *self._spaces.observations) if has_start_label else self._spaces.observations
        table = {
            "episode": steps.episode,
            "step": steps.step,
            column: _label_indices(labels, steps.observation + has_start_label),
            "action": _label_indices(self._spaces.actions, steps.action),
            "cost" if self.costs else "reward": 0.0 - steps.reward if self.costs else steps.reward,
            f"next_{column}": _label_indices(labels, steps.next_observation + has_start_label),
            "terminated": steps.terminated,
            "truncated": steps.truncated,
        }
        if self._hidden_states is not None and steps.state is not None:
            table["hidden_state"] = _label_indices(self._hidden_states, steps.state)
        return pl.DataFrame(table).sort("episode", "step")

    def plot(self, axes: Axes | None = None) -> Axes:
        """A histogram of the returns, with their mean and the range of the middle 90%."""
        axes = get_axes(axes)
        axes.hist(self.returns, bins=int(np.clip(self.episodes**0.5, 5, 60)), color=COLORS[0])
        axes.axvspan(self.quantiles[0.05], self.quantiles[0.95], color="0.92", zorder=0, label="middle 90%")
        axes.axvline(self.value, color=COLORS[3], linestyle="--", label=f"mean {self.value:.4g}")
        axes.set(xlabel=f"discounted {self._noun} of an episode", ylabel="episodes")
        axes.legend(frameon=False)
        return axes

    def summary(self) -> str:
        low, high = self.interval
        interval = f", with a 95% interval from {low:.6g} to {high:.6g}" if self.episodes > 1 else ""
        heading = f"The mean {self._noun} of {self.episodes:,} episodes is {self.value:.6g}{interval}."
        levels = ("quantile", *(f"{level:.0%}" for level in self.quantiles))
        return (
            f"{heading}\n{format_columns(levels, (self._noun, *(f'{value:.4g}' for value in self.quantiles.values())))}"
        )

    @property
    def _noun(self) -> str:
        return "cost" if self.costs else "return"

    def __repr__(self) -> str:
        return f"Rollout({self.episodes:,} episodes, {self.steps:,} steps, mean {self._noun} {self.value:.6g})"


def _label_indices(names: Names, indices: Array) -> pl.Series:
    """Look up `indices` in `names`, as integers if all names are integers."""
    values = [parse_name(name) if name.lstrip("-").isdecimal() and len(name) < 18 else name for name in names]
    is_integer = all(isinstance(value, int) for value in values)
    return (pl.Series(values) if is_integer else pl.Series(names, dtype=pl.Enum(names))).gather(indices)
