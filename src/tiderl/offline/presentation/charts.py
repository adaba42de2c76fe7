"""The geometry of the report's line charts, in percent of the plot area, so that they fit any screen width."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tiderl.offline.formatting import Interval, format_estimate, format_label, format_percent
from tiderl.offline.holdout import HoldoutResult
from tiderl.offline.presentation.findings import Findings

_MAX_DEPLOYMENTS = 104

type _Estimates = Mapping[str, Sequence[tuple[float | None, Interval | None]]]


class ChartAxis(NamedTuple):
    """A linear scale from `low` at 0% to `high` at 100%."""

    low: float
    high: float

    @staticmethod
    def from_values(values: Sequence[float]) -> ChartAxis:
        finite = [value for value in values if np.isfinite(value)] or [0]
        low, high = min(finite), max(finite)
        margin = 0.05 * (high - low) or 0.01 * abs(high) or 1.0
        return ChartAxis(low - margin, high + margin)

    def compute_position(self, value: float) -> float:
        return round(float(np.clip(100 * (value - self.low) / (self.high - self.low), 0, 100)), 2)

    def list_ticks(self) -> list[float]:
        """Return three to seven round numbers."""
        power = 10 ** np.floor(np.log10((self.high - self.low) / 3))
        step = power * max(factor for factor in (1, 2, 5) if (self.high - self.low) / (factor * power) >= 3 - 1e-9)
        return (step * np.arange(np.ceil(self.low / step), self.high / step)).tolist()


class ChartPoint(NamedTuple):
    x: float
    y: float
    interval: Interval | None = None
    tooltip: str = ""  # a point without one has no marker


class LineChart(NamedTuple):
    """Named series of points, with a dashed horizontal line at `reference`."""

    title: str
    series: dict[str, list[ChartPoint]]
    reference: float
    x_axis: ChartAxis
    y_axis: ChartAxis
    x_ticks: dict[float, str]

    @staticmethod
    def from_series(
        title: str, series: dict[str, list[ChartPoint]], reference: float, x_ticks: dict[float, str]
    ) -> LineChart:
        """Fit the axes to `series`, and drop the series without points."""
        points = [point for points in series.values() for point in points]
        x_axis = ChartAxis.from_values([point.x for point in points])
        y_values = [reference, *(value for point in points for value in (point.y, *(point.interval or ())))]
        series = {name: points for name, points in series.items() if points}
        return LineChart(title, series, reference, x_axis, ChartAxis.from_values(y_values), x_ticks)

    def format_line(self, points: Sequence[ChartPoint]) -> str:
        return self._format_coordinates([(point.x, point.y) for point in points])

    def format_band(self, points: Sequence[ChartPoint]) -> str:
        bounds = [(point.x, point.interval) for point in points if point.interval]
        return self._format_coordinates(
            [(x, low) for x, (low, _) in bounds] + [(x, high) for x, (_, high) in bounds[::-1]]
        )

    def _format_coordinates(self, pairs: Sequence[tuple[float, float]]) -> str:
        return " ".join(
            f"{self.x_axis.compute_position(x)},{100 - self.y_axis.compute_position(y):.2f}" for x, y in pairs
        )


def build_history_charts(findings: Findings) -> list[LineChart]:
    """Chart the promised against the measured lift if there is a holdout, or else against the realised value."""
    history = findings.history[-_MAX_DEPLOYMENTS:]
    labels = [forecast.after for forecast in history]
    lift_name, value_name = ("Saving", "Cost") if findings.costs else ("Lift", "Value")
    lifts = {"promised": [(forecast.lift, forecast.lift_interval) for forecast in history]}
    lift_chart = _build_time_chart(f"{lift_name} of an episode, at each update", labels, lifts, 0)
    if findings.holdout is not None:
        return [_build_holdout_chart(findings.holdout, lift_name), lift_chart]
    values: _Estimates = {
        "promised": [(forecast.value, forecast.value_interval) for forecast in history],
        "realised": [(forecast.realised, forecast.realised_interval) for forecast in history],
    }
    return [lift_chart, _build_time_chart(f"{value_name} of an episode", labels, values, findings.baseline_value)]


def _build_holdout_chart(holdout: HoldoutResult, lift_name: str) -> LineChart:
    looks = holdout.looks[-_MAX_DEPLOYMENTS:]
    series: _Estimates = {
        "promised": [(look.promised_lift, None) for look in looks],
        "measured": [(look.lift, look.lift_interval) for look in looks],
    }
    return _build_time_chart(f"{lift_name} a decision, mean so far", [look.deployment for look in looks], series, 0)


def _build_time_chart(
    title: str,
    labels: list[str],
    estimates: _Estimates,
    reference: float,
) -> LineChart:
    series = {
        name: [
            ChartPoint(index, value, interval, f"{label}, {name}: {_format_point(value, interval)}")
            for index, (label, (value, interval)) in enumerate(zip(labels, points, strict=True))
            if value is not None
        ]
        for name, points in estimates.items()
    }
    tick_indices = np.linspace(0, len(labels) - 1, 5 if max(map(len, labels), default=0) < 6 else 3).round().astype(int)
    return LineChart.from_series(title, series, reference, {index: labels[index] for index in tick_indices.tolist()})


def _format_point(value: float, interval: Interval | None) -> str:
    return f"{value:.3g}" if interval is None else format_estimate(value, interval)


def build_budget_charts(findings: Findings) -> list[LineChart]:
    """Chart the estimated lift against each action's share, with the new policy as a point."""
    charts = []
    for action, curve in findings.budget_curves.items():
        share = findings.action_shares[action][1]
        tooltip = f"{format_percent(share)} of the decisions: {format_estimate(findings.lift, findings.lift_interval)}"
        series = {
            "estimated": [ChartPoint(*point) for point in curve],
            "new policy": [ChartPoint(share, findings.lift, findings.lift_interval, tooltip)],
        }
        ticks = {
            x: format_percent(abs(x)) for x in ChartAxis.from_values([curve[0][0], curve[-1][0]]).list_ticks() if x <= 1
        }
        charts.append(LineChart.from_series(f"By the share of {format_label(action)}", series, 0, ticks))
    return charts
